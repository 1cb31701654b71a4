"""The C++ kernel for heads and per-episode transforms, against each head's own float64 torch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_bank
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier

import fastproto as fp
from fastproto.episodes.rows import Support
from fastproto.kernels import Table, Workload
from fastproto.kernels.cpp import INSTRUCTION_SETS, heads
from fastproto.methods.method import make_method

METHODS = [
    "ridge",
    "logistic",
    "kernel",
    "knn",
    "knn(k=2)",
    "matching",
    "auto",
    "episode-whiten",
    "episode-lda+l2",
    "episode-est+l2",
    "episode-whiten+l2+kernel",
    "episode-est+episode-whiten+l2+logistic(C=30)",
    "episode-whiten(shrinkage=1)+episode-lda+l2+matching(scale=5)",
]
FASTEST = next(iter(INSTRUCTION_SETS))
each_method = pytest.mark.parametrize("method", METHODS)


def draw(bank, ways, slots, queries, episodes=2, gaps=0.0, seed=0):
    """Return the rows, and support and query indices. A way keeps its first support."""
    rng, (classes, size, _) = np.random.default_rng(seed), bank.shape
    indices = np.array(
        [
            [size * c + rng.permutation(size)[: slots + queries] for c in rng.permutation(classes)]
            for _ in range(episodes)
        ]
    )[:, :ways]
    indices[..., 1:][rng.random(indices[..., 1:].shape) < gaps] = -1
    support, query = torch.from_numpy(indices).split([slots, queries], 2)
    return bank.flatten(0, 1), support.contiguous(), query.contiguous()


def plan_for(method, ways, shots, queries, dim, instruction_set=FASTEST, **work):
    steps = make_method(method).head.kernel_steps(ways, shots, dim)
    workload = Workload(1, ways, shots, queries, True, None, None, **work)
    return heads.plan(instruction_set, steps, workload, dim)


def run(method, rows, support, query, shots, instruction_set=FASTEST, outliers=None):
    """Return the correct queries, the losses, the predictions and, with outliers, the novelty."""
    episodes, ways, queries = query.shape
    unknown, is_padded = 0 if outliers is None else outliers.shape[1], bool((support < 0).any())
    shape = ways, shots, queries, rows.shape[1]
    plan = plan_for(method, *shape, instruction_set, is_padded=is_padded, outliers=unknown)
    predictions = torch.full((*query.shape, len(shots)), -1, dtype=torch.int32)
    novelty = torch.full((episodes, ways * queries + unknown, len(shots)), np.nan).double()
    table, open_set = Table(rows, 1.0), () if outliers is None else (outliers, novelty)
    totals = plan.score(table, table, support, query, shots, predictions, *open_set)
    return *totals, predictions, novelty


def fitted(method, rows, support):
    """Return the head, and its state for one episode's support indices [ways, k]."""
    head, labels = make_method(method).head, (support >= 0).nonzero()[:, 0]
    features = rows[support[support >= 0]].double()
    return head, head.fit(Support(features[None], labels[None], len(support)))


def check(method, rows, support, query, shots, instruction_set=FASTEST):
    """Assert that all the kernel answered is right, and return the share that it declined."""
    correct, loss, predictions, _ = run(method, rows, support, query, shots, instruction_set)
    for place, e in (~loss.isnan()).nonzero().tolist():
        head, state = fitted(method, rows, support[e, :, : shots[place]])
        is_filled = query[e] >= 0
        logits = head.logits(state, rows[query[e][is_filled]].double()[None])[0]
        truth = is_filled.nonzero()[:, 0]
        assert_array_equal(predictions[e, ..., place][is_filled], logits.argmax(1))
        assert correct[place, e] == (logits.argmax(1) == truth).sum()
        expected = torch.nn.functional.cross_entropy(logits, truth, reduction="sum")
        assert_allclose(loss[place, e], expected, rtol=2e-4, atol=1e-4)
    return loss.isnan().double().mean()


def unit_bank(classes, size, dim, seed=0):
    return make_bank(classes, size, dim, seed) / dim**0.5 + 0.3 / dim**0.5


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_random_shapes_and_types(instruction_set, trial):
    rng = np.random.default_rng(trial)
    for method in METHODS:
        ways, slots, queries = (int(rng.integers(*span)) for span in [(2, 12), (1, 7), (1, 8)])
        dim = int(rng.integers(33, 1400 if trial % 4 == 0 else 70))
        dtype = [torch.float32, torch.float64, torch.float16, torch.bfloat16][rng.integers(4)]
        shots = tuple(sorted({int(rng.integers(1, slots + 1)), slots}))
        bank = unit_bank(ways, slots + queries, dim + 3, trial).to(dtype)
        rows, *indices = draw(bank, ways, slots, queries, 2, rng.choice([0, 0.3]), trial)
        assert check(method, rows[:, 3:], *indices, shots, instruction_set) == 0, method


@pytest.mark.parametrize(
    ("method", "model"),
    [
        ("ridge(alpha=0.5)", RidgeClassifier(0.5)),
        ("logistic(C=3)", LogisticRegression(C=3, tol=1e-9, max_iter=1000)),
        ("knn(k=3)", KNeighborsClassifier(3)),
    ],
)
@pytest.mark.parametrize(("ways", "dim"), [(2, 40), (5, 6)])
def test_decisions_are_those_of_scikit_learn(method, model, ways, dim):
    rows, support, query = draw(make_bank(ways, 60, dim), ways, 9, 51, 1)
    predictions = run(method, rows, support, query, (2, 9))[2]
    for place, k in enumerate((2, 9)):
        model.fit(rows[support[0, :, :k].flatten()].double(), np.arange(ways).repeat(k))
        expected = model.predict(rows[query.flatten()].double())
        assert_array_equal(predictions[..., place].flatten(), expected)


@each_method
def test_queries_on_the_boundary_get_the_decisions_of_float64(method):
    """Pairs of queries straddle a boundary, by far less than float32 can tell."""
    rows, support, query = draw(unit_bank(5, 9, 40).double(), 5, 3, 6, 1)
    head, state = fitted(method, rows, support[0])

    def decide(points):
        return head.logits(state, points[None])[0].argmax(1, keepdim=True)

    near, far = rows[query[0, :, :3].flatten()], rows[query[0, :, 3:].roll(1, 0).flatten()]
    for _ in range(20):
        middle = (near + far) / 2
        is_near = decide(middle) == decide(near)
        near, far = middle.where(is_near, near), far.where(is_near, middle)
    assert (decide(near) != decide(far)).sum() >= 5
    gap = far - near  # a further step keeps each side clear of float64's own doubt
    rows[query.flatten()] = torch.cat([near - gap, far + gap])
    assert check(method, rows, support, query, (3,)) == 0


@pytest.mark.parametrize("method", ["ridge", "logistic", "knn", "episode-lda", "episode-whiten"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_shared_offset_costs_nothing(method, dtype):
    bank = make_bank(5, 9, 40).to(dtype) + (1e4 if dtype == torch.float32 else 1e6)
    assert check(method, *draw(bank, 5, 4, 5), (1, 4)) == 0


def with_copies(bank):
    bank[:, 1::3] = bank[:, ::3]
    bank[0, :2] = bank[1, :2]
    return bank


def with_a_row_times(factor):
    return lambda bank: bank * torch.where(torch.arange(9) == 0, factor, 1)[:, None]


AWKWARD = {
    "tiny": lambda bank: bank * 1e-25,
    "small": lambda bank: bank * 1e-3,
    "large": lambda bank: bank * 1e3,
    "huge": lambda bank: bank * 1e25,
    "offset": lambda bank: bank + 30,
    "far apart": lambda bank: bank + 300 * (torch.arange(5) % 2)[:, None, None],
    "copies": with_copies,
    "ties": lambda bank: (bank > 0.1).float(),
    "low rank": lambda bank: bank[..., :5].repeat(1, 1, 8),
    "a zero row": with_a_row_times(0.0),
    "a large row": with_a_row_times(1e4),
    "a row that overflows": with_a_row_times(1e25),
}


@each_method
def test_awkward_rows_are_answered_rightly_or_declined(method):
    declined = {
        name: check(method, *draw(spoil(unit_bank(5, 9, 40)), 5, 4, 5, 1), (1, 4))
        for name, spoil in AWKWARD.items()
    }
    assert declined["small"] == 0
    assert np.mean(list(declined.values())) < 0.5, declined


@pytest.mark.parametrize("scale", [1e4, 1e6])
def test_logistic_converges_where_a_new_support_lies_deep_in_another_way(scale):
    """Its probability has then all but vanished. The kernel takes outliers in float64 alone."""
    rows, support, query = draw(make_bank(8, 12, 48, spread=0.3) * scale, 5, 6, 6, 300)
    narrow = run("logistic", rows, support, query, (1, 3, 6))
    wide = run("logistic", rows, support, query, (1, 3, 6), outliers=query[:, 0].contiguous())
    assert_array_equal(narrow[2], wide[2])
    assert_allclose(narrow[1], wide[1], rtol=1e-4, equal_nan=False)


@pytest.mark.parametrize("method", ["knn", "episode-est"])
def test_exact_ties_are_left_to_the_head(method, monkeypatch):
    bank = (make_bank(6, 12, 10) > 0).float()
    assert check(method, *draw(bank, 5, 4, 8), (1, 4)) > 0
    options = {"transform": method, "shots": [1, 4], "queries": 8, "episodes": 6}
    result = fp.evaluate(bank, **options)
    monkeypatch.setattr(heads, "plan", lambda *_: None)
    assert_array_equal(result.per_episode, fp.evaluate(bank, **options).per_episode)


@pytest.mark.parametrize("method", ["ridge", "logistic", "kernel", "episode-lda+l2", "auto"])
def test_more_supports_than_channels_and_more_queries_than_a_block(method):
    assert check(method, *draw(unit_bank(5, 260, 33), 5, 30, 230, 1, 0.1), (7, 30)) == 0


@each_method
def test_an_episode_depends_on_no_other_and_on_no_thread(method, threads):
    rows, support, query = draw(with_copies(unit_bank(5, 9, 40)), 5, 4, 5, 12, 0.2)
    support[3] = support[3, 0, 0]  # one that fails must leave nothing behind
    threads(1)
    whole = run(method, rows, support, query, (1, 2, 4))
    threads(3)
    reverse = run(method, rows, support.flip(0), query.flip(0), (1, 2, 4))
    assert_array_equal(whole[1], reverse[1].flip(1))
    assert_array_equal(whole[2], reverse[2].flip(0))
    alone = run(method, rows, support, query, (4,))
    is_answered = ~(whole[1][2] + alone[1][0]).isnan()
    assert_array_equal(whole[2][is_answered, ..., 2], alone[2][is_answered, ..., 0])


@pytest.mark.parametrize("method", ["none", *(x for x in METHODS if x != "auto")])
@pytest.mark.parametrize("shots", [(1, 2, 3), (6,)])
def test_novelty_is_that_of_the_head(method, shots):
    rows, support, query = draw(unit_bank(7, 10, 40), 7, shots[-1], 4, 2, 0.2)
    support, query, outliers = (
        x.contiguous() for x in (support[:, :5], query[:, :5], query[:, 5:])
    )
    correct, _, _, novelty = run(method, rows, support, query, shots, outliers=outliers.flatten(1))
    assert_array_equal(correct, run(method, rows, support, query, shots)[0])
    for e, asked in enumerate(torch.cat([query, outliers], 1).flatten(1)):
        for place, k in enumerate(shots):
            head, state = fitted(method, rows, support[e, :, :k])
            expected = head.novelty(state, rows[asked[asked >= 0]].double()[None])[0]
            assert_allclose(novelty[e, asked >= 0, place], expected, rtol=1e-5, atol=1e-6)


def test_packed_queries_are_judged_by_their_truth():
    rows, support, query = draw(unit_bank(5, 9, 40), 5, 4, 5)
    truth = (torch.arange(25, dtype=torch.int32) // 9).expand(2, -1).contiguous()
    table, plan = Table(rows, 1.0), plan_for("ridge", 5, (4,), 5, 40)
    correct, _ = plan.score(table, table, support, query, (4,), truth=truth)
    predictions = run("ridge", rows, support, query, (4,))[2]
    assert_array_equal(correct[0], (predictions.flatten(1) == truth).sum(1))


def test_a_padded_episode_with_too_many_supports_is_declined_alone():
    rows, support, query = draw(unit_bank(2, 202, 8), 2, 200, 2)
    support[0, :, 20:] = -1
    assert run("ridge", rows, support, query, (200,))[1].isnan().tolist() == [[False, True]]


@pytest.mark.parametrize(
    ("method", "ways", "shots", "dim"),
    [
        ("ridge", 150, (20,), 384),
        ("ridge", 5, (100,), 16),
        ("logistic", 77, (5,), 384),
        ("knn(k=6)", 5, (1, 5), 64),
        ("episode-lda", 20, (5,), 8),
        ("episode-lda(shrinkage=1e-6)", 5, (5,), 64),
        ("episode-est(rho=1)", 5, (5,), 64),
        ("episode-lda+auto", 5, (5,), 64),
        ("baseline", 5, (5,), 64),
    ],
)
def test_it_leaves_to_torch_what_torch_does_better(method, ways, shots, dim):
    assert plan_for(method, ways, shots, 15, dim) is None


@pytest.mark.parametrize("method", ["auto", "logistic", "episode-lda+l2"])
def test_real_features_have_the_decisions_of_float64(shared_data, method):
    with np.load(shared_data / "cifarfs_resnet18.npz") as bank:
        features, labels, tested = bank["features"], bank["labels"], bank["split"] == "test"
    by_class = torch.tensor(np.stack([features[labels == c] for c in np.flatnonzero(tested)]))
    assert check(method, *draw(by_class, 5, 10, 15, 8), (1, 5, 10)) == 0

"""Methods that are fitted on each episode, against literal loops."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from oracles import accuracy_and_loss, each_episode, literal_directions, make_bank, nearest_mean
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn.datasets import load_wine
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from torch.nn.functional import cross_entropy
from torch.nn.utils.parametrizations import weight_norm

import fastproto as fp
from fastproto.episodes.rows import Draws, Support
from fastproto.heads.baseline import batch_order, initial_weights, row_order
from fastproto.kernels.linalg import algebra_for

PER_EPISODE = ["baseline", "baseline++", "ridge", "logistic", "episode-est", "episode-lda+l2"]


def assert_result(result, scores, tolerance):
    accuracy, loss = np.array(scores).T
    assert_array_equal(result.per_episode[:, 0], accuracy)
    assert_allclose(result.loss, loss.mean(), rtol=tolerance)


def train_literally(plus, support, labels, query, batches, start=None):
    """Return the queries' logits from a head that torch.optim.SGD trains."""
    layer = torch.nn.Linear(
        support.shape[1], int(labels.max()) + 1, bias=not plus, dtype=support.dtype
    )
    if start is not None:
        layer.load_state_dict({"weight": start[:, :-1], "bias": start[:, -1]}, strict=False)
    if plus:
        weight_norm(layer)
        support, query = (2 * x / (x.norm(dim=1, keepdim=True) + 1e-5) for x in (support, query))
    optimiser = torch.optim.SGD(layer.parameters(), 0.01, 0.9, dampening=0.9, weight_decay=1e-3)
    for order in batches:
        for batch in order.split(4):
            optimiser.zero_grad()
            cross_entropy(layer(support[batch]), labels[batch]).backward()
            optimiser.step()
    return layer(query).detach()


@pytest.mark.parametrize("head", [fp.heads.Baseline(8), fp.heads.BaselinePlusPlus(8)], ids=repr)
@pytest.mark.parametrize("dim", [4, 30])
def test_sgd_heads_take_the_steps_of_torch_sgd(device, head, dim):
    rows = make_bank(2 * 3, 5, dim).view(2, 3, 5, dim) + 1
    rows[0, 0, 1] = rows[0, 0, 0]
    parts = rows[:, :, :3].flatten(1, 2), rows[:, :, 3:].flatten(1, 2)
    rows, query = (part.double().to(device) for part in parts)
    draws = Draws(5, torch.arange(2, device=device))
    labels = torch.tensor([[0, 0, 0, 1, 1, 1, 2, 2, 2], [0, 1, 1, 1, 1, 1, 1, 2, 2]])
    support = Support(rows, labels.to(device), 3, draws=draws)
    logits = head.logits(head.fit(support), query).cpu()
    orders, starts = (
        row_order(support)[:, batch_order(support, 8)].cpu(),
        initial_weights(support).cpu(),
    )
    for e in range(2):
        given = parts[0][e].double(), labels[e], parts[1][e].double()
        assert_allclose(
            logits[e], train_literally("+" in head.kind, *given, orders[e], starts[e]), atol=1e-5
        )


def test_the_luck_of_one_shuffle_does_not_decide_a_whole_run():
    """With 25 supports, an epoch ends on a batch of one row, which pulls hard on long rows."""
    bank = (make_bank(20, 30, 640) + 0.5).relu()
    options = {"head": "baseline++", "shots": 5, "episodes": 64}
    results = [fp.evaluate(bank, seed=seed, **options) for seed in range(8)]
    assert np.std([x.accuracy for x in results]) < 2 * np.mean([x.ci95 for x in results])


def test_heads_start_as_nn_linear_does():
    def start(episodes):
        rows, labels = torch.zeros(len(episodes), 4, 25), torch.arange(4).expand(len(episodes), -1)
        return initial_weights(Support(rows, labels, 4, draws=Draws(0, episodes)))

    weights = start(torch.arange(500))
    assert 0.199 < weights.abs().max() < 0.2
    assert abs(weights.mean()) < 2e-3
    assert weights.var() == pytest.approx(0.04 / 3, rel=0.02)
    assert torch.equal(start(torch.tensor([7]))[0], weights[7])


@pytest.mark.parametrize("head", ["baseline", "baseline++"])
@pytest.mark.not_simulated
def test_sgd_heads_match_an_independent_loop(hardware, head):
    bank = make_bank()
    result = fp.evaluate(bank.to(hardware), head=head, ways=4, shots=1, episodes=60)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        literal = []
        for support, labels, query, truth in each_episode(bank, result, 1):
            batches = (torch.randperm(4) for _ in range(100))
            logits = train_literally(
                "+" in head, *map(torch.from_numpy, (support, labels, query)), batches
            )
            literal.append(accuracy_and_loss(logits.numpy(), truth)[0])
    gaps = result.per_episode[:, 0] - literal
    assert abs(gaps.mean()) <= 1.96 * gaps.std(ddof=1) / 60**0.5


@pytest.mark.parametrize(
    ("ways", "shots", "dim", "scale", "strength"),
    [
        (5, 5, 80, 1, 1),
        (2, 3, 20, 1, 0.1),
        (3, 12, 4, 1, 10),
        (4, 1, 30, 30, 1),
        (3, 4, 30, 0.01, 1),
    ],
)
@pytest.mark.parametrize("kind", ["ridge", "logistic"])
def test_probes_match_scikit_learn(hardware, kind, ways, shots, dim, scale, strength):
    bank = (make_bank(dim=dim) + 2) * scale
    head = fp.heads.Ridge(strength) if kind == "ridge" else fp.heads.Logistic(strength)
    result = fp.evaluate(bank.to(hardware), head=head, ways=ways, shots=shots, episodes=8)
    scores = []
    for support, labels, query, truth in each_episode(bank, result, shots):
        oracle = (
            RidgeClassifier(strength)
            if kind == "ridge"
            else LogisticRegression(C=strength, solver="newton-cholesky", tol=1e-13, max_iter=500)
        )
        logits = oracle.fit(support, labels).decision_function(query)
        if ways == 2:
            logits = np.stack([-logits, logits], 1) / (1 if kind == "ridge" else 2)
        scores.append(accuracy_and_loss(logits, truth))
    assert_result(result, scores, 1e-4)


@pytest.mark.parametrize("name", ["ridge", "logistic", "logistic(C=300)"])
@pytest.mark.parametrize(
    ("ways", "shots", "dim"), [(60, [2, 12], 64), (3, [5, 90], 7), (40, [6], 400)]
)
def test_probes_at_many_ways_or_shots_match_scikit_learn(hardware, name, ways, shots, dim):
    bank = make_bank(ways, 100, dim) * torch.linspace(0.1, 2, dim) + 1
    result = fp.evaluate(
        bank.to(hardware), head=name, ways=ways, shots=shots, queries=8, episodes=1
    )
    oracle = RidgeClassifier()
    if name != "ridge":
        oracle = LogisticRegression(C=300 if "C" in name else 1, solver="newton-cg", tol=1e-10)
    for place, k in enumerate(shots):
        ((support, labels, query, truth),) = each_episode(bank, result, k)
        accuracy, loss = accuracy_and_loss(
            oracle.fit(support, labels).decision_function(query), truth
        )
        assert result.accuracy[place] == pytest.approx(accuracy)
        assert result.loss[place] == pytest.approx(loss, rel=1e-4)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def kernel_ridge(support, labels, query):
    model = KernelRidge(alpha=0.3, kernel="rbf", gamma=1)
    return model.fit(support, np.eye(4)[labels] - 1 / 4).predict(query)


def matching(support, labels, query):
    scores = query @ unit(support).T
    return np.stack([logsumexp(scores[:, labels == way], 1) for way in range(4)], 1)


def whitened(support, labels, query):
    residuals = support - np.array([support[labels == way].mean(0) for way in labels])
    spread, axes = np.linalg.eigh(residuals.T @ residuals)
    scaled = axes / np.sqrt(spread / max(spread.mean(), 1e-20) + 10)
    return (support - support.mean(0)) @ scaled, labels, (query - support.mean(0)) @ scaled


def whitened_kernel(*episode):
    support, labels, query = whitened(*episode)
    return kernel_ridge(unit(support), labels, unit(query))


DEFINITIONS = {
    "kernel": kernel_ridge,
    "knn": lambda s, y, q: KNeighborsClassifier(1).fit(s, y).predict_proba(q),
    "knn(k=3)": lambda s, y, q: 3 * KNeighborsClassifier(3).fit(s, y).predict_proba(q),
    "matching": matching,
    "episode-whiten": lambda *episode: nearest_mean(*whitened(*episode)),
    "episode-whiten+l2+kernel": whitened_kernel,
}


@pytest.mark.parametrize("name", DEFINITIONS)
@pytest.mark.parametrize(("shots", "dim"), [(1, 20), (3, 80), (6, 9), (5, 30)])
def test_heads_match_their_definitions(hardware, name, shots, dim):
    bank = make_bank(dim=dim) / dim**0.5 + 0.1
    result = fp.evaluate(bank.to(hardware), transform=name, ways=4, shots=shots, episodes=5)
    scores = [
        accuracy_and_loss(DEFINITIONS[name](support, labels, query), truth)
        for support, labels, query, truth in each_episode(bank, result, shots)
    ]
    assert_result(result, scores, 1e-5)


def test_the_kernel_head_decides_where_its_values_would_underflow(hardware):
    bank = (100 * make_bank()).to(hardware)
    nearest = fp.evaluate(bank, head="knn", shots=3, episodes=20)
    assert_allclose(fp.evaluate(bank, head="kernel", replay=nearest).accuracy, nearest.accuracy)


def test_eigenpairs_near_a_guess_are_right_whether_or_not_the_guess_is_good():
    rng = np.random.default_rng(0)
    guess, noise = rng.normal(size=(5, 3, 24)), rng.normal(size=(5, 24, 24))
    guess[4, 2] = 0
    rho = np.array([0, 1e-4, 1e-2, 10, 1e-3])[:, None, None]
    matrices = guess.mT @ guess - rho * (noise @ noise.mT)
    values, vectors = algebra_for(torch.device("cpu")).top_eigenpairs_near(matrices, 3, guess)
    assert_allclose(values, np.linalg.eigvalsh(matrices)[:, :-4:-1], atol=1e-10)
    assert_allclose(matrices @ vectors, vectors * values[:, None], atol=1e-7)
    assert_allclose(vectors.mT @ vectors, np.broadcast_to(np.eye(3), (5, 3, 3)), atol=1e-12)


@pytest.mark.parametrize("name", ["episode-est", "episode-est+l2", "episode-lda", "episode-lda+l2"])
@pytest.mark.parametrize(("ways", "shots", "dim"), [(5, 3, 40), (5, 6, 9), (4, 1, 20), (2, 9, 60)])
def test_per_episode_transforms_match_scipy(hardware, algebra, name, ways, shots, dim):
    bank = make_bank(dim=dim) + 1
    result = fp.evaluate(bank.to(hardware), transform=name, ways=ways, shots=shots, episodes=6)
    scores = []
    for support, labels, query, truth in each_episode(bank, result, shots):
        directions = literal_directions(name[8:11], support, labels, ways - 1)
        support, query = support @ directions.T, query @ directions.T
        if name.endswith("l2") and ways >= 5:
            support, query = (
                x / np.linalg.norm(x, axis=1, keepdims=True) for x in (support, query)
            )
        logits = -cdist(query, support.reshape(ways, shots, -1).mean(1), "sqeuclidean")
        scores.append(accuracy_and_loss(logits, truth))
    assert_result(result, scores, 1e-5)


@pytest.mark.parametrize("name", ["episode-est", "episode-lda"])
def test_at_one_shot_they_decide_as_the_plain_classifier(hardware, name):
    bank = make_bank().to(hardware)
    plain = fp.evaluate(bank, shots=1, episodes=200)
    assert_array_equal(
        fp.evaluate(bank, transform=name, replay=plain).per_episode, plain.per_episode
    )


SHIFT_INVARIANT = ["ridge", "logistic", "episode-est"]
AWKWARD = {
    "constant": lambda bank: bank * 0 + 1,
    "zero": lambda bank: bank * 0,
    "repeated rows": lambda bank: bank[:, :1].expand_as(bank),
    "classes alike": lambda bank: bank[:1, :2].repeat(8, 15, 1),
    "one channel": lambda bank: bank[..., :1],
    "offset": lambda bank: bank + 1e3,
    "small": lambda bank: bank * 1e-6,
    "large": lambda bank: bank * 1e6,
    "half": lambda bank: bank.half(),
    "double": lambda bank: bank.double(),
}


@pytest.mark.parametrize("features", AWKWARD)
@pytest.mark.parametrize("method", PER_EPISODE)
def test_awkward_features(hardware, method, features):
    result = fp.evaluate(
        AWKWARD[features](make_bank()).to(hardware), transform=method, shots=[1, 3], episodes=20
    )
    assert np.isfinite(result.loss).all()
    if features in ("constant", "zero"):
        assert_allclose(result.accuracy, 0.2)
    elif features == "repeated rows":
        assert result.accuracy.min() > 0.99
    elif features in ("half", "double") or (features == "offset" and method in SHIFT_INVARIANT):
        plain = fp.evaluate(make_bank(), transform=method, replay=result)
        assert_allclose(result.accuracy, plain.accuracy, atol=2e-3)
    elif features in ("small", "large") and method in SHIFT_INVARIANT:
        assert result.accuracy.min() > 0.5


@pytest.mark.parametrize("method", PER_EPISODE)
def test_an_episode_does_not_depend_on_the_others(method):
    long = fp.evaluate(make_bank(), transform=method, shots=[4, 2], episodes=45)
    short = fp.evaluate(make_bank(), transform=method, shots=2, episodes=13)
    assert_array_equal(long.per_episode[:13, 1:], short.per_episode)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head": "svm"}, "'svm'.*is not one of"),
        ({"head": "ridge(alpha=0)"}, "alpha must be positive"),
        ({"transform": "ridge+l2"}, "out of order"),
        ({"transform": "ridge", "head": "logistic"}, "out of order"),
    ],
)
def test_bad_methods(options, message):
    with pytest.raises(ValueError, match=message):
        fp.evaluate(make_bank(), **options)


def test_auto_evens_out_columns_in_different_units_from_few_rows():
    """Unscaled, wine's largest column decides, and five rows a class score 71%."""
    result = fp.evaluate(*load_wine(return_X_y=True), head="auto", shots=[3, 5], episodes=50)
    assert (result.accuracy > 0.87).all()

"""Every C++ kernel on shapes drawn from a seed. `make sanitize` runs many more of them."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from oracles import literal_loss, literal_stats, make_bank
from scipy.spatial.distance import cdist
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

import fastproto as fp
from fastproto.kernels import LinearHeads, backend_for
from fastproto.kernels.cpp import INSTRUCTION_SETS

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


class Draw:
    def __init__(self, seed):
        self.rng, self.seed, self.dtype = np.random.default_rng(seed), seed, DTYPES[seed % 4]

    def size(self, least, most):
        """Small sizes are as likely as large ones."""
        return int(np.exp(self.rng.uniform(np.log(least), np.log(most + 1))))

    def flip(self):
        return bool(self.rng.integers(2))

    def rows(self, classes, least, most, dim):
        """Return shuffled rows of ragged classes, and their labels."""
        sizes = np.array([self.size(least, most) for _ in range(classes)])
        bank = make_bank(classes, most, dim, self.rng.integers(2**30))[
            np.arange(most) < sizes[:, None]
        ]
        order = self.rng.permutation(len(bank))
        return bank[order].to(self.dtype), np.arange(classes).repeat(sizes)[order]


@pytest.fixture(params=INSTRUCTION_SETS)
def draw(request, monkeypatch, threads, trial):
    monkeypatch.setenv("FASTPROTO_BACKEND", request.param)
    threads(1 + trial % 3)
    return Draw(trial)


def by_the_reference(monkeypatch, call):
    found = call()
    monkeypatch.setenv("FASTPROTO_BACKEND", "reference")
    return found, call()


@pytest.mark.parametrize("step", [0, 4], ids=["direct", "by table"])
def test_protocols(draw, step, monkeypatch):
    monkeypatch.setattr("fastproto.kernels.cpp.tabulating_step", lambda *_: step)
    classes, dim, queries = draw.size(2, 24), draw.size(1, 400), draw.size(1, 20)
    shots = sorted({draw.size(1, 12) for _ in range(draw.size(1, 5))})
    least = 3 * (shots[-1] + queries)
    rows, labels = draw.rows(classes, least, least + draw.size(1, 200), dim)
    options = {"ways": draw.size(2, classes), "shots": shots, "queries": queries}
    if draw.flip():
        options["min_shots"] = draw.size(1, shots[0])
    if draw.flip():
        options["query_pool"] = draw.rows(classes, queries, queries + draw.size(1, 200), dim)
        options["queries"] = "all" if draw.flip() else queries
    elif draw.flip():
        options["groups"] = np.arange(len(rows)) // 2
    options |= {"episodes": draw.size(2, 9), "by_class": True, "interval": "fresh"}
    found, expected = by_the_reference(monkeypatch, lambda: fp.evaluate(rows, labels, **options))
    assert_array_equal(found.by_class.confusion, expected.by_class.confusion)
    assert_array_equal(found.per_episode, expected.per_episode)
    assert_allclose(found.loss, expected.loss, rtol=1e-4, atol=1e-6)
    assert_allclose(found.fresh_ci95, expected.fresh_ci95, rtol=1e-5)


def test_a_head_trained_by_sgd(draw, monkeypatch):
    ways, shots, head = draw.size(2, 9), draw.size(1, 7), fp.heads.Baseline(epochs=2)
    rows, labels = draw.rows(ways, 12, 20, draw.size(1, 200))
    options = {"ways": ways, "shots": shots, "queries": 5, "episodes": draw.size(1, 40)}
    head = fp.heads.BaselinePlusPlus(epochs=2) if draw.flip() else head
    found, expected = by_the_reference(
        monkeypatch, lambda: fp.evaluate(rows, labels, head=head, **options)
    )
    assert_allclose(found.loss, expected.loss, rtol=1e-4)


def test_linear_heads(draw):
    pool, _ = draw.rows(3, 1, 30, draw.size(1, 300))
    episodes, shots, ways, queries = (draw.size(*x) for x in [(1, 4), (1, 5), (2, 90), (1, 60)])
    query = torch.from_numpy(draw.rng.integers(-1, len(pool), size=(episodes, ways, queries)))
    weight = draw.rng.normal(size=(episodes, shots, ways, pool.shape[1])) * draw.size(1, 30) / 9
    bias = draw.rng.normal(size=weight.shape[:3])
    weight[:, :, -1], bias[:, :, -1] = weight[:, :, 0], bias[:, :, 0] + 1e-9  # float32 sees a tie
    centre = pool[:1].double().expand(episodes, -1)
    predictions = torch.empty(*query.shape, shots, dtype=torch.int32)
    heads = LinearHeads(torch.from_numpy(weight), torch.from_numpy(bias), centre, draw.seed % 2 / 8)
    correct, loss = backend_for(pool.device).score_linear(pool, query, heads, predictions)
    rows = (pool[query].double() - centre[0]).numpy()
    if heads.length_offset:
        rows /= np.linalg.norm(rows, axis=3, keepdims=True) + heads.length_offset
    logits = np.einsum("ewqd,eskd->ewqsk", rows, weight) + bias[:, None, None]
    filled, truth = query.numpy() >= 0, np.arange(ways)[:, None, None]
    assert_array_equal(predictions[filled], logits.argmax(4)[filled])
    assert_array_equal(correct.T, ((logits.argmax(4) == truth) & filled[..., None]).sum((1, 2)))
    own = np.take_along_axis(log_softmax(logits, 4), truth[None, ..., None], 4)[..., 0]
    assert_allclose(loss.T, -(own * filled[..., None]).sum((1, 2)), rtol=1e-5, atol=1e-5)


def test_products_and_mixtures_of_supports(draw):
    episodes, count, columns, dim = (draw.size(1, most) for most in (5, 160, 20, 300))
    given = torch.from_numpy(draw.rng.normal(size=(episodes, count, dim))).to(draw.dtype)
    rows, backend = given.double().numpy(), backend_for(given.device)
    directions, mixes = (draw.rng.normal(size=(episodes, columns, n)) for n in (dim, count))
    for found, expected in [
        (backend.multiply_supports(given, None), np.einsum("esd,etd->est", rows, rows)),
        (
            backend.multiply_supports(given, torch.from_numpy(directions)),
            np.einsum("esd,ecd->esc", rows, directions),
        ),
        (backend.mix_supports(given, torch.from_numpy(mixes)), mixes @ rows),
    ]:
        assert_allclose(found, expected, rtol=1e-12, atol=1e-12)


def test_softmax_regression(draw):
    ways, episodes, penalty = draw.size(2, 100), draw.size(1, 3), draw.size(1, 100) / 100
    rows, labels = draw.rows(ways, 2, draw.size(2, 40), draw.size(1, 120))
    rows = torch.stack([rows.double() * (e + 1) / rows.shape[1] ** 0.5 for e in range(episodes)])
    rows, labels = (
        (rows - rows.mean(1, keepdim=True)).float(),
        torch.tensor(labels).expand(episodes, -1),
    )
    start = rows.new_zeros(episodes, ways, rows.shape[2] + 1)
    weights, _ = backend_for(rows.device).solve_softmax(rows, labels, penalty, start)
    for own, found in zip(rows.double().numpy(), weights.double().numpy(), strict=True):
        # For two classes scikit-learn fits one vector, which is a softmax at twice the penalty.
        oracle = LogisticRegression(C=(1 + (ways == 2)) / penalty, solver="newton-cg", tol=1e-11)
        expected = oracle.fit(own, labels[0]).predict_log_proba(own)
        assert_allclose(log_softmax(own @ found[:, :-1].T + found[:, -1], 1), expected, atol=2e-3)


def test_centred_sums(draw, monkeypatch):
    monkeypatch.setattr("fastproto.kernels.cpp._LARGE_SCATTER", 0)
    ways = draw.size(2, 9)
    rows, labels = draw.rows(ways, 2, draw.size(2, 400), draw.size(1, 150))
    found = backend_for(rows.device).centred_sums(rows[None], torch.tensor(labels)[None], ways)
    centred = rows.double().numpy() - rows.double().numpy().mean(0)
    assert_allclose(found.by_class[0], np.eye(ways)[labels].T @ centred, atol=1e-10)
    assert_allclose(found.scatter[0].tril(), np.tril(centred.T @ centred), atol=1e-10)


def test_class_statistics(draw):
    rows, labels = draw.rows(draw.size(2, 9), 2, draw.size(2, 900), draw.size(1, 200))
    stats, tolerance = fp.class_stats(rows, labels), 1e-12 if draw.dtype == torch.double else 2e-6
    found = stats.means, stats.between, stats.within, stats.total
    for got, want in zip(found, literal_stats(rows.double(), labels), strict=True):
        assert_allclose(got, want, rtol=0, atol=tolerance * abs(want).max())
    assert torch.equal(stats.within, stats.within.T)


def test_the_classifier(draw):
    rows, labels = draw.rows(draw.size(2, 200), 1, draw.size(2, 9), draw.size(2, 300))
    model = fp.PrototypeClassifier().fit(rows, labels)
    distances = cdist(rows.double(), model.prototypes_)
    chosen = distances[np.arange(len(rows)), model.predict(rows)]
    assert_allclose(chosen, distances.min(1), atol=1e-6)  # the means were rounded to float32


def test_the_loss(draw):
    ways, dim, episodes = draw.size(2, 40), draw.size(2, 300), draw.size(1, 4)
    counts = ways + draw.size(1, 60), draw.size(1, 90)
    inputs = [torch.from_numpy(draw.rng.normal(size=(episodes, n, dim)) / 4) for n in counts]
    labels, asked = (torch.from_numpy(draw.rng.integers(-1, ways, (episodes, n))) for n in counts)
    labels[:, :ways], asked[:, 0] = torch.arange(ways), 0
    labels[labels < 0], asked[asked < 0] = -100, -100
    options = {"ways": ways, "distance": ["sqeuclidean", "euclidean", "cosine"][draw.seed % 3]}
    outputs = []
    for function, dtype in (fp.prototypical_loss, draw.dtype), (literal_loss, torch.double):
        support, query = (x.to(draw.dtype).to(dtype).requires_grad_() for x in inputs)
        loss = function(support, labels, query, asked, reduction="sum", **options)
        outputs.append([loss.detach(), *torch.autograd.grad(loss, (support, query))])
    for got, want in zip(*outputs, strict=True):
        rounding = torch.finfo(got.dtype).eps
        assert_allclose(got.double(), want, rtol=rounding, atol=2e-5 * want.abs().max().item())


def test_logits_whose_prototypes_outgrow_the_cache(draw):
    """Several panels of queries then share each run of prototypes."""
    ways, queries, dim = draw.size(260, 400), draw.size(20, 200), draw.size(520, 800)
    means, query = (
        torch.from_numpy(draw.rng.normal(size=(n, dim))).float() for n in (ways, queries)
    )
    logits = fp.prototypical_logits(means, torch.arange(ways), query, ways=ways)
    assert_allclose(logits, -cdist(query, means, "sqeuclidean"), rtol=1e-5)

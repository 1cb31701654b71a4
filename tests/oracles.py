"""Definitions in NumPy and SciPy float64, which share no code with the library."""

import numpy as np
import torch
from scipy.linalg import eigh
from scipy.spatial.distance import cdist
from scipy.special import log_softmax


def make_bank(classes=8, rows=30, dim=24, seed=0, spread=0.7):
    rng = np.random.default_rng(seed)
    centres = spread * rng.standard_normal((classes, 1, dim)) * (24 / dim) ** 0.25
    return torch.from_numpy(centres + rng.standard_normal((classes, rows, dim))).float()


def score(features, episodes, shots):
    """Return the correct queries and the mean loss, each [episodes, shots]."""
    table = torch.as_tensor(features).cpu().double().flatten(0, -2).numpy()
    _, ways, queries = episodes.query.shape
    truth = np.arange(ways).repeat(queries)
    correct, loss = np.zeros((2, len(episodes), len(shots)))
    for e, (support, query) in enumerate(zip(episodes.support, episodes.query, strict=True)):
        supports, tested = table[support], table[query.ravel()]
        for s, k in enumerate(shots):
            logits = -cdist(tested, supports[:, :k].mean(1), "sqeuclidean")
            correct[e, s] = (logits.argmax(1) == truth).sum()
            loss[e, s] = -log_softmax(logits, 1)[np.arange(len(truth)), truth].mean()
    return correct, loss


def assert_matches_float64(features, result):
    correct, loss = score(features, result.indices, result.shots)
    np.testing.assert_array_equal(
        (result.per_episode * result.ways * result.queries).round(), correct
    )
    expected = loss.mean(0)
    assert (abs(result.loss - expected) <= np.maximum(1e-4 * expected, 1e-6)).all(), (
        result.loss,
        expected,
    )


def loss_episodes(batch=None, ways=4, supports=9, queries=7, dim=11, seed=0, dtype=torch.float32):
    """Return shuffled supports with unequal shots, their labels, queries and theirs."""
    generator = torch.Generator().manual_seed(seed)
    lead = () if batch is None else (batch,)
    order = torch.rand(*lead, supports, generator=generator).argsort(-1)
    support, query = (
        (torch.randn(*lead, rows, dim, generator=generator) * (4 / dim) ** 0.5).to(dtype)
        for rows in (supports, queries)
    )
    return support, order % ways, query, torch.randint(ways, (*lead, queries), generator=generator)


def literal_logits(support, labels, query, ways, distance="sqeuclidean", temperature=None):
    """One class at a time, by direct differences, in float64."""
    if support.ndim == 3:
        episodes = zip(support, labels, query, strict=True)
        return torch.stack(
            [literal_logits(*each, ways, distance, temperature) for each in episodes]
        )
    if temperature is None:
        temperature = 0.1 if distance == "cosine" else 1.0
    columns, query = [], query.double()
    for way in range(ways):
        if not (labels == way).any():
            columns.append(torch.full_like(query[:, 0], -torch.inf))
            continue
        mean = support[labels == way].double().mean(0)
        if distance == "cosine":
            column = 1 - query @ mean / (query.norm(dim=1) * mean.norm())
        else:
            column = (query - mean).square().sum(1) ** (1 if distance == "sqeuclidean" else 0.5)
        columns.append(-column / temperature)
    return torch.stack(columns, 1)


def literal_loss(support, labels, query, asked, ways, reduction="mean", **options):
    logits = literal_logits(support, labels, query, ways, **options)
    real = asked != -100
    losses = torch.nn.functional.cross_entropy(logits[real], asked[real], reduction=reduction)
    return logits.new_zeros(asked.shape).masked_scatter(real, losses) if losses.ndim else losses


WORKED_ROWS = np.array(
    [0, 0, 2, 0, 0, 1, 1, 3, 5, 1, 6, 0, 4, 2, 7, 3, 5, 4, 0, 6, 1, 8, -1, 5, 2, 7, 0, 9, 1, 6],
    float,
).reshape(-1, 2)
WORKED_LABELS = np.repeat([0, 1, 2], [4, 5, 6])


def ragged_classes(classes=7, dim=12, seed=0, least=8):
    """Return shuffled float64 rows of unequal, skewed, correlated classes, and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(
        np.repeat(np.arange(classes), rng.integers(least, least + 30, classes))
    )
    noise = rng.gamma(2, size=(len(labels), dim)) @ rng.standard_normal((dim, dim)) / dim**0.5
    return rng.standard_normal((classes, dim))[labels] + noise * (
        1 + labels[:, None] / classes
    ), labels


def literal_stats(rows, labels):
    """Return the means, and the between, within and total covariances."""
    rows = np.asarray(rows, np.float64)
    groups = [rows[labels == label] for label in np.unique(labels)]
    means = np.array([group.mean(0) for group in groups])
    between = np.mean([np.outer(x, x) for x in means - rows.mean(0)], 0)
    within = np.mean([np.cov(group.T, bias=True) for group in groups], 0)
    return means, between, np.atleast_2d(within), np.atleast_2d(np.cov(rows.T, bias=True))


def literal_directions(kind, rows, labels, count, rho=1e-3, shrinkage=1.0):
    """Return the top unit eigenvectors [count, D], by SciPy's generalised eigh."""
    _, between, within, total = literal_stats(rows, labels)
    ridge = (shrinkage * within.trace() / len(within) or 1) * np.eye(len(within))
    problem = {"pca": (total,), "est": (between - rho * within,), "lda": (between, within + ridge)}
    vectors = eigh(*problem[kind])[1][:, ::-1][:, :count].T
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def each_episode(bank, result, k):
    """Yield each episode's supports at shot k, their labels, its queries and theirs."""
    table, ways = bank.cpu().double().flatten(0, -2).numpy(), np.arange(result.ways)
    for support, query in zip(result.indices.support, result.indices.query, strict=True):
        yield (
            table[support[:, :k].ravel()],
            ways.repeat(k),
            table[query.ravel()],
            ways.repeat(result.queries),
        )


def accuracy_and_loss(logits, truth):
    return (logits.argmax(1) == truth).mean(), -log_softmax(logits, 1)[
        np.arange(len(truth)), truth
    ].mean()


def literal_episodes(result, k):
    """Yield each episode's support rows at shot k, their ways, its query rows and theirs."""
    for support, query in zip(result.indices.support[..., :k], result.indices.query, strict=True):
        held, asked = support >= 0, query >= 0
        yield support[held], held.nonzero()[0], query[asked], asked.nonzero()[0]


def nearest_mean(support, ways, query):
    """Return the prototype classifier's logits."""
    return -cdist(query, [support[ways == way].mean(0) for way in np.unique(ways)], "sqeuclidean")

"""Definitions in NumPy and SciPy float64, which share no code with the library."""

import numpy as np
import torch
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

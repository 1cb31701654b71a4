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

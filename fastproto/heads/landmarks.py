"""Kernel ridge regression on many unit rows, by Nystrom's method: linear in time and memory."""

import torch
from torch import Tensor

from fastproto.episodes.rows import State, Support
from fastproto.heads.ridge import lower_products, solve_penalised
from fastproto.heads.sphere import ALPHA, bandwidth, cluster, rbf, unit
from fastproto.utils.memory import chunk_length
from fastproto.utils.progress import report_progress

_ROWS_A_LANDMARK = 16  # at most, that k-means looks at


def _budget(ways: int) -> int:
    return min(max(24 * ways, 1024), 4096)


def is_solved_exactly(rows: int, ways: int) -> bool:
    """Return whether the rows are so few that landmarks would save nothing."""
    return rows <= max(2048, 1.5 * _budget(ways))


def fit_on_landmarks(support: Support) -> State:
    """Return `rows`, `gamma`, `weights` and `bias`, or nothing if a class would get one landmark:
    that is its prototype.
    """
    each = _budget(support.ways) // support.ways
    if each < 2:
        return {}
    landmarks = torch.stack(
        [
            _landmarks(rows, labels, support.ways, each)
            for rows, labels in zip(support.features, support.labels, strict=True)
        ]
    )
    cosines = landmarks @ landmarks.mT
    gamma = bandwidth(cosines)
    penalty = rbf(cosines, gamma)
    episodes, count, _ = support.features.shape
    normal, sums = (
        torch.zeros_like(penalty),
        penalty.new_zeros(episodes, support.ways, each * support.ways),
    )
    step = chunk_length(8 * episodes * landmarks.shape[1], landmarks.device)
    for first in range(0, count, step):
        report_progress("fitting", first, count)
        rows, labels = (x[:, first : first + step] for x in (support.features, support.labels))
        kernel = rbf(rows @ landmarks.mT, gamma)
        normal += lower_products(kernel)
        sums += Support(kernel, labels, support.ways).sum_by_class(kernel)
    # The intercept is free, so the kernel's values are centred.
    mean = sums.sum(1, keepdim=True) / count
    normal.baddbmm_(mean.mT, mean, alpha=-count).add_(penalty, alpha=ALPHA)
    weights = solve_penalised(normal, (sums - support.counts[..., None] * mean).mT, 1e-6)
    bias = support.counts[:, None] / count - 1 / support.ways - mean @ weights
    return {"rows": landmarks, "gamma": gamma, "weights": weights, "bias": bias}


def _landmarks(rows: Tensor, labels: Tensor, ways: int, each: int) -> Tensor:
    """Return [ways * each, d]: each class's mean and the centres of its clusters.

    Centres are less noisy than rows, and so worth several times as many. They start at even steps
    from the least typical row to the most, which does not depend on the rows' order.
    """
    found = []
    for members in labels.argsort().split(labels.bincount(minlength=ways).tolist()):
        own = rows[members]
        mean = unit(own.mean(0, keepdim=True))
        order = (own @ mean[0]).argsort()
        sample = own[_evenly(order, min(len(own), _ROWS_A_LANDMARK * each))]
        found += [mean, cluster(sample, _evenly(sample, each - 1), steps=3)]
    return torch.cat(found)


def _evenly(values: Tensor, count: int) -> Tensor:
    return values[(2 * torch.arange(count, device=values.device) + 1) * len(values) // (2 * count)]

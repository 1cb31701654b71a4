"""The quantities and lower bounds of Cao, Law and Fidler, and of Hou and Sato.

docs/diagnostics.md has the formulae, whose symbols the names here follow.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastproto.data.stats import ClassStats, Moments
from fastproto.kernels.linalg import algebra_for
from fastproto.utils.memory import chunk_length


def variance_ratio(stats: ClassStats | Moments) -> float:
    """Return Tr between / Tr within."""
    between, within = stats.between.trace().item(), stats.within.trace().item()
    return between / within if within > 0 else math.inf if between > 0 else 0.0


def spectrum(stats: ClassStats | Moments) -> np.ndarray:
    """Return the eigenvalues of the total covariance, in descending order."""
    total = stats.total
    algebra = algebra_for(total.device)
    with algebra.working(len(total)) as xp:
        values = algebra.tensor(xp.linalg.eigvalsh(algebra.array(total)))
    return values.flip(0).clamp(min=0).cpu().numpy()


def intrinsic_dim(stats: ClassStats | Moments | np.ndarray) -> int:
    """Return the fewest eigenvalues of the total covariance that hold 90% of its trace."""
    held = np.cumsum([0, *(stats if isinstance(stats, np.ndarray) else spectrum(stats))])
    return int(np.searchsorted(held, (0.9 - 1e-12) * held[-1]))


def vc_gap(h: int, shots: Sequence[int], delta: float = 0.05) -> np.ndarray:
    """Return Vapnik's bound on test error less training error; infinite where h > 4k."""
    k = np.asarray(shots, np.float64)
    growth = h * (np.log(np.maximum(4 * k / h, 1)) + 1)
    return np.where(h > 4 * k, np.inf, np.sqrt((growth + np.log(4 / delta)) / (2 * k)))


def accuracy_bounds(
    moments: Moments, shots: Sequence[int], ways: int
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return the three lower bounds on accuracy, and Hou and Sato's four terms, each [shots]."""
    k, classes = np.asarray(shots, np.float64), moments.classes
    deltas, within = moments.means - moments.means.mean(0), moments.within
    t, f, fourth, skew, along, norm_variance = _class_moments(moments, deltas).cpu().numpy().T
    d2 = deltas.square().sum(1).cpu().numpy()
    beta, spread, m = d2.mean(), t.mean(), moments.means.square().sum(1).mean().item()
    b = deltas.T @ deltas / classes
    tr_bb, tr_bw, tr_ww = ((x * y).sum().item() for x, y in ((b, b), (b, within), (within, within)))
    q4 = 2 * (d2**2).mean() + 2 * beta**2 + 4 * tr_bb
    # The part of beta that is not the sampling noise of the class means.
    signal = max(0, beta - (1 - 1 / classes) * (t / np.maximum(moments.bank.counts - 1, 1)).mean())

    terms = {
        "norm": 4 / k * norm_variance.mean(),
        "trace": (4 / k + 2 / k**2) * t.var(),
        "within": 8 / k * spread * (spread + m) + 4 * m**2 + 4 * ((t * d2).mean() + spread * beta),
        "between": np.full_like(k, q4),
    }
    kappa = fourth - t**2 - 2 * f
    margin_variance = (
        4 * (1 + 1 / k) * (along.mean() + tr_bw)
        + 4 / k * (tr_ww + f.mean())
        + 2 * (2 * f.mean() / k**2 + kappa.mean() / k**3)
        + 4 / k**2 * skew.mean()
    )
    divisors = {
        "gaussian": 8 * (1 + 1 / k) ** 2 * tr_ww + 16 * (1 + 1 / k) * tr_bw + q4,
        "moment": margin_variance + 2 * t.var() / k**2 + q4,
        "hou_sato": sum(terms.values()),
    }
    two_way = {
        name: 4 * signal**2 / x if signal else np.zeros_like(k) for name, x in divisors.items()
    }
    return {name: np.maximum(0, 1 - (ways - 1) * (1 - x)) for name, x in two_way.items()}, terms


def _class_moments(moments: Moments, deltas: Tensor) -> Tensor:
    """Return [C, 6]: Tr S, Tr S^2, E|e|^4, delta.E[|e|^2 e], delta' S delta and Var |z|^2.

    S is a class's covariance and e a residual. Classes of one size are taken together.
    """
    index, dim = moments.bank.index, moments.dim
    result, budget = deltas.new_empty(len(index), 6), chunk_length(16 * dim, deltas.device)
    for size in np.unique(index.sizes).tolist():
        alike = np.flatnonzero(index.sizes == size)
        for batch in np.array_split(alike, range(step := max(1, budget // size), len(alike), step)):
            members, at = index.take(batch).rows().reshape(-1, size), torch.from_numpy(batch)
            means, offsets = moments.means[at], deltas[at]
            sums, scatter = deltas.new_zeros(len(batch), 5), deltas.new_zeros(())
            for part in np.array_split(members, range(budget, size, budget), axis=1):
                residuals = moments.read(part.ravel()).view(*part.shape, dim) - means[:, None]
                lengths = residuals.square().sum(2)
                along, toward = (residuals @ torch.stack([offsets, means], 2)).unbind(2)
                excess = lengths + 2 * toward  # |z|^2 less the mean's, which an offset cannot swamp
                sums += torch.stack(
                    [lengths, lengths**2, lengths * along, along**2, excess**2], 1
                ).sum(2)
                # The Gram matrix has the covariance's nonzero eigenvalues.
                is_short = size <= min(dim, budget)
                scatter = scatter + (
                    residuals @ residuals.mT if is_short else residuals.mT @ residuals
                )
            t, fourth, skew, spread, excess = (sums / size).T
            f = scatter.square().sum((1, 2)) / size**2
            result[at] = torch.stack([t, f, fourth, skew, spread, (excess - t**2).clamp(min=0)], 1)
    return result

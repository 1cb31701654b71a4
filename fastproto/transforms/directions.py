"""The directions of EST and LDA, over any array module, for one problem or a batch of them.

`offsets` [..., C, D] are the centred class means over sqrt(C), and `within` is [..., D, D]. Each
function returns eigenvalues [..., count] and unit directions [..., count, D].
"""

import torch
from torch import Tensor

from fastproto.kernels.linalg import Algebra, Array

NEGLIGIBLE = 1e-10  # of the largest eigenvalue
# Fewer classes give at most three directions, where length is much of what tells them apart: with
# two, l2 would keep only a sign. An l2 that directly follows such a projection is skipped.
FEWEST_CLASSES_FOR_L2 = 5


def est_directions(
    algebra: Algebra, offsets: Tensor, within: Tensor, rho: float, count: int
) -> tuple[Tensor, Tensor]:
    with algebra.working(within.shape[-1]):
        means = algebra.array(offsets)
        matrix = means.mT @ means - rho * algebra.array(within)
        # The offsets are linearly dependent, so all but one span them.
        values, vectors = algebra.top_eigenpairs_near(matrix, count, means[..., 1:, :])
        return algebra.tensor(values), algebra.tensor(vectors).mT


def lda_directions(
    algebra: Algebra, offsets: Tensor, within: Tensor, shrinkage: float, width: int, count: int
) -> tuple[Tensor, Tensor]:
    """`width` is the features' own D, which `offsets` may have been reduced from."""
    with algebra.working(within.shape[-1]) as xp:
        matrix, means = algebra.array(within) * 1, algebra.array(offsets)
        at = _diagonal(algebra, matrix)
        matrix[..., at, at] += _ridge(algebra, matrix, means, shrinkage, width)[..., None]
        means = _narrow_factor(algebra, means)
        if shrinkage < 1e-4:
            _check_invertible(xp.linalg.eigvalsh(matrix), shrinkage)
        # (W + ridge)^-1 H H^T shares its eigenvalues with the symmetric H^T (W + ridge)^-1 H.
        solved = xp.linalg.solve(matrix, means.mT)
        values, mixes = algebra.top_eigenpairs(means @ solved, count)
        vectors = (solved @ mixes).mT
        lengths = (vectors * vectors).sum(-1)[..., None] ** 0.5
        return algebra.tensor(values), algebra.tensor(vectors / lengths.clip(1e-300, None))


def whitening_matrix(algebra: Algebra, offsets: Tensor, within: Tensor, shrinkage: float) -> Tensor:
    """Return the symmetric (within + ridge)^(-1/2) [D, D], with LDA's ridge."""
    with algebra.working(len(within)) as xp:
        matrix = algebra.array(within)
        values, axes = xp.linalg.eigh(matrix)
        ridge = _ridge(algebra, matrix, algebra.array(offsets), shrinkage, len(within))
        values = values.clip(0, None) + ridge
        if shrinkage < 1e-4:
            _check_invertible(values, shrinkage)
        return algebra.tensor(axes * values**-0.5 @ axes.T)


def _diagonal(algebra: Algebra, matrix: Array) -> Array:
    return algebra.array(torch.arange(matrix.shape[-1], device=algebra.device))


def _ridge(algebra: Algebra, within: Array, offsets: Array, shrinkage: float, width: int) -> Array:
    xp, at = algebra.xp, _diagonal(algebra, within)
    spread, separation = within[..., at, at].sum(-1), (offsets * offsets).sum((-2, -1))
    # With no spread within classes every shrinkage gives the same directions.
    ridge = xp.where(spread > NEGLIGIBLE * separation, shrinkage * spread / width, separation)
    return ridge + (ridge + spread <= 0)


def _narrow_factor(algebra: Algebra, offsets: Array) -> Array:
    """Return at most D rows with the same scatter."""
    classes, dim = offsets.shape[-2:]
    if classes <= dim:
        return offsets
    values, vectors = algebra.top_eigenpairs(offsets.mT @ offsets, dim)
    return vectors.mT * (values.clip(0, None) ** 0.5)[..., None]


def _check_invertible(spectrum: Array, shrinkage: float) -> None:
    if not (spectrum[..., 0] > 1e-7 * spectrum[..., -1]).all():
        raise ValueError(
            f"the within-class covariance is singular at shrinkage={shrinkage}; raise the shrinkage"
        )


def is_significant(values: Tensor) -> Tensor:
    return values > NEGLIGIBLE * values[..., :1].clamp(min=0)

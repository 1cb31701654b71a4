"""Ridge regression on the labels, as scikit-learn defines it, with an unpenalised intercept."""

import torch
from torch import Tensor

from fastproto.episodes.rows import State, Support
from fastproto.heads.base import LinearHead
from fastproto.kernels import backend_for
from fastproto.utils.checks import real_number

_BLOCK = 96  # columns; narrower blocks would run below the multiply-add peak


class Ridge(LinearHead):
    """scikit-learn's RidgeClassifier(alpha). Its loss treats the decision values as logits."""

    kind, rotation_invariant, shift_invariant = "ridge", True, True
    widens_supports = True

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = real_number("alpha", alpha)

    def fit(self, support: Support) -> State:
        rows, labels, ways = support.features, support.labels, support.ways
        if rows.shape[1] >= rows.shape[2]:
            centre, sums, scatter = backend_for(rows.device).centred_sums(rows, labels, ways)
            weight = solve_penalised(scatter, sums.mT, self.alpha).mT
        else:  # the dual form: the weights are mixes of the supports
            centre = rows.mean(1, keepdim=True, dtype=torch.float64)
            rows, targets = rows - centre, support.one_hot.double()
            targets = targets - targets.mean(1, keepdim=True)
            weight = solve_penalised(lower_products(rows.mT), targets, self.alpha).mT @ rows
        # A shift that all classes share decides nothing, and would swamp tiny products.
        counts = support.counts[:, None].double()
        bias = 2 * (counts - counts.amax(2, keepdim=True)) / labels.shape[1]
        return {"centre": centre, "weight": 2 * weight, "bias": bias}


def solve_penalised(matrix: Tensor, right: Tensor, penalty: float) -> Tensor:
    """Return (matrix + penalty I)^-1 right. Only the lower triangle is read; it is overwritten."""
    diagonal = matrix.diagonal(dim1=1, dim2=2)
    diagonal += (1e-14 * diagonal.sum(1, keepdim=True)).clamp(min=penalty)  # or rounding swamps it
    factor = torch.linalg.cholesky_ex(matrix).L
    half = torch.linalg.solve_triangular(factor, right, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)


def lower_products(rows: Tensor) -> Tensor:
    """Return [E, d, d], whose lower triangle is that of rows^T rows: about half of its work."""
    width = rows.shape[2]
    if width < 2 * _BLOCK or not rows.is_cpu:
        return rows.mT @ rows
    products = rows.new_zeros(len(rows), width, width)
    for first in range(0, width, _BLOCK):
        block = slice(first, first + _BLOCK)
        products[:, first:, block] = rows[..., first:].mT @ rows[..., block]
    return products

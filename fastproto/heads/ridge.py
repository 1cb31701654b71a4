"""Ridge regression on the labels, as scikit-learn defines it, with an unpenalised intercept."""

import torch
from torch import Tensor

from fastproto.episodes.rows import State, Support
from fastproto.heads.base import LinearHead
from fastproto.utils.checks import real_number

_BLOCK = 96  # columns; narrower blocks would run below the multiply-add peak


class Ridge(LinearHead):
    """scikit-learn's RidgeClassifier(alpha). Its loss treats the decision values as logits."""

    kind, rotation_invariant, shift_invariant = "ridge", True, True

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = real_number("alpha", alpha)

    def fit(self, support: Support) -> State:
        weight = 2 * least_squares(support, support.features - support.centre, self.alpha)
        # A shift that all classes share decides nothing, and would swamp tiny products.
        counts = support.counts[:, None]
        bias = 2 * (counts - counts.amax(2, keepdim=True)) / support.labels.shape[1]
        return {"centre": support.centre, "weight": weight, "bias": bias}


def least_squares(support: Support, rows: Tensor, penalty: float) -> Tensor:
    """Return the weights [E, ways, d] that map the centred `rows` to their one-hot labels."""
    if rows.shape[1] >= rows.shape[2]:
        return solve_penalised(lower_products(rows), support.sum_by_class(rows).mT, penalty).mT
    # The dual form: the weights are mixes of the supports.
    targets = support.one_hot - support.one_hot.mean(1, keepdim=True)
    return solve_penalised(lower_products(rows.mT), targets, penalty).mT @ rows


def solve_penalised(matrix: Tensor, right: Tensor, penalty: float) -> Tensor:
    """Return (matrix + penalty I)^-1 right. Only the lower triangle is read; it is overwritten."""
    diagonal = matrix.diagonal(dim1=1, dim2=2)
    diagonal += (1e-14 * diagonal.sum(1, keepdim=True)).clamp(min=penalty)  # or rounding swamps it
    return torch.cholesky_solve(right, torch.linalg.cholesky_ex(matrix).L)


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

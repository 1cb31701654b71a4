"""Logistic regression, as scikit-learn defines it, with an unpenalised intercept."""

import math

import torch
from torch import Tensor

from fastproto.episodes.rows import State, Support
from fastproto.episodes.span import Span
from fastproto.heads.base import LinearHead
from fastproto.kernels import backend_for
from fastproto.kernels.reference_regression import MOST_RANK
from fastproto.utils.checks import real_number, require_memory

_LARGE = 2**16  # multiply-adds in an episode's product, from which float32 saves time


class Logistic(LinearHead):
    """scikit-learn's LogisticRegression(C), solved to convergence."""

    kind, rotation_invariant, shift_invariant = "logistic", True, True

    def __init__(self, C: float = 1.0) -> None:
        self.C = real_number("C", C)

    def fit(self, support: Support) -> State:
        return self.refit(support, {})

    def refit(self, support: Support, earlier: State) -> State:
        rows, ways = support.features - support.centre, support.ways
        episodes, count, width = rows.shape
        if rows.is_cpu:
            what = f"logistic regression on {count:,} rows of {ways:,} classes"
            require_memory(32 * episodes * count * ways, what, "use ridge, or fewer rows")
        # With many rows a class, the solver's diagonal does best along the principal axes.
        span = _PrincipalAxes(rows) if count > max(width, MOST_RANK * ways // 2) else Span(rows)
        start = rows.new_zeros(episodes, ways, span.coordinates.shape[2] + 1)
        if earlier:
            start[..., :-1] = span.lower(earlier["weight"])
            start[..., -1:] = self.logits(earlier, support.centre).mT
        # For two classes scikit-learn fits one vector, which is a softmax at twice the penalty.
        penalty = (2 if ways == 2 else 1) / self.C
        solution = _minimise(span.coordinates, support.labels, penalty, start)
        weight, bias = span.lift(solution[..., :-1]), solution[..., -1:].mT
        return {"centre": support.centre, "weight": weight, "bias": bias}


def _minimise(rows: Tensor, labels: Tensor, penalty: float, weights: Tensor) -> Tensor:
    """Large problems are solved in float32, and go on in float64 if that stalls."""
    solve = backend_for(rows.device).solve_softmax
    if rows[0].numel() * weights.shape[1] >= _LARGE:
        # Rows of about unit length keep float32 in range. A power of two scales them exactly, so
        # that an episode's answer does not depend on its batch.
        length = 2.0 ** math.frexp(rows.norm().item() / rows[..., 0].numel() ** 0.5)[1]
        if 1e-8 * length**2 < penalty < 1e4 * length**2:
            scales = torch.nn.functional.pad(rows.new_full(rows.shape[2:], length), (0, 1), value=1)
            start = (weights * scales).float()
            weights, has_converged = solve(
                (rows / length).float(), labels, penalty / length**2, start
            )
            weights = weights / scales
            if has_converged:
                return weights
    weights, has_converged = solve(rows, labels, penalty, weights)
    if not has_converged:
        raise ValueError("the logistic head did not converge; lower C, or normalise the rows (l2)")
    return weights


class _PrincipalAxes:
    """As a `Span`, along the eigenvectors of the rows' scatter."""

    def __init__(self, rows: Tensor) -> None:
        self._axes = torch.linalg.eigh(rows.mT @ rows).eigenvectors
        self.coordinates = rows @ self._axes

    def lift(self, vectors: Tensor) -> Tensor:
        return vectors @ self._axes.mT

    def lower(self, directions: Tensor) -> Tensor:
        return directions @ self._axes

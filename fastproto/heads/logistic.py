"""Logistic regression, as scikit-learn defines it, with an unpenalised intercept."""

import torch

from fastproto.episodes.rows import State, Support
from fastproto.episodes.span import Span
from fastproto.heads.base import LinearHead
from fastproto.heads.softmax_regression import MOST_RANK, minimise_cross_entropy
from fastproto.utils.checks import real_number, require_memory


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
        solution = minimise_cross_entropy(span.coordinates, support.labels, penalty, start)
        weight, bias = span.lift(solution[..., :-1]), solution[..., -1:].mT
        return {"centre": support.centre, "weight": weight, "bias": bias}


class _PrincipalAxes:
    """As a `Span`, along the eigenvectors of the rows' scatter."""

    def __init__(self, rows: torch.Tensor) -> None:
        self._axes = torch.linalg.eigh(rows.mT @ rows).eigenvectors
        self.coordinates = rows @ self._axes

    def lift(self, vectors: torch.Tensor) -> torch.Tensor:
        return vectors @ self._axes.mT

    def lower(self, directions: torch.Tensor) -> torch.Tensor:
        return directions @ self._axes

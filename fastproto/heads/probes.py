"""Ridge and logistic regression, as scikit-learn defines them, with an unpenalised intercept."""

import torch
from torch import Tensor

from fastproto.episodes.span import EpisodeRows, Span, Supports
from fastproto.heads.base import Draws, Head
from fastproto.heads.newton import minimise_cross_entropy
from fastproto.utils.checks import real_number


class _Probe(Head):
    def logits(self, given: Supports, query: EpisodeRows, draws: Draws) -> Tensor:
        directions, bias = self._fit(Span(given.rows, centred=True), given.targets())
        at_mean = given.rows.project(directions).mean(1, keepdim=True)
        return query.project(directions).sub_(at_mean).add_(bias)

    def _fit(self, span: Span, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Fit the supports to one-hot `targets` [episodes, ways, m].

        Return weights [episodes, ways, D], and the logits [episodes, 1, ways] at the rows' mean.
        """
        raise NotImplementedError


def _centred(values: Tensor, axis: int) -> Tensor:
    return values - values.mean(axis, keepdim=True)


def _solve_penalised(normal: Tensor, right: Tensor, penalty: float) -> Tensor:
    """Return right @ (normal + penalty)^-1. `normal` is overwritten."""
    diagonal = normal.diagonal(dim1=1, dim2=2)
    diagonal += (1e-14 * diagonal.sum(1, keepdim=True)).clamp(min=penalty)  # or rounding swamps it
    return torch.cholesky_solve(right.mT, torch.linalg.cholesky_ex(normal).L).mT


def _least_squares(rows: Tensor, targets: Tensor, penalty: float) -> Tensor:
    return _solve_penalised(rows.mT @ rows, targets @ rows, penalty)


class Ridge(_Probe):
    """scikit-learn's RidgeClassifier(alpha). Its loss treats the decision values as logits."""

    kind = "ridge"

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = real_number("alpha", alpha)

    def _fit(self, span: Span, targets: Tensor) -> tuple[Tensor, Tensor]:
        # A shift that all classes share decides nothing, and would swamp tiny products.
        counts = targets.sum(2)[:, None]
        intercepts = 2 * (counts - counts.amax(2, keepdim=True)) / targets.shape[2]
        if span.is_whole_space:
            rows = _centred(span.coordinates, 1)
            return _least_squares(rows, 2 * targets, self.alpha), intercepts
        # The dual form gives the weights as mixes of the supports, with no need of coordinates.
        gram = _centred(_centred(span.gram(), 1), 2)
        mixes = _solve_penalised(gram, 2 * _centred(targets, 2), self.alpha)
        return span.mix(_centred(mixes, 2)), intercepts


class Logistic(_Probe):
    """scikit-learn's LogisticRegression(C), solved to convergence."""

    kind = "logistic"

    def __init__(self, C: float = 1.0) -> None:
        self.C = real_number("C", C)

    def _fit(self, span: Span, targets: Tensor) -> tuple[Tensor, Tensor]:
        rows, ways = _centred(span.coordinates, 1), targets.shape[1]
        # For two classes scikit-learn fits one vector, which is a softmax at twice the penalty.
        penalty = (2 if ways == 2 else 1) / self.C
        start = _least_squares(rows, targets, ways * penalty) * ways
        solution = minimise_cross_entropy(rows, targets, penalty, start)
        return span.lift(solution[..., :-1]), solution[..., -1:].mT

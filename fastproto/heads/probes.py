"""Ridge and logistic regression, as scikit-learn defines them, with an unpenalised intercept."""

import torch
from torch import Tensor

from fastproto.checks import real_number
from fastproto.heads.base import Draws, Head
from fastproto.heads.newton import minimise_cross_entropy
from fastproto.span import EpisodeRows, Span


class _Probe(Head):
    def logits(self, support: EpisodeRows, query: EpisodeRows, ways: int, draws: Draws) -> Tensor:
        span = Span(support, centred=True)
        centred = span.coordinates - span.coordinates.mean(1, keepdim=True)
        identity = torch.eye(ways, dtype=centred.dtype, device=centred.device)
        weights, bias = self._fit(centred, identity.repeat_interleave(centred.shape[1] // ways, 1))
        directions = span.lift(weights)
        at_mean = support.project(directions).mean(1, keepdim=True)
        return query.project(directions).sub_(at_mean).add_(bias)

    def _fit(self, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | float]:
        """Fit centred `rows` [episodes, m, r] to one-hot `targets` [ways, m].

        Return weights [episodes, ways, r], and the logits [episodes, 1, ways] at the rows' mean.
        """
        raise NotImplementedError


def _least_squares(rows: Tensor, targets: Tensor, penalty: float) -> Tensor:
    normal = rows.mT @ rows
    diagonal = normal.diagonal(dim1=1, dim2=2)
    diagonal += (1e-14 * diagonal.sum(1, keepdim=True)).clamp(min=penalty)  # or rounding swamps it
    return torch.cholesky_solve((targets @ rows).mT, torch.linalg.cholesky_ex(normal).L).mT


class Ridge(_Probe):
    """scikit-learn's RidgeClassifier(alpha). Its loss treats the decision values as logits."""

    kind = "ridge"

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = real_number("alpha", alpha)

    def _fit(self, rows: Tensor, targets: Tensor) -> tuple[Tensor, float]:
        # The classes are balanced, so they share one intercept, which decides nothing.
        return _least_squares(rows, 2 * targets, self.alpha), 0.0


class Logistic(_Probe):
    """scikit-learn's LogisticRegression(C), solved to convergence."""

    kind = "logistic"

    def __init__(self, C: float = 1.0) -> None:
        self.C = real_number("C", C)

    def _fit(self, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        # For two classes scikit-learn fits one vector, which is a softmax at twice the penalty.
        penalty = (2 if len(targets) == 2 else 1) / self.C
        start = _least_squares(rows, targets, len(targets) * penalty) * len(targets)
        solution = minimise_cross_entropy(rows, targets, penalty, start)
        return solution[..., :-1], solution[..., -1:].mT

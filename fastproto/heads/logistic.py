"""Logistic regression, as scikit-learn defines it, with an unpenalised intercept."""

from fastproto.episodes.rows import State, Support
from fastproto.episodes.span import Span
from fastproto.heads.base import LinearHead
from fastproto.heads.newton import minimise_cross_entropy
from fastproto.heads.ridge import least_squares
from fastproto.utils.checks import real_number


class Logistic(LinearHead):
    """scikit-learn's LogisticRegression(C), solved to convergence."""

    kind, rotation_invariant, shift_invariant = "logistic", True, True

    def __init__(self, C: float = 1.0) -> None:
        self.C = real_number("C", C)

    def fit(self, support: Support) -> State:
        span, ways = Span(support.features - support.centre), support.ways
        # For two classes scikit-learn fits one vector, which is a softmax at twice the penalty.
        penalty = (2 if ways == 2 else 1) / self.C
        start = least_squares(support, span.coordinates, ways * penalty) * ways
        solution = minimise_cross_entropy(span.coordinates, support.one_hot.mT, penalty, start)
        weight, bias = span.lift(solution[..., :-1]), solution[..., -1:].mT
        return {"centre": support.centre, "weight": weight, "bias": bias}

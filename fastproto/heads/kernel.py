"""Kernel ridge regression on the labels."""

from torch import Tensor

from fastproto.episodes.rows import State, Support
from fastproto.heads.base import Head, squared_distances
from fastproto.heads.ridge import solve_penalised
from fastproto.utils.checks import real_number

_LEAST_EXPONENT = -60  # a float32 still has all its digits there


class Kernel(Head):
    """Fits the targets y - 1 / ways with exp(-gamma |a - b|^2 / 2). The defaults suit unit rows."""

    kind, rotation_invariant, shift_invariant = "kernel", True, True

    def __init__(self, gamma: float = 2.0, alpha: float = 0.3) -> None:
        self.gamma, self.alpha = real_number("gamma", gamma), real_number("alpha", alpha)

    def fit(self, support: Support) -> State:
        rows = support.features - support.centre
        distances = squared_distances(rows, rows).clamp_(min=0)
        distances.diagonal(dim1=1, dim2=2).zero_()
        system = distances.mul_(-self.gamma / 2).exp_()
        weights = solve_penalised(system, support.one_hot - 1 / support.ways, self.alpha)
        return {"centre": support.centre, "rows": rows, "weights": weights}

    def logits(self, state: State, query: Tensor) -> Tensor:
        exponents = squared_distances(query - state["centre"], state["rows"]) * (-self.gamma / 2)
        # A query far from every support is scaled up, which keeps its decision from underflowing.
        shortfall = (exponents.amax(2, keepdim=True) - _LEAST_EXPONENT).clamp(max=0)
        return (exponents - shortfall).exp() @ state["weights"]

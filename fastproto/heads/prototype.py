"""Snell, Swersky and Zemel, "Prototypical Networks for Few-shot Learning" (2017)."""

from torch import Tensor

from fastproto.episodes.rows import State, Support
from fastproto.heads.base import Head, squared_distances


class Prototype(Head):
    """The nearest class mean. Logits are minus the squared distances."""

    kind, rotation_invariant, shift_invariant = "prototype", True, True

    def fit(self, support: Support) -> State:
        return {"centre": support.centre, "means": support.means - support.centre}

    def logits(self, state: State, query: Tensor) -> Tensor:
        return -squared_distances(query - state["centre"], state["means"])

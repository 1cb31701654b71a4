"""A plain function as a head."""

from collections.abc import Callable

from torch import Tensor

from fastproto.episodes.rows import State, Support
from fastproto.heads.base import Head

HeadFunction = Callable[[Tensor, Tensor, Tensor, int], Tensor]


class Function(Head):
    """What `head=function` makes of function(support, labels, query, ways).

    The function gets [E, S, D], int64 [E, S] and [E, Q, D], and returns logits [E, Q, ways]. It
    sees all of an episode's queries, so it counts as transductive unless you say otherwise.
    """

    dtype = None

    def __init__(self, function: HeadFunction, transductive: bool = True) -> None:
        self.function, self.transductive = function, transductive

    @property
    def name(self) -> str:
        function = getattr(self.function, "func", self.function)  # within a functools.partial
        return getattr(function, "__name__", type(function).__name__)

    @property
    def is_built_in(self) -> bool:
        return False

    def fit(self, support: Support) -> State:
        return {"features": support.features, "labels": support.labels, "counts": support.counts}

    def logits(self, state: State, query: Tensor) -> Tensor:
        # Copies, as the function may work in place, and other shots use the same rows.
        support, labels = state["features"].clone(), state["labels"].clone()
        return self.function(support, labels, query.clone(), state["counts"].shape[1])

"""What a head must provide."""

import torch
from torch import Tensor

from fastproto.episodes.rows import State, Support
from fastproto.episodes.step import EpisodeStep


class Head(EpisodeStep):
    """A classifier that is fitted to a state on the supports, and then applied to queries.

    A subclass defines `fit` and `logits`. It then serves `evaluate`, `compare` and
    `FewShotClassifier`, as an object or by its `kind`.

    Attributes:
        transductive: whether a query's logits depend on the other queries. If so the head gets all
            of an episode's at once; otherwise they may come in chunks. Their order is shuffled.
        dtype: the type in which it wants rows. None is float32, or float64 for float64 features.

    Example:
        >>> class DotProduct(fp.heads.Head):
        ...     def fit(self, support):
        ...         return {"means": support.means}
        ...
        ...     def logits(self, state, query):
        ...         return query @ state["means"].mT
    """

    transductive: bool = False
    dtype: torch.dtype | None = torch.float64

    def refit(self, support: Support, earlier: State) -> State:
        """`fit`, given the state at a smaller shot of the same episodes, to start a solver from."""
        return self.fit(support)

    def logits(self, state: State, query: Tensor) -> Tensor:
        """Return [E, Q, ways] for `query` [E, Q, d]."""
        raise NotImplementedError

    def novelty(self, state: State, query: Tensor) -> Tensor:
        """Return [E, Q], larger for a query that is less like any class."""
        return -self.logits(state, query).amax(2)


class LinearHead(Head):
    """A head whose state is `weight` [E, ways, d], and `bias` [E, 1, ways] at `centre` [E, 1, d].

    One fused kernel scores all of these, at every shot.

    Attributes:
        widens_supports: whether `fit` takes float32 supports to float64 itself, sparing a copy.
        length_offset: if positive, queries are divided by their length plus it, and `centre` is 0.
    """

    widens_supports: bool = False
    length_offset: float = 0

    def logits(self, state: State, query: Tensor) -> Tensor:
        if self.length_offset:
            query = query / (
                torch.linalg.vector_norm(query, dim=2, keepdim=True) + self.length_offset
            )
        return (query - state["centre"]) @ state["weight"].mT + state["bias"]


def squared_distances(query: Tensor, rows: Tensor) -> Tensor:
    """Return [E, Q, n]. Both should be centred, as the expanded form cancels."""
    lengths = (rows * rows).sum(2)[:, None]
    return torch.baddbmm(lengths, query, rows.mT, alpha=-2) + (query * query).sum(2, keepdim=True)

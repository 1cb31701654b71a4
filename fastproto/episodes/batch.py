"""A chunk of episodes as a scorer takes it, and what the scorer returns."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class EpisodeBatch(NamedTuple):
    """Row indices, as contiguous int64 with -1 in an empty slot. Every way has a first support."""

    episodes: Tensor  # [E], each one's number in the whole run
    support: Tensor  # [E, ways, max(shots)], rows of the features
    query: Tensor  # [E, ways, queries], rows of the query pool or else of the features
    outliers: Tensor | None = None  # [E, U], queries of classes that have no support
    # int32, like `query`: each slot's way, ascending along an episode. None is the slot's own way.
    truth: Tensor | None = None

    def part(self, episodes: Tensor | slice) -> "EpisodeBatch":
        return EpisodeBatch._make(None if x is None else x[episodes] for x in self)

    def new_predictions(self, shots: int) -> Tensor:
        return self.query.new_empty((*self.query.shape, shots), dtype=torch.int32)


class Scores(NamedTuple):
    """For each shot, in ascending order. An empty slot's prediction and novelty may be anything."""

    correct: Tensor  # [shots, E]
    loss: Tensor  # [shots, E], summed over the queries
    predictions: Tensor | None = None  # int32 [E, ways, queries, shots]: the way that was chosen
    novelty: Tensor | None = None  # [E, ways * queries + U, shots], for a batch with outliers

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        """Return the scores of consecutive batches as one."""
        if len(parts) == 1:
            return parts[0]
        fields = zip(zip(*parts, strict=True), (1, 1, 0, 0), strict=True)
        return cls._make(None if x[0] is None else torch.cat(x, axis) for x, axis in fields)

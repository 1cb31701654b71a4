"""A chunk of episodes as a scorer takes it, and what the scorer returns."""

from typing import NamedTuple

from torch import Tensor


class EpisodeBatch(NamedTuple):
    """Row indices, as contiguous int64 with -1 in an empty slot. Every way has a first support."""

    episodes: Tensor  # [E], each one's number in the whole run
    support: Tensor  # [E, ways, max(shots)], rows of the features
    query: Tensor  # [E, ways, queries], rows of the query pool or else of the features
    outliers: Tensor | None = None  # [E, U], queries of classes that have no support


class Scores(NamedTuple):
    """For each shot, in ascending order. An empty slot's prediction and novelty may be anything."""

    correct: Tensor  # [shots, E]
    loss: Tensor  # [shots, E], summed over the queries
    predictions: Tensor | None = None  # int32 [E, ways, queries, shots]: the way that was chosen
    novelty: Tensor | None = None  # [E, ways * queries + U, shots], for a batch with outliers

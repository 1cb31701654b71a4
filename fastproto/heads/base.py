"""What a head must provide."""

from typing import NamedTuple

from torch import Tensor

from fastproto.episodes.span import EpisodeRows, Supports
from fastproto.utils.names import Named


class Draws(NamedTuple):
    """Where a head takes its random numbers from, so that no episode depends on its batch."""

    key: int
    episodes: Tensor  # their numbers


class Head(Named):
    def logits(self, given: Supports, query: EpisodeRows, draws: Draws) -> Tensor:
        """Train on each episode's supports, and return its queries' [episodes, queries, ways]."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{self.name}>"

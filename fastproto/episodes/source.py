"""Episodes as row numbers, and what every source of them provides."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.data.arrays import as_numpy
from fastproto.episodes.population import Population
from fastproto.utils.checks import require_memory

CPU = torch.device("cpu")
EMPTY = -1  # in place of a row number


class Episodes:
    """Row numbers `support` [episodes, ways, shots] and `query` [episodes, ways, queries].

    Shot k uses `support[..., :k]`. With `padded`, -1 marks an empty slot, so that classes may
    differ in their numbers of supports and queries.
    """

    def __init__(self, support: Any, query: Any, *, padded: bool = False) -> None:
        self.support, self.query = _row_numbers("support", support), _row_numbers("query", query)
        self.padded = padded
        if self.support.shape[:2] != self.query.shape[:2] or self.query.shape[1] < 2:
            raise ValueError(
                "support and query must have the same episodes and ways, and two ways or more; "
                f"got shapes {list(self.support.shape)} and {list(self.query.shape)}"
            )

    def __len__(self) -> int:
        return len(self.support)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Episodes):
            return NotImplemented
        return np.array_equal(self.support, other.support) and np.array_equal(
            self.query, other.query
        )

    def __repr__(self) -> str:
        return f"Episodes(support={list(self.support.shape)}, query={list(self.query.shape)})"


def _row_numbers(name: str, values: Any) -> np.ndarray:
    array = as_numpy(values)
    if array.ndim != 3 or array.size == 0:
        raise ValueError(f"{name} must have shape [episodes, ways, rows], not {list(array.shape)}")
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integer row numbers, not {array.dtype}")
    return np.ascontiguousarray(array, np.int64)


@dataclass(frozen=True, eq=False)
class EpisodeSource:
    """`count` episodes, of which any run can be fetched without the others."""

    count: int
    ways: int
    supports: int  # slots a way
    queries: int  # likewise

    @property
    def is_padded(self) -> bool:
        """Whether a slot may be empty."""
        raise NotImplementedError

    @property
    def queries_asked(self) -> int | Literal["all"]:
        return self.queries

    def fetch(self, first: int, last: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return contiguous int64 support and query rows for the episodes first..last - 1."""
        raise NotImplementedError

    def check_fits(self, population: Population) -> None:
        """Raise unless these episodes mean the same on these rows, classes and groups."""
        raise NotImplementedError

    def rows_used(self) -> tuple[np.ndarray, np.ndarray]:
        """Return, in ascending order, every row that may be a support, and likewise a query."""
        raise NotImplementedError

    def with_supports(self, supports: int) -> Self:
        return replace(self, supports=supports)

    def runs(self, count: int | None = None, slots: int = 2**20) -> Iterator[tuple[int, int]]:
        """Yield (first, last) runs of the first `count` episodes, each of about so many slots."""
        count = count or self.count
        step = max(1, slots // (self.ways * (self.supports + self.queries)))
        return ((first, min(first + step, count)) for first in range(0, count, step))

    def materialise(self) -> Episodes:
        size = 8 * self.count * self.ways * (self.supports + self.queries)
        require_memory(size, f"the indices of {self.count:,} episodes", "ask for fewer episodes")
        return Episodes(*self.fetch(0, self.count, CPU), padded=self.is_padded)

    def matches(self, other: "EpisodeSource") -> bool:
        """Return whether both have the same rows in every episode."""
        if self is other:
            return True
        return self._shape() == other._shape() and all(
            all(map(torch.equal, self.fetch(*run, CPU), other.fetch(*run, CPU)))
            for run in self.runs()
        )

    def _shape(self) -> tuple[int, ...]:
        return self.count, self.ways, self.supports, self.queries

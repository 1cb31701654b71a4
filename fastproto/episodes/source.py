"""Episodes as row indices, and what every source of them provides."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from fastproto.data.arrays import as_numpy
from fastproto.episodes.batch import EpisodeBatch
from fastproto.episodes.design import Design
from fastproto.episodes.population import Population
from fastproto.utils.checks import require_memory
from fastproto.utils.memory import chunk_length

CPU = torch.device("cpu")
EMPTY = -1  # in place of a row index


class Episodes:
    """Row indices of episodes: a result's `indices`, or your own to pass as `replay=`.

    Args:
        support: [episodes, ways, shots]. Shot k uses `support[..., :k]`.
        query: [episodes, ways, queries].
        outliers: [episodes, rows], queries of classes that have no support in their episode.
        padded: whether -1 marks an empty slot, so that ways may differ in their supports and
            queries. An episode with fewer ways leaves its last ones wholly empty.

    Raises:
        ValueError: if the shapes do not agree.
        TypeError: if an array does not hold integers.

    Example:
        >>> Episodes(support=[[[0], [3]]], query=[[[1, 2], [4, 5]]])
        Episodes(support=[1, 2, 1], query=[1, 2, 2])
    """

    def __init__(
        self,
        support: ArrayLike,
        query: ArrayLike,
        outliers: ArrayLike | None = None,
        *,
        padded: bool = False,
    ) -> None:
        self.support, self.query = _indices("support", support), _indices("query", query)
        self.outliers = None if outliers is None else _indices("outliers", outliers, ways=False)
        self.padded = padded
        if self.support.shape[:2] != self.query.shape[:2] or self.query.shape[1] < 2:
            raise ValueError(
                "support and query must have the same episodes and ways, and two ways or more; "
                f"got shapes {list(self.support.shape)} and {list(self.query.shape)}"
            )
        if self.outliers is not None and len(self.outliers) != len(self):
            raise ValueError(f"outliers has {len(self.outliers)} episodes, and query {len(self)}")

    @property
    def arrays(self) -> list[np.ndarray]:
        """The support, the query and any outliers."""
        return [x for x in (self.support, self.query, self.outliers) if x is not None]

    def __len__(self) -> int:
        return len(self.support)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Episodes):
            return NotImplemented
        mine, theirs = self.arrays, other.arrays
        return len(mine) == len(theirs) and all(map(np.array_equal, mine, theirs))

    def __repr__(self) -> str:
        arrays = zip(("support", "query", "outliers"), self.arrays, strict=False)
        return f"Episodes({', '.join(f'{name}={list(x.shape)}' for name, x in arrays)})"


def _indices(name: str, values: Any, ways: bool = True) -> np.ndarray:
    array = as_numpy(values)
    if array.ndim != 2 + ways or array.size == 0:
        axes = f"[episodes, {'ways, ' * ways}rows]"
        raise ValueError(f"{name} must have shape {axes}, not {list(array.shape)}")
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integer row numbers, not {array.dtype}")
    return np.ascontiguousarray(array, np.int64)


class Part(NamedTuple):
    """Episodes that one scorer can take: they have the same ways, and fit the same slots."""

    numbers: np.ndarray  # ascending int64
    ways: int
    supports: int  # slots a way
    queries: int  # likewise
    outliers: int  # slots an episode
    is_padded: bool  # whether a slot may be empty
    total_queries: int | None  # of each episode, or None if they have to be counted
    is_packed: bool = False  # whether an episode's queries lie end to end, with a `truth`

    @property
    def slots(self) -> int:
        """Of one episode."""
        return self.ways * (self.supports + self.queries) + self.outliers

    def take(self, first: int, last: int) -> "Part":
        return self._replace(numbers=self.numbers[first:last])


@dataclass(frozen=True, eq=False)
class EpisodeSource:
    """`count` episodes, of which any can be fetched without the others."""

    design: Design
    count: int
    supports: int  # the most slots that a way needs
    queries: int  # likewise
    outliers: int  # the most slots that an episode needs

    @property
    def ways(self) -> int:
        """The most that an episode may have."""
        return self.design.ways[-1]

    @property
    def is_padded(self) -> bool:
        """Whether a slot of `rows` may be empty."""
        raise NotImplementedError

    def parts(self, first: int, last: int, may_pack: bool = False) -> list[Part]:
        """Return the episodes first..last - 1, grouped by shape."""
        raise NotImplementedError

    def fetch(self, part: Part, device: torch.device) -> EpisodeBatch:
        raise NotImplementedError

    def check_fits(self, population: Population) -> None:
        """Raise unless these episodes mean the same on these rows, classes and groups."""
        raise NotImplementedError

    def rows_used(self) -> tuple[np.ndarray, np.ndarray]:
        """Return, in ascending order, every row that may be a support, and likewise a query."""
        raise NotImplementedError

    def with_supports(self, supports: int) -> Self:
        return replace(self, supports=supports)

    def chunks(self) -> Iterator[tuple[int, int]]:
        """Yield (first, last) for calls of `rows` that together cover all the episodes."""
        step = chunk_length(self._episode_bytes, CPU, cached=True)
        return ((first, min(first + step, self.count)) for first in range(0, self.count, step))

    def rows(self, first: int, last: int) -> Episodes:
        """Return the episodes first..last - 1, each padded to the source's own slots."""
        sizes = [(self.ways, self.supports), (self.ways, self.queries), (self.outliers,)]
        arrays = [np.full((last - first, *size), EMPTY) for size in sizes if size[0]]
        for part in self.parts(first, last):
            batch = self.fetch(part, CPU)
            for array, rows in zip(arrays, batch[1:], strict=False):
                assert rows is not None
                array[(part.numbers - first, *map(slice, rows.shape[1:]))] = rows.numpy()
        return Episodes(*arrays, padded=self.is_padded)

    def materialise(self) -> Episodes:
        size = 2 * self.count * self._episode_bytes
        require_memory(size, f"the indices of {self.count:,} episodes", "ask for fewer episodes")
        return self.rows(0, self.count)

    def matches(self, other: "EpisodeSource") -> bool:
        """Return whether both have the same rows in every episode."""
        if self is other:
            return True
        return self._shape() == other._shape() and all(
            self.rows(*chunk) == other.rows(*chunk) for chunk in self.chunks()
        )

    @property
    def _episode_bytes(self) -> int:
        return 8 * (self.ways * (self.supports + self.queries) + self.outliers)

    def _shape(self) -> tuple[int, ...]:
        return self.count, self.ways, self.supports, self.queries, self.outliers


def positions_by(keys: np.ndarray) -> list[np.ndarray]:
    """Return the ascending positions of each distinct key, the least key first."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)

"""Episodes as row numbers: given by the caller, or sampled on demand."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.arrays import as_numpy
from fastproto.checks import require_memory
from fastproto.classes import ClassIndex
from fastproto.kernels import backend_for

CPU = torch.device("cpu")


class Episodes:
    """Row numbers `support` [episodes, ways, shots] and `query` [episodes, ways, queries].

    Shot k uses `support[..., :k]`.
    """

    def __init__(self, support: Any, query: Any) -> None:
        self.support, self.query = _row_numbers("support", support), _row_numbers("query", query)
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


def random_key(*numbers: int) -> int:
    """Hash a seed, and whatever else tells streams apart, into the sampler's 63-bit key."""
    digest = hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1 | 1 << 62  # one integer type for every kernel call


@dataclass(frozen=True, eq=False)
class EpisodeSource:
    """`count` episodes, of which any run can be fetched without the others."""

    count: int
    ways: int
    supports: int
    queries: int

    def fetch(self, first: int, last: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return contiguous int64 support and query rows for the episodes first..last - 1."""
        raise NotImplementedError

    def check_fits(self, index: ClassIndex, rows: int) -> None:
        """Raise unless these episodes mean the same on a bank of `rows` rows with these classes."""
        raise NotImplementedError

    def rows_used(self) -> np.ndarray:
        """Return, in ascending order, every row that an episode may hold."""
        raise NotImplementedError

    def with_supports(self, supports: int) -> Self:
        return replace(self, supports=supports)

    def materialise(self) -> Episodes:
        size = 8 * self.count * self.ways * (self.supports + self.queries)
        require_memory(size, f"the indices of {self.count:,} episodes", "ask for fewer episodes")
        return Episodes(*self.fetch(0, self.count, CPU))

    def matches(self, other: "EpisodeSource") -> bool:
        """Return whether both have the same rows in every episode."""
        if self is other:
            return True
        if self._shape() != other._shape():
            return False
        step = max(1, 2**20 // (self.ways * (self.supports + self.queries)))
        runs = ((first, min(first + step, self.count), CPU) for first in range(0, self.count, step))
        return all(all(map(torch.equal, self.fetch(*run), other.fetch(*run))) for run in runs)

    def _shape(self) -> tuple[int, ...]:
        return self.count, self.ways, self.supports, self.queries


@dataclass(frozen=True, eq=False)
class SampledEpisodes(EpisodeSource):
    index: ClassIndex
    key: int

    def fetch(self, first: int, last: int, device: torch.device) -> tuple[Tensor, Tensor]:
        support, query = (
            torch.empty((last - first, self.ways, rows), dtype=torch.int64, device=device)
            for rows in (self.supports, self.queries)
        )
        backend_for(device).sample_episodes(self.index.on(device), self.key, first, support, query)
        return support, query

    def check_fits(self, index: ClassIndex, rows: int) -> None:
        if self.index.groups_like(index):
            return
        members = self.index.rows()
        classes = _classes_of(members, index, rows)
        firsts = classes[self.index.sizes.cumsum() - self.index.sizes]
        _check_one_class(members, classes, np.repeat(firsts, self.index.sizes), index)
        _check_distinct(firsts[None], index)

    def rows_used(self) -> np.ndarray:
        return np.sort(self.index.rows())

    def matches(self, other: EpisodeSource) -> bool:
        if isinstance(other, SampledEpisodes) and self.index.groups_like(other.index):
            return (self.key, self._shape()) == (other.key, other._shape())
        return super().matches(other)


@dataclass(frozen=True, eq=False)
class GivenEpisodes(EpisodeSource):
    episodes: Episodes

    @classmethod
    def copy_of(cls, episodes: Episodes) -> Self:
        own = Episodes(episodes.support.copy(), episodes.query.copy())
        count, ways, supports = own.support.shape
        return cls(count, ways, supports, own.query.shape[2], own)

    def fetch(self, first: int, last: int, device: torch.device) -> tuple[Tensor, Tensor]:
        support = self.episodes.support[first:last, :, : self.supports].copy()
        query = self.episodes.query[first:last].copy()
        return torch.from_numpy(support).to(device), torch.from_numpy(query).to(device)

    def check_fits(self, index: ClassIndex, rows: int) -> None:
        support, query = self.episodes.support, self.episodes.query
        firsts = _classes_of(support[..., :1], index, rows)
        for members in (support, query):
            _check_one_class(members, _classes_of(members, index, rows), firsts, index)
        _check_distinct(firsts[..., 0], index)

    def rows_used(self) -> np.ndarray:
        return np.union1d(self.episodes.support, self.episodes.query)


def _classes_of(members: np.ndarray, index: ClassIndex, rows: int) -> np.ndarray:
    for extreme in (members.min(), members.max()):
        if not 0 <= extreme < rows:
            raise ValueError(
                f"replay: row index {extreme} is out of range for features with {rows} rows"
            )
    classes = index.class_of_rows(rows).astype(np.int32)[members]
    if classes.min() < 0:
        raise ValueError(f"replay: row {members[classes < 0][0]} is not among the classes chosen")
    return classes


def _check_one_class(
    members: np.ndarray, classes: np.ndarray, expected: np.ndarray, index: ClassIndex
) -> None:
    wrong = classes != expected
    if wrong.any():
        raise ValueError(
            f"replay: the labels do not match the episodes. Row {members[wrong][0]} has the label "
            f"{index.name(classes[wrong][0])}, but is grouped with rows labelled "
            f"{index.name(np.broadcast_to(expected, wrong.shape)[wrong][0])}"
        )


def _check_distinct(classes: np.ndarray, index: ClassIndex) -> None:
    ordered = np.sort(classes, axis=1)
    repeated = ordered[:, 1:][ordered[:, 1:] == ordered[:, :-1]]
    if len(repeated):
        raise ValueError(
            "replay: the labels do not match the episodes. Two ways of one episode would both "
            f"have the label {index.name(repeated[0])}"
        )

"""Episodes that are drawn on demand, as a pure function of a key and their number."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.episodes.given import check_classes, check_distinct, check_groups_apart, classes_of
from fastproto.episodes.groups import GroupSampler
from fastproto.episodes.population import Population
from fastproto.episodes.source import CPU, EMPTY, EpisodeSource
from fastproto.kernels import backend_for
from fastproto.kernels.splitmix import random_word


def random_key(*numbers: int) -> int:
    """Hash a seed, and whatever else tells streams apart, into the sampler's 63-bit key."""
    digest = hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1 | 1 << 62  # one integer type for every kernel call


@dataclass(frozen=True, eq=False)
class SampledEpisodes(EpisodeSource):
    population: Population
    key: int
    takes_all: bool = False  # whether every row that can be a query is one
    min_shots: int | None = None
    group_sampler: GroupSampler | None = None
    unused_supports: int = 0  # drawn and dropped, so that a replay at fewer shots keeps its queries

    @property
    def is_padded(self) -> bool:
        return self.takes_all or self.min_shots is not None

    @property
    def queries_asked(self) -> int | Literal["all"]:
        return "all" if self.takes_all else self.queries

    def with_supports(self, supports: int) -> Self:
        unused = self.unused_supports + self.supports - supports
        return replace(self, supports=supports, unused_supports=unused)

    def fetch(self, first: int, last: int, device: torch.device) -> tuple[Tensor, Tensor]:
        support, query = self._draw(first, last, device)
        if self.takes_all:
            query = self._all_queries(support)
        if self.unused_supports:
            support = support[..., : self.supports].contiguous()
        if self.min_shots is not None:
            support.masked_fill_(self._gaps(first, last, self.min_shots, device), EMPTY)
        return support, query

    def _draw(self, first: int, last: int, device: torch.device) -> tuple[Tensor, Tensor]:
        def slots(count: int) -> Tensor:
            where = device if self.group_sampler is None else CPU
            return torch.empty((last - first, self.ways, count), dtype=torch.int64, device=where)

        support = slots(self.supports + self.unused_supports)
        query = slots(0 if self.takes_all else self.queries)
        if self.group_sampler is not None:
            self.group_sampler.deal(self.key, first, support, query)
            return support.to(device), query.to(device)
        sample, classes = backend_for(device).sample_episodes, self.population.support.classes
        if not self.population.has_pool:
            sample(classes.on(device), self.key, first, support, query)
            return support, query
        sample(classes.on(device), self.key, first, support, slots(0))
        if not self.takes_all:
            sample(self.population.query.classes.on(device), self.key, first, slots(0), query, 1)
        return support, query

    def _all_queries(self, support: Tensor) -> Tensor:
        class_of_rows, place_of_rows, rows_of_classes = (x.to(support.device) for x in self._lookup)
        query = rows_of_classes[class_of_rows[support[..., 0]]]
        return (
            query if self.population.has_pool else query.scatter_(2, place_of_rows[support], EMPTY)
        )

    @cached_property
    def _lookup(self) -> list[Tensor]:
        """Each support's class, each query's place in its class, and each class's queries."""
        index, rows, _ = self.population.query
        by_class, places = np.full((len(index), self.queries), EMPTY), np.zeros(rows, np.int64)
        filled = np.nonzero(np.arange(self.queries) < index.sizes[:, None])
        by_class[filled], places[index.rows()] = index.rows(), filled[1]
        return [*map(torch.from_numpy, (self.population.support.class_of_rows(), places, by_class))]

    def _gaps(self, first: int, last: int, least: int, device: torch.device) -> Tensor:
        """Return the support slots to empty, so that the first k hold from `least` to k rows.

        A way has one uniform u, and at shot k has least + floor(u (k - least + 1)) rows. That is
        uniform at every k and grows by at most one from k to k + 1, so the shots stay nested.
        """
        ways = torch.arange(first * self.ways, last * self.ways, device=device)
        uniform = random_word(~self.key, ways).view(-1, self.ways, 1) & (2**32 - 1)
        choices = torch.arange(2 - least, self.supports + 2 - least, device=device)
        # floor(u c) passes floor(u (c - 1)) just where the fraction of u c is below u.
        return ((uniform * choices & (2**32 - 1)) >= uniform) & (choices > 1)

    def check_fits(self, population: Population) -> None:
        own = self.population
        if population.has_pool != own.has_pool:
            raise ValueError(
                f"replay: these episodes were drawn with{'out' * population.has_pool} a query "
                f"pool, so query_pool= must {'not ' * population.has_pool}be given"
            )
        if not self._is_drawn_from(population):
            sizes = own.support.classes.sizes
            firsts = classes_of(
                own.support.classes.rows()[sizes.cumsum() - sizes], population.support
            )
            for (index, _, _), side in zip(own, population, strict=True):
                check_classes(index.rows(), side, np.repeat(firsts, index.sizes))
            check_distinct(firsts[None], population.support.classes)
        if not population.has_groups_of(own):
            check_groups_apart(self, population)

    def rows_used(self) -> tuple[np.ndarray, np.ndarray]:
        support, query = self.population
        rows = np.sort(support.classes.rows())
        return rows, np.sort(query.classes.rows()) if self.population.has_pool else rows

    def matches(self, other: EpisodeSource) -> bool:
        is_twin = (
            isinstance(other, SampledEpisodes)
            and self._settings() == other._settings()
            and self._is_drawn_from(other.population)
            and self.population.has_groups_of(other.population)
        )
        return is_twin or super().matches(other)

    def _settings(self) -> tuple[object, ...]:
        options = self.takes_all, self.min_shots, self.unused_supports, self.population.has_pool
        return self.key, *self._shape(), *options

    def _is_drawn_from(self, population: Population) -> bool:
        return all(
            a.classes.is_like(b.classes) for a, b in zip(self.population, population, strict=True)
        )

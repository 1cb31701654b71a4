"""Episodes that are drawn on demand, as a pure function of a key and their number."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.episodes.all_queries import AllQueries
from fastproto.episodes.batch import EpisodeBatch
from fastproto.episodes.design import Design
from fastproto.episodes.given import check_classes, check_distinct, check_groups_apart, classes_of
from fastproto.episodes.groups import GroupSampler
from fastproto.episodes.population import Population
from fastproto.episodes.shapes import Shapes, draw_classes, draw_shapes
from fastproto.episodes.source import CPU, EMPTY, EpisodeSource, Part, positions_by
from fastproto.kernels import backend_for
from fastproto.kernels.cpp.sampling import Selection, sample_episodes
from fastproto.kernels.splitmix import random_word


def random_key(*numbers: int) -> int:
    """Hash a seed, and whatever else tells streams apart, into the sampler's 63-bit key."""
    digest = hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1 | 1 << 62  # one integer type for every kernel call


@dataclass(frozen=True, eq=False)
class SampledEpisodes(EpisodeSource):
    """The classes of outliers are drawn as further ways, whose supports are dropped."""

    population: Population
    key: int
    shapes: Shapes
    group_sampler: GroupSampler | None

    @classmethod
    def of(
        cls,
        design: Design,
        population: Population,
        key: int,
        count: int,
        group_sampler: GroupSampler | None = None,
    ) -> Self:
        index, pool = (side.classes for side in population)
        shapes, supports = draw_shapes(design, index, key, count), design.shots
        each = int(pool.sizes.max()) if design.queries == "all" else design.queries
        queries = each if shapes.queries is None else int(shapes.queries.max())
        if shapes.supports is not None:
            supports = int(shapes.supports.max())
        elif design.all_shots:
            has_fixed_queries = not population.has_pool and shapes.queries is None
            supports = int(index.sizes.max()) - each * has_fixed_queries
        sizes = count, supports, queries, design.outliers * min(each, queries)
        return cls(design, *sizes, population, key, shapes, group_sampler)

    @property
    def is_padded(self) -> bool:
        return self._has_gaps or len(self.design.ways) > 1

    @property
    def _has_gaps(self) -> bool:
        design = self.design
        is_ragged = design.all_shots or design.queries == "all" or design.min_shots is not None
        return is_ragged or self.shapes.queries is not None

    def parts(self, first: int, last: int, may_pack: bool = False) -> list[Part]:
        numbers = np.arange(first, last)
        if len(self.design.ways) == 1 or self.shapes.ways is None:
            return list(self._parts(numbers, self.ways, may_pack))
        ways = self.shapes.ways[first:last]
        return [
            part
            for some in positions_by(ways)
            for part in self._parts(numbers[some], int(ways[some[0]]), may_pack)
        ]

    def _parts(self, numbers: np.ndarray, ways: int, may_pack: bool) -> Iterator[Part]:
        design, (_, support_counts, query_counts) = self.design, self.shapes
        supports, queries = self.supports, self.queries
        if support_counts is not None:
            supports = min(supports, int(support_counts[numbers].max()))
        if query_counts is not None:
            queries = int(query_counts[numbers].max())
        outliers = min(self.outliers, design.outliers * queries)
        total = None if design.queries == "all" or design.meta_dataset else ways * design.queries
        part = Part(numbers, ways, supports, queries, outliers, self._has_gaps, total)

        # Where whole classes are taken, one that is far above the rest must not set every width.
        sizes, pool_sizes = (side.classes.sizes for side in self.population)
        trims = design.all_shots and support_counts is None and _is_skewed(sizes)
        packs = may_pack and design.queries == "all" and _is_skewed(pool_sizes)
        if not trims and not packs:
            yield part
            return
        chosen = draw_classes(len(sizes), self.key, numbers, ways + design.outliers)
        needs = {"supports": sizes[chosen[:, :ways]].max(1).clip(max=supports)} if trims else {}
        if packs:
            needs["queries"] = -(-pool_sizes[chosen[:, :ways]].sum(1) // ways)
            needs["outliers"] = pool_sizes[chosen[:, ways:]].sum(1)
        for some in positions_by(np.frexp(sum(needs.values()))[1] // 2):  # within a factor of four
            widths: Any = {name: int(slots[some].max()) for name, slots in needs.items()}
            yield part._replace(numbers=numbers[some], is_packed=packs, **widths)

    def fetch(self, part: Part, device: torch.device) -> EpisodeBatch:
        ways, first, last = part.ways, int(part.numbers[0]), int(part.numbers[-1]) + 1
        if last - first == len(part.numbers):
            numbers = torch.arange(first, last, device=device)
        else:
            numbers = torch.from_numpy(part.numbers).to(device)
        (support, query), outliers, truth = self.draw(part, device), None, None
        if self.design.queries == "all":
            query, outliers, truth = self._all_queries.of(support, part)
        elif part.outliers:
            outliers = query[:, ways:, : part.outliers // self.design.outliers]
            query, outliers = query[:, :ways].contiguous(), outliers.flatten(1).contiguous()
        support = support[:, :ways, : part.supports].contiguous()
        if self.design.min_shots is not None:
            support.masked_fill_(self._gaps(numbers, part, self.design.min_shots), EMPTY)
        return EpisodeBatch(numbers, support, query, outliers, truth)

    def draw(self, part: Part, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the sampler's own support and query, with a way for each class of outliers.

        Consecutive episodes of one shape are drawn on the device, and any others on the host.
        """
        design, numbers, first = self.design, part.numbers, int(part.numbers[0])
        is_uniform = not (self.group_sampler or design.all_shots) and self.shapes.queries is None
        is_regular = is_uniform and numbers[-1] - first == len(numbers) - 1
        where, shape = device if is_regular else CPU, (len(numbers), part.ways + design.outliers)
        # A replay at fewer shots draws as many as before, and so keeps its queries.
        slots = max(part.supports, design.shots), 0 if design.queries == "all" else part.queries
        support, query = (torch.empty((*shape, n), dtype=torch.int64, device=where) for n in slots)
        if self.group_sampler is not None:
            selection = self._selection(numbers, support, query)
            self.group_sampler.deal(self.key, support, query, selection, design.shots)
            return support.to(device), query.to(device)
        draws = [(support, query)]
        if self.population.has_pool:
            nothing = support.new_empty((*shape, 0))
            draws = [(support, nothing), (nothing, query)] if slots[1] else [(support, nothing)]
        for stream, rows in enumerate(draws):
            operands = self.population[stream].classes.on(where), self.key, first, *rows, stream
            if is_regular:
                backend_for(device).sample_episodes(*operands)
            else:
                sample_episodes(*operands, self._selection(numbers, *rows))
        return support.to(device), query.to(device)

    def _selection(self, numbers: np.ndarray, support: Tensor, query: Tensor) -> Selection:
        def wanted(counts: np.ndarray | None, slots: Tensor) -> Tensor | None:
            if counts is None:
                return None
            own = counts[numbers, : slots.shape[1]].clip(max=slots.shape[2])
            return torch.from_numpy(np.ascontiguousarray(own, np.int64))

        counts = wanted(self.shapes.supports, support), wanted(self.shapes.queries, query)
        return Selection(torch.from_numpy(numbers), *counts)

    @cached_property
    def _all_queries(self) -> AllQueries:
        return AllQueries(self.population)

    def _gaps(self, numbers: Tensor, part: Part, least: int) -> Tensor:
        """Return the support slots to empty, so that the first k hold from `least` to k rows.

        A way has one uniform u, and at shot k has least + floor(u (k - least + 1)) rows. That is
        uniform at every k and grows by at most one from k to k + 1, so the shots stay nested.
        """
        ways = numbers[:, None] * self.ways + torch.arange(part.ways, device=numbers.device)
        uniform = random_word(~self.key, ways)[..., None] & (2**32 - 1)
        choices = torch.arange(2 - least, part.supports + 2 - least, device=numbers.device)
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
        return self.key, self._shape(), self.design, self.population.has_pool

    def _is_drawn_from(self, population: Population) -> bool:
        return all(
            a.classes.is_like(b.classes) for a, b in zip(self.population, population, strict=True)
        )


def _is_skewed(sizes: np.ndarray) -> bool:
    return bool(sizes.max() > 4 * sizes.mean())  # below that, empty slots cost next to nothing

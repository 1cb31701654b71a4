"""Measuring the effects of which interval.py makes the interval for fresh rows."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fastproto.episodes.batch import EpisodeBatch
from fastproto.episodes.population import Population, Side
from fastproto.episodes.protocol import Protocol
from fastproto.episodes.sampled import SampledEpisodes
from fastproto.episodes.shapes import draw_classes
from fastproto.episodes.source import CPU, Part
from fastproto.kernels.cpp.interval import Units, Visits
from fastproto.results.interval import Influence, student_quantile
from fastproto.utils.distributed import sum_over_ranks
from fastproto.utils.memory import chunk_length

# The slots, and the slots times shots, of the episodes that are kept; later ones would add little.
_MOST_SLOTS, _MOST_DECISIONS = 2**24, 2**27
# Under the transductive heads, the variance that rows cause in other queries was up to this, over
# the shot, times what they cause in themselves.
_TRANSDUCTIVE_RATIO = 3


class IntervalTally:
    """What the interval knows of a protocol's episodes, whichever method scores them.

    A cell is the rows of one unit in one class of one bank; a stratum is such a class.
    """

    def __init__(
        self, protocol: Protocol, parts: list[Part], fetch: Callable[[int, int, int], EpisodeBatch]
    ) -> None:
        """`fetch(p, first, last)` returns those episodes of part p, on the host."""
        self._protocol, population, shots = protocol, protocol.population, sorted(protocol.slots)
        self._cells, units = _count_cells(population)
        cells, classes = int(self._cells.sum()), len(population.support.classes)
        self._quantile = student_quantile(units * (1 - np.count_nonzero(self._cells) / cells))
        pooled = int(self._cells[classes:].sum())
        self._pool_ratio = pooled / (cells - pooled) if population.has_pool else None

        slots = sum(len(part.numbers) * part.slots for part in parts)
        most = min(_MOST_SLOTS, _MOST_DECISIONS // len(shots))
        last = max(2, protocol.source.count * most // slots)
        kept = [part.take(0, int(np.searchsorted(part.numbers, last))) for part in parts]
        self._starts = np.cumsum([0, *(len(part.numbers) for part in kept)]).tolist()
        cells = min(cells, sum(len(part.numbers) * part.slots for part in kept))
        rows = sum(side.rows for side in _sides(population))
        self._visits = Visits(_units_of(population), shots, cells, rows)
        classes_of = _class_finder(protocol)
        for place, part in enumerate(kept):
            count, step = len(part.numbers), chunk_length(8 * part.slots, CPU)
            for first in range(0, count, step):
                batch = fetch(place, first, min(first + step, count))
                indices = batch.support, batch.query, batch.truth
                self._visits.add(batch.episodes, torch.from_numpy(classes_of(batch)), *indices)
        self._units, self._places = _shared_units(self._visits.units(0), self._visits.units(1))

    def new_hits(self) -> Tensor:
        return self._visits.new_hits()

    def add(self, hits: Tensor, part: int, first: int, predictions: Tensor) -> None:
        """Record in `hits` the predictions for a part's episodes from `first` on."""
        first += self._starts[part]
        if (count := self._starts[part + 1] - first) > 0:
            self._visits.mark_hits(first, predictions[:count], hits)

    def influence(self, hits: Tensor, is_transductive: bool) -> Influence:
        sum_over_ranks(hits)
        protocol, sides = self._protocol, _sides(self._protocol.population)
        rows = np.concatenate([side.classes.sizes for side in sides])
        strata = len(sides[0].classes), rows, self._cells
        ratios = _TRANSDUCTIVE_RATIO * is_transductive / np.sort(protocol.slots).clip(1)
        guesses = np.sqrt(ratios) if is_transductive else None
        effects = self._visits.effects(hits, guesses, *strata, self._places, len(self._units))
        return Influence(
            effects[:, :, protocol.asked_order],
            self._units,
            ratios.clip(1)[protocol.asked_order],  # a row matters as much in either role, at least
            self._quantile,
            self._pool_ratio,
            _caveat(protocol),
        )


def _sides(population: Population) -> list[Side]:
    return list(population) if population.has_pool else [population.support]


def _count_cells(population: Population) -> tuple[np.ndarray, int]:
    """Return the cells of each stratum, the pool's last, and the number of units."""
    sides = _sides(population)
    if not population.has_groups:
        cells = np.concatenate([side.classes.sizes for side in sides])
        return cells, int(cells.sum())
    counts, units, classes = [], [], len(population.support.classes)
    for index, _, groups in sides:
        assert groups is not None
        of_rows = np.repeat(np.arange(classes), index.sizes)
        keys = _distinct(groups[index.rows()] * classes + of_rows)
        counts.append(np.bincount(keys % classes, minlength=classes))
        units.append(keys // classes)
    return np.concatenate(counts), len(_distinct(np.concatenate(units)))


def _units_of(population: Population) -> tuple[Units, Units]:
    support, query = population
    own, pool = Units(support.groups, 0, 0), Units(query.groups, support.rows, len(support.classes))
    return own, pool if population.has_pool else own


def _class_finder(protocol: Protocol) -> Callable[[EpisodeBatch], np.ndarray]:
    """Return what finds a batch's classes [E, ways]; sampling them spares a pass over the bank."""
    source, side = protocol.source, protocol.population.support
    if isinstance(source, SampledEpisodes) and source.population is protocol.population:
        operands = len(side.classes), source.key
        return lambda batch: draw_classes(*operands, batch.episodes.numpy(), batch.query.shape[1])
    of_rows = side.class_of_rows()
    return lambda batch: of_rows[batch.support[..., 0].contiguous().numpy()]


def _shared_units(even: np.ndarray, odd: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the units in both lists, sorted, and the place among them of each entry, or -1."""
    shared = np.intersect1d(_distinct(even), _distinct(odd), assume_unique=True)
    ended = np.append(shared, -1)  # for a search that passes the end

    def places(units: np.ndarray) -> np.ndarray:
        found = np.searchsorted(shared, units)
        return np.where(ended[found] == units, found, -1)

    return shared, [places(even), places(odd)]


def _distinct(values: np.ndarray) -> np.ndarray:
    """`np.unique` for integers from 0 up, which NumPy 2.3 and later hash, far more slowly."""
    ordered = np.sort(values)
    return ordered[np.diff(ordered, prepend=-1) != 0]


def _caveat(protocol: Protocol) -> str | None:
    population, most = protocol.population, max(protocol.slots)
    name = protocol.shots[protocol.slots.index(most)]
    if "all" in protocol.shots:
        is_full = population.has_pool
    else:
        is_full = population.support.classes.sizes.min() - most - (not population.has_pool) < 1
    if not is_full:
        return None
    return (
        f"At {name} shots a class has no row to spare, so the interval is too narrow there: it "
        "cannot see how the supports vary."
    )

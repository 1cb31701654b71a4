"""How much the accuracy would move on fresh rows of the same classes.

To first order it is a sum of independent terms, one for each unit: a row, or a group where there
are groups. A unit acts as a query and as a support, and the episodes show both effects. Even and
odd episodes estimate them apart, so that their product holds no noise from the choice of episodes.
docs/protocols.md gives the measured coverage.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from fastproto.episodes.protocol import Protocol
from fastproto.episodes.source import EMPTY
from fastproto.kernels import backend_for
from fastproto.kernels.splitmix import random_word
from fastproto.utils.distributed import sum_over_ranks

_MOST_DECISIONS = 2**27  # that are kept, at a byte each; later episodes would add little


class Influence(NamedTuple):
    """Effects are linear in the episodes' outcomes, so those of two results can be subtracted."""

    effects: np.ndarray  # [as a query | as a support | in pairs, even | odd, units, shots]
    quantile: float  # for 95%
    pool_ratio: float | None  # the pool's cells for each one that supports come from
    remark: str | None

    def minus(self, other: "Influence", shots: list[int]) -> "Influence":
        return self._replace(effects=self.effects - other.effects[..., shots])

    def half_widths(self) -> np.ndarray:
        """Return the 95% half-width that the rows cause, at each shot and then on their average."""
        parts = self.effects, self.effects.mean(3, keepdims=True)
        return self.quantile * np.sqrt(np.concatenate([self._variance(*x) for x in parts]))

    def _variance(self, query: np.ndarray, support: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        as_query = _sum_of_products(*query)[0].clip(0)
        # A support shares each episode with all the others, so few episodes measure it badly. A
        # figure within its noise yields to a guess: that a row matters as much in either role.
        as_support = _steadied(*_sum_of_products(*support), as_query * (self.pool_ratio or 1)).clip(
            0
        )
        most = 2 * np.sqrt(as_query * as_support)
        crossed = _sum_of_products(*(x.reshape(-1, x.shape[2]) for x in (query, support[::-1])))
        between = _steadied(*crossed, most / 2 * (self.pool_ratio is None)).clip(-most, most)
        total = (as_query + as_support + between).clip(0)
        # What a query and a support cause only as a pair is in the effects of both. Without a
        # pool, the two also meet the other way round. Only what is clear of noise goes.
        twice = np.subtract(*_sum_of_products(*pairs))
        twice *= 2 if self.pool_ratio is None else 1
        return total - twice.clip(0, total / 2)


def _sum_of_products(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum over units of a * b [units, shots], and its standard error."""
    terms = np.multiply(a, b, dtype=np.float64)
    return terms.sum(0), np.sqrt(np.einsum("uk,uk->k", terms, terms))


def _steadied(measured: np.ndarray, error: np.ndarray, guess: np.ndarray) -> np.ndarray:
    gap = guess - measured
    return measured + gap * error**2 / np.maximum(error**2 + gap**2, 1e-300)


class _Cells:
    """A cell is the rows of one unit in one class of one bank; a stratum is such a class."""

    def __init__(self, protocol: Protocol) -> None:
        population, used = protocol.population, protocol.source.rows_used()
        sides = population if population.has_pool else population[:1]
        if not population.has_pool and used[0] is not used[1]:
            used = np.union1d(*used), used[1]
        classes = len(population.support.classes)
        self.of_rows, strata, units, count = [], [], [], 0
        for bank, (side, rows) in enumerate(zip(sides, used, strict=False)):
            cell_classes, cells = side.class_of_rows()[rows], np.arange(len(rows))
            cell_units = count + cells
            if side.groups is not None:
                keys, cells = np.unique(
                    side.groups[rows] * classes + cell_classes, return_inverse=True
                )
                cell_units, cell_classes = np.divmod(keys, classes)
            self.of_rows.append(np.zeros(side.rows, np.int64))
            self.of_rows[-1][rows] = count + cells
            strata.append(cell_classes + bank * classes)
            units.append(cell_units)
            count += len(cell_units)
        self.strata, self.units = np.concatenate(strata), np.concatenate(units)
        self.sizes = np.bincount(self.strata)[self.strata]  # of each cell's stratum, in cells
        # Rows to draw supports from, which for the pool's cells is of no account.
        self.class_rows = population.support.classes.sizes[self.strata % classes]
        pooled = np.count_nonzero(self.strata >= classes)
        self.pool_ratio = pooled / (count - pooled) if population.has_pool else None

    def quantile(self) -> float:
        units = np.count_nonzero(np.bincount(self.units))
        freedom = max(1.0, units * float(np.mean(1 - 1 / self.sizes)))
        if freedom > 150:
            return 1.96 + 2.4 / freedom  # exact to four digits, without SciPy's slow import
        from scipy.special import stdtrit

        return float(stdtrit(freedom, 0.975))


class InfluenceTally:
    """Keeps which queries were right, as both passes over them need."""

    def __init__(self, protocol: Protocol, device: torch.device) -> None:
        self._protocol, source = protocol, protocol.source
        shape = source.ways, source.queries, len(protocol.shots)
        count = min(source.count, max(2, _MOST_DECISIONS // int(np.prod(shape))))
        self._hits = torch.zeros((count, *shape), dtype=torch.uint8, device=device)

    def add(self, first: int, predictions: Tensor) -> None:
        kept = self._hits[first : first + len(predictions)].view(torch.bool)
        ways = torch.arange(kept.shape[1], dtype=predictions.dtype, device=kept.device)[
            :, None, None
        ]
        torch.eq(predictions[: len(kept)], ways, out=kept)

    def finish(self) -> Influence:
        sum_over_ranks(self._hits)
        protocol, cells = self._protocol, _Cells(self._protocol)
        passes = _Passes(protocol, cells, self._hits)
        effects = torch.stack([passes.as_query(), *passes.as_support_and_in_pairs()])
        # Centring on a stratum's own mean took one of its cells' worth of variance.
        effects *= passes.tensor(np.sqrt(cells.sizes / np.maximum(cells.sizes - 1, 1))[:, None])
        if protocol.population.has_groups:
            by_unit = effects.new_zeros(3, 2, int(cells.units.max()) + 1, effects.shape[3])
            effects = by_unit.index_add_(2, passes.tensor(cells.units), effects)
        asked_order = np.argsort(np.argsort(protocol.shots))
        in_order = effects.cpu().numpy()[..., asked_order]
        return Influence(in_order, cells.quantile(), cells.pool_ratio, _caveat(protocol, cells))


class _Passes:
    """Sums over the episodes into [2 * cells, shots]: the even episodes' cells, then the odd's."""

    def __init__(self, protocol: Protocol, cells: _Cells, hits: Tensor) -> None:
        self._protocol, self._cells, self._hits = protocol, cells, hits
        self._count, self._shots = len(cells.strata), hits.shape[3]
        self._of_rows = [self.tensor(each) for each in cells.of_rows]
        self._strata = self.tensor(np.concatenate([2 * cells.strata, 2 * cells.strata + 1]))

    def tensor(self, array: np.ndarray) -> Tensor:
        """Return an array on the device, in float32 if it is of floats."""
        tensor = torch.from_numpy(array)
        return (tensor.float() if tensor.is_floating_point() else tensor).to(self._hits.device)

    def as_query(self) -> Tensor:
        sums, tallies = self._zeros(self._shots), self._zeros(2)
        for _, _, cells, shares, hits in self._runs():
            _add(sums, cells, hits.mul_(shares[..., None]))
            _add(tallies, cells, torch.stack([shares, shares.sign()], 2))
        weights, visits = tallies.split(1, 1)
        class_means = self._stratum_means(sums, weights)
        # A query's own difficulty says nothing of the supports, so the second pass takes it out.
        # A cell's mean includes each visit that it is set against, which the stretch undoes.
        self._expected = torch.where(visits > 1, sums / weights, class_means).float()
        self._stretch = torch.where(visits > 1, visits / (visits - 1), 1).float()[:, 0]
        self._weights = weights
        return self._in_halves(sums - weights * class_means)

    def as_support_and_in_pairs(self) -> tuple[Tensor, Tensor]:
        """The pair effect of a query is its effects with the supports of its own class, summed
        with a random sign for each. Its square estimates the sum of theirs.
        """
        source, device = self._protocol.source, self._hits.device
        shots = torch.tensor(sorted(self._protocol.shots), device=device)
        in_shot = (torch.arange(source.supports, device=device)[:, None] < shots).float()
        signs = (random_word(0, self.tensor(self._cells.units)) & 2).float().sub_(1).repeat(2)
        sums, uses, pairs = (self._zeros(self._shots) for _ in range(3))
        for support_cells, is_held, cells, shares, hits in self._runs():
            surprises = hits.sub_(embedding(cells, self._expected))
            surprises *= (shares * self._stretch[cells])[..., None]
            used = is_held[..., None] * in_shot  # [episodes, ways, slots, shots]
            _add(uses, support_cells, used)
            _add(sums, support_cells, used.mul_(surprises.sum(1)[:, None, None]))
            balance = ((signs[support_cells] * is_held)[..., None] * in_shot).sum(2, keepdim=True)
            _add(pairs, cells, surprises.unflatten(1, (source.ways, -1)).mul_(balance))
        # A row among the supports displaces another of its class, which hides part of its effect.
        drawn = uses.sum(0) / (len(self._hits) * source.ways)
        rows = self.tensor(self._cells.class_rows).repeat(2)[:, None]
        unhide = (rows - 1) / (rows - drawn).clamp(min=1)
        sums -= uses * self._stratum_means(sums, uses)
        pairs -= self._weights * self._stratum_means(pairs, self._weights)
        return self._in_halves(sums * unhide), self._in_halves(pairs * unhide)

    def _in_halves(self, sums: Tensor) -> Tensor:
        return sums.view(2, self._count, -1).float()

    def _runs(self) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
        """Yield the supports' cells and which are there; then, for each episode's queries, their
        cells, their shares in their half's accuracy, and their hits [episodes, queries, shots].
        """
        source, device, total = self._protocol.source, self._hits.device, len(self._hits)
        slots = (2**19 if device.type == "cpu" else 2**24) // self._shots
        for first, last in source.runs(total, slots):
            support, query = source.fetch(first, last, device)
            parity = torch.arange(first, last, device=device)[:, None] % 2
            query, offset = query.flatten(1), parity * self._count
            is_asked = query != EMPTY
            shares = is_asked / (is_asked.sum(1, keepdim=True) * ((total + 1 - parity) // 2))
            yield (
                self._of_rows[0][support] + offset[..., None],
                support != EMPTY,
                self._of_rows[-1][query] + offset,
                shares.float(),
                self._hits[first:last].flatten(1, 2).float(),
            )

    def _zeros(self, columns: int) -> Tensor:
        return self._hits.new_zeros((2 * self._count, columns), dtype=torch.float64)

    def _stratum_means(self, sums: Tensor, weights: Tensor) -> Tensor:
        size = int(self._cells.strata.max()) * 2 + 2
        top, bottom = (
            x.new_zeros(size, x.shape[1]).index_add_(0, self._strata, x) for x in (sums, weights)
        )
        return (top / bottom.clamp(min=1e-300))[self._strata]


def _add(sums: Tensor, cells: Tensor, values: Tensor) -> None:
    rows = values.reshape(-1, sums.shape[1]).contiguous()
    backend_for(sums.device).add_class_sums(rows, cells.flatten().contiguous(), sums)


def _caveat(protocol: Protocol, cells: _Cells) -> str | None:
    spare = cells.class_rows.min() - max(protocol.shots) - (not protocol.population.has_pool)
    if spare < 1:
        return (
            f"At {max(protocol.shots)} shots a class has no row to spare, so the interval is too "
            "narrow there: it cannot see how the supports vary."
        )
    return None

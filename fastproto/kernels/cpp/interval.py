"""Calls into csrc/interval/, which sums the fresh interval's effects on the host for any device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastproto.kernels.cpp import _interval
from fastproto.kernels.cpp.memory import address


class Units(NamedTuple):
    """The fields of `Side` in csrc/interval/visits.h."""

    groups: np.ndarray | None
    first_unit: int
    first_stratum: int


class Visits:
    """Where a run's episodes used each row. Any number of methods' hits can be set against it."""

    def __init__(self, sides: tuple[Units, Units], shots: list[int], cells: int, rows: int) -> None:
        """The episodes will visit at most so many `cells`, of banks that have so many `rows`."""
        self._shots = len(shots)
        self._groups = [None if groups is None else _int64(groups) for groups, *_ in sides]
        support, query = (
            _interval.Side(address(groups), side.first_unit, side.first_stratum)
            for groups, side in zip(self._groups, sides, strict=True)
        )
        by_row = sides[0].groups is None
        self._visits = _interval.Visits(support, query, shots, cells, rows * by_row)

    def add(
        self, numbers: Tensor, classes: Tensor, support: Tensor, query: Tensor, truth: Tensor | None
    ) -> None:
        self._visits.add(
            (*support.shape, query.shape[2]), address(numbers), address(classes), address(support),
            address(query), address(truth), torch.get_num_threads(),
        )  # fmt: skip

    def units(self, half: int) -> np.ndarray:
        """Return the unit of each cell that the even or the odd episodes visit."""
        units = np.empty(self._visits.cells(half), np.int64)
        self._visits.list_units(half, address(torch.from_numpy(units)))
        return units

    def new_hits(self) -> Tensor:
        size = sum(map(self._visits.queries, (0, 1))) * self._shots
        return torch.from_numpy(np.zeros(size + 3, np.uint8))  # read four bytes at a time

    def mark_hits(self, first: int, predictions: Tensor, hits: Tensor) -> None:
        """Record predictions [E, ways, queries, shots], from the episode that was added `first`."""
        count, ways, queries, _ = predictions.shape
        is_bytes = not predictions.is_cpu and ways <= 256  # a quarter as much to copy
        predictions = predictions.to(torch.uint8 if is_bytes else torch.int32).contiguous().cpu()
        self._visits.mark_hits(
            first, count, ways * queries, address(predictions), is_bytes, address(hits)
        )

    def effects(
        self,
        hits: Tensor,
        guesses: np.ndarray | None,
        classes: int,
        stratum_rows: np.ndarray,
        stratum_cells: np.ndarray,
        places: list[np.ndarray],
        units: int,
    ) -> np.ndarray:
        """Return float32 [3, 2, shots, units]. The arguments are those of `EffectsJob`."""
        effects = np.zeros((3, 2, self._shots, units), np.float32)
        arrays = [*map(_int64, (stratum_rows, stratum_cells, *places)), torch.from_numpy(effects)]
        assumed = None if guesses is None else torch.from_numpy(guesses.astype(np.float32))
        sizes = classes, len(stratum_cells), units
        rows, cells, even, odd, output = map(address, arrays)
        self._visits.sum_effects(
            address(hits), address(assumed), sizes, rows, cells, even, odd, output,
            torch.get_num_threads(),
        )  # fmt: skip
        return effects


def _int64(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(array, np.int64, ["C", "W"]))

"""A fitted transform and head, applied to any number of rows in bounded memory."""

import copy
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fastproto.data.arrays import as_table
from fastproto.data.bank import transformed
from fastproto.heads import Head, State
from fastproto.kernels import Table
from fastproto.kernels.linalg import float64_home
from fastproto.transforms import Chain
from fastproto.utils.memory import chunk_length
from fastproto.utils.progress import report_progress


class Predictor:
    """Runs any head in float64, on the device of the rows that it is given.

    Attributes:
        state: what the head's `fit` gave for one episode.
        places: [ways], where each of the head's ways stands among the `classes`. A class that has
            no rows yet has no way.
    """

    def __init__(
        self, chain: Chain, head: Head, state: State, places: np.ndarray, classes: int
    ) -> None:
        self.chain, self.head, self.state = chain, head, state
        self.places, self.classes = places, classes
        self._is_transformed = bool(chain.steps)
        self._row_bytes = 8 * (3 * classes + sum(max(x.shape) for x in state.values()))
        self._chains: dict[torch.device, Chain] = {}
        self._states: dict[tuple[torch.device, torch.dtype], State] = {}

    def predict(self, rows: Tensor) -> np.ndarray:
        """Return the place [n] among the classes of each row's largest logit."""
        found = np.empty(len(rows), np.int64)
        for span, table in self.chunks(rows, None, self._bytes_to_decide(rows)):
            found[span] = self._decide(table).cpu().numpy()
        return self.places[found]

    def chunks(
        self, rows: Tensor, device: torch.device | None = None, row_bytes: int = 0
    ) -> Iterator[tuple[slice, Table]]:
        """Yield a few of the rows at a time, checked, transformed and on `device`."""
        device, count = float64_home(device or rows.device), rows.shape[0]
        step = chunk_length(row_bytes or self._row_bytes + 16 * rows.shape[1], device)
        for first in range(0, count, step):
            report_progress("predicting", first, count)
            part = rows if count <= step else rows[first : first + step]
            table = as_table(part.to(device), first)
            if self._is_transformed:
                table = transformed(self._chain_on(device), table.rows)
            yield slice(first, first + step), table

    def logits(self, table: Table, temperature: float = 1.0) -> Tensor:
        """Return [n, classes] for a chunk, over `temperature`; a class with no rows gets -inf."""
        logits = self._logits(table, temperature)
        if len(self.places) == self.classes:
            return logits
        places = torch.from_numpy(self.places).to(logits.device)
        return logits.new_full((len(logits), self.classes), -math.inf).index_copy_(
            1, places, logits
        )

    def novelty(self, table: Table) -> Tensor:
        """Return [n] for a chunk."""
        with torch.no_grad():
            return self.head.novelty(*self._operands(table.rows, torch.float64))[0]

    def _bytes_to_decide(self, rows: Tensor) -> int:
        return self._row_bytes + 16 * rows.shape[1]

    def _decide(self, table: Table) -> Tensor:
        return self._logits(table, 1.0).argmax(1)

    def _logits(self, table: Table, temperature: float) -> Tensor:
        with torch.no_grad():
            logits = self.head.logits(*self._operands(table.rows, torch.float64))[0]
        if not self.head.is_built_in and not logits.amax(1).isfinite().all():
            raise ValueError(f"{self.head.name} returned NaN, +inf, or -inf for every class")
        return logits / temperature

    def _operands(self, rows: Tensor, dtype: torch.dtype) -> tuple[State, Tensor]:
        key = rows.device, dtype
        if key not in self._states:
            self._states[key] = {
                name: x.to(*key) if x.is_floating_point() else x.to(rows.device)
                for name, x in self.state.items()
            }
        return self._states[key], rows.to(dtype)[None]

    def _chain_on(self, device: torch.device) -> Chain:
        if device not in self._chains:
            self._chains[device] = copy.deepcopy(self.chain).to(device)
        return self._chains[device]

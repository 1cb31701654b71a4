"""Predictors for prototypes and for auto that work in float32, with float64's decisions."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastproto.classifier.predictor import Predictor
from fastproto.data.arrays import as_type
from fastproto.episodes.source import EMPTY
from fastproto.heads import Auto, ClassPrior, Head, Prototype, State
from fastproto.kernels import Table, backend_for
from fastproto.kernels.linalg import exact_product_dtype, without_autocast
from fastproto.nn.functional import prototypical_logits
from fastproto.transforms import Chain
from fastproto.transforms.per_episode import whiten

_FEW_ROWS = 16  # for which a fused kernel takes longer to set up than to run
_PROBED_ROWS = 64
_NUMPY_TYPES = (torch.float16, torch.float32, torch.float64)


class _AutoPredictor(Predictor):
    """Runs in float32, and again in float64 for the rows whose two best logits are close.

    The logits of `auto` are of order 1 whatever the row, so one tolerance serves all. It is a wide
    multiple of the error that float32 makes on some rows near the supports.
    """

    def predict(self, rows: Tensor) -> np.ndarray:
        if rows.shape[0] == 1 and rows.is_cpu and rows.dtype in _NUMPY_TYPES and self._arrays:
            logits = _one_row(self._arrays, rows.numpy()[0])
            second, best = np.partition(logits, -2)[-2:]
            if best - second > self._tolerance:  # not so for NaN
                return self.places[logits.argmax(0, keepdims=True)]
        return super().predict(rows)

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        """The state for `_one_row`, or nothing if the method has more to it than that does."""
        if self._is_transformed or type(self.head) is not Auto or "rows" not in self.state:
            return {}
        state, _ = self._operands(_directions(self.state)[0].cpu(), torch.float32)
        return {name: value[0].numpy() for name, value in state.items()}

    def _decide(self, table: Table) -> Tensor:
        return self._screened(table).argmax(1)

    def _logits(self, table: Table, temperature: float) -> Tensor:
        if table.rows.dtype == torch.float64:
            return super()._logits(table, temperature)
        return self._screened(table) / temperature

    def _screened(self, table: Table) -> Tensor:
        rows = table.rows
        is_rounded = exact_product_dtype(rows.device) != torch.float32
        if (
            is_rounded
            or torch.is_autocast_enabled(rows.device.type)
            or not _squares_fit(table.peak)
        ):
            return super()._logits(table, 1.0)
        logits = self.head.logits(*self._operands(rows, torch.float32))[0]
        best = logits.topk(2).values.cpu().numpy()
        close = np.flatnonzero(best[:, 0] - best[:, 1] < self._tolerance)
        if len(close):
            some = torch.from_numpy(close).to(rows.device)
            logits = logits.double()
            logits[some] = super()._logits(table._replace(rows=rows[some]), 1.0)
        return logits

    @cached_property
    def _tolerance(self) -> float:
        rows = _directions(self.state)[0, :_PROBED_ROWS]
        with without_autocast(rows.device):
            rough, exact = (
                self.head.logits(*self._operands(rows, dtype))
                for dtype in (torch.float32, torch.float64)
            )
        return max(1e-4, 50 * (rough - exact).abs().max().item())


class _PrototypePredictor(Predictor):
    """Runs the fused kernels that score episodes and compute the loss."""

    def __init__(
        self, chain: Chain, head: Head, state: State, places: np.ndarray, classes: int
    ) -> None:
        super().__init__(chain, head, state, places, classes)
        self._tables: dict[tuple[torch.device, torch.dtype], Table] = {}

    def _bytes_to_decide(self, rows: Tensor) -> int:
        """The kernel keeps no logits, and reads rows of its own type in place."""
        in_place = rows.dtype in (torch.float32, torch.float64) and rows.stride(1) == 1
        return 64 if in_place and not self._is_transformed else 16 * rows.shape[1]

    def _decide(self, table: Table) -> Tensor:
        count, ways, device = len(table.rows), len(self.places), table.rows.device
        if count <= _FEW_ROWS or ways == 1:
            return super()._logits(table, 1.0).argmax(1)
        queries, means = self._tables_for(table)
        # Each episode has the prototypes as its supports, and a share of the rows as its queries.
        shares = 4 * torch.get_num_threads() if device.type == "cpu" else 1
        per_way = math.ceil(min(count, max(count / shares, 512)) / ways)
        episodes = math.ceil(count / (ways * per_way))
        query = torch.arange(episodes * ways * per_way, device=device)
        query[count:] = EMPTY
        support = torch.arange(ways, device=device).repeat(episodes).view(episodes, ways, 1)
        predictions = torch.empty_like(query, dtype=torch.int32)
        backend_for(device).score_episodes(
            means, queries, support, query.view(episodes, ways, -1), (1,),
            predictions.view(episodes, ways, -1, 1),
        )  # fmt: skip
        return predictions[:count]

    def _logits(self, table: Table, temperature: float) -> Tensor:
        (rows, _), (means, peak) = self._tables_for(table)
        if not (_squares_fit(peak) and _squares_fit(temperature**0.5)):
            return super()._logits(table, temperature)
        labels = torch.arange(len(means), device=rows.device)
        return prototypical_logits(means, labels, rows, ways=len(means), temperature=temperature)

    def _tables_for(self, table: Table) -> tuple[Table, Table]:
        """Return the rows and the prototypes, in one type."""
        rows = as_type(table.rows, torch.promote_types(table.rows.dtype, torch.float32))
        key = rows.device, rows.dtype
        if key not in self._tables:
            means = (self.state["means"] + self.state["centre"])[0].to(*key)
            self._tables[key] = Table(means, backend_for(rows.device).peak_magnitude(means))
        return table._replace(rows=rows), self._tables[key]


def make_predictor(
    chain: Chain, head: Head, state: State, places: np.ndarray, classes: int
) -> Predictor:
    """Return the fastest predictor for this head."""
    kind, inner = Predictor, head.head if type(head) is ClassPrior else head
    if type(head) is Prototype:
        kind = _PrototypePredictor
    elif type(inner) is Auto and any(name.endswith("directions") for name in state):
        kind = _AutoPredictor
    return kind(chain, head, state, places, classes)


def _one_row(state: Any, row: np.ndarray) -> np.ndarray:
    """`Auto.logits` in NumPy. For one row, torch's calls take longer than all of the arithmetic."""
    with np.errstate(all="ignore"):
        row = row.astype(np.float32, copy=False)
        length = math.sqrt(row @ row)
        centred = row / (length if _squares_fit(length) else math.nan) - state["centre"]
        (whitened,) = whiten(state, centred)  # its operators serve arrays too
        row = whitened / math.sqrt(whitened @ whitened)
        kernel = np.exp((state["rows"] @ row - 1) * state["gamma"])
        return (kernel @ state["weights"] + state.get("bias", 0))[0] + state["prototypes"] @ row


def _directions(state: State) -> Tensor:
    return next(value for name, value in state.items() if name.endswith("directions"))


def _squares_fit(size: float) -> bool:
    """Return whether float32 can sum the squares of numbers of this size."""
    return 1e-10 < size < 1e10

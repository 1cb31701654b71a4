"""Accuracy by class, and which classes are taken for which."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastproto.episodes.protocol import Protocol
from fastproto.episodes.source import EMPTY
from fastproto.io.layouts import Path
from fastproto.results.plots import plot_confusion
from fastproto.results.report import Report, Tabular, percent, plain
from fastproto.utils.checks import require_memory, shot_position
from fastproto.utils.distributed import sum_over_ranks


class ByClass(Tabular):
    """A result class by class. Classes are in sorted order.

    Attributes:
        classes: the labels [C].
        confusion: int64 [shots, C, C], how often a query of each class (the row) was given each
            class (the column), over all the episodes.
        accuracy: [shots, C]; NaN for a class that had no queries.
    """

    def __init__(self, protocol: Protocol, classes: np.ndarray, confusion: np.ndarray) -> None:
        self.protocol, self.shots = protocol, protocol.shots
        self.classes, self.confusion = classes, confusion
        with np.errstate(invalid="ignore"):
            self.accuracy = confusion.diagonal(0, 1, 2) / confusion.sum(2)

    def to_dict(self) -> dict[str, Any]:
        """Return the three attributes as plain values, ready for JSON."""
        return {
            "classes": [x if isinstance(x, int | str) else str(x) for x in self.classes.tolist()],
            "accuracy": plain(self.accuracy),
            "confusion": self.confusion.tolist(),
        }

    def plot(self, path: Path | None = None, *, shot: int | None = None, ax: Any = None) -> Any:
        """Draw the matrix at `shot`, by default the largest; save and return the figure."""
        place = shot_position(self.shots, max(self.shots) if shot is None else shot)
        title = f"shots: {self.protocol.shot_names()[place]}; {self.protocol.describe()}"
        return plot_confusion(self.confusion[place], self._names(), title, path, ax)

    def _names(self) -> list[str]:
        return [str(name) for name in self.classes.tolist()]

    def _worst_mistakes(self, place: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the class that each is most often taken for, and the share of its queries."""
        counts = self.confusion[place].copy()
        totals = np.maximum(counts.sum(1), 1)
        np.fill_diagonal(counts, 0)
        return counts.argmax(1), counts.max(1) / totals

    def _records(self) -> list[dict[str, Any]]:
        labels = self.classes.tolist()
        return [
            {
                "class": labels[c],
                "shots": k,
                "accuracy": float(self.accuracy[place, c]),
                "taken_for": labels[rival] if share else None,
                "taken_share": float(share),
            }
            for place, k in enumerate(self.shots)
            for c, (rival, share) in enumerate(zip(*self._worst_mistakes(place), strict=True))
        ]

    def _reports(self) -> list[Report]:
        place, names, shots = int(np.argmax(self.shots)), self._names(), self.protocol.shot_names()
        rivals, shares = self._worst_mistakes(place)
        rows = [
            [
                names[c],
                *("-" if np.isnan(value) else percent(value) for value in self.accuracy[:, c]),
                f"{names[rivals[c]]} ({percent(shares[c])})" if shares[c] else "-",
            ]
            for c in np.argsort(self.accuracy[place], kind="stable")
        ]
        header = ["class \\ shots", *shots, f"at {shots[place]}, most taken for"]
        return [Report(["accuracy by class (%), the worst first; no interval"], header, rows)]


class ConfusionTally:
    def __init__(self, protocol: Protocol, device: torch.device) -> None:
        self._protocol, side = protocol, protocol.population.support
        of_rows = side.class_of_rows()
        order = side.classes.sorted_order()
        order = order[np.isin(order, of_rows[protocol.source.rows_used()[0]])]
        places = np.zeros(len(side.classes), np.int64)
        places[order] = np.arange(len(order))
        self._names = side.classes.names[order]
        self._of_rows = torch.from_numpy(places[of_rows]).to(device)
        shape = len(order), len(order), len(protocol.shots)
        what = f"confusion matrices of {len(order):,} classes"
        require_memory(16 * int(np.prod(shape)), what, "ask for fewer shots")
        self._counts = torch.zeros(shape, dtype=torch.int64, device=device)

    def add(self, support: Tensor, query: Tensor, predictions: Tensor) -> None:
        step = max(1, (2**18 if query.is_cpu else 2**24) // predictions[0].numel())
        for parts in zip(*(x.split(step) for x in (support, query, predictions)), strict=True):
            self._add(*parts)

    def _add(self, support: Tensor, query: Tensor, predictions: Tensor) -> None:
        episodes, ways, _, shots = predictions.shape
        classes, counts = self._of_rows[support[..., 0]], self._counts
        is_asked = (query != EMPTY).long()[..., None].expand_as(predictions)
        predictions = predictions.clamp(
            0, ways - 1
        ).long()  # an empty slot holds anything, and adds 0
        # Whichever is smaller is added to the total: each episode's own matrix, or its predictions.
        if ways < query.shape[2]:
            values = predictions.new_zeros(episodes, ways, ways, shots).scatter_add_(
                2, predictions, is_asked
            )
            cells = classes[:, :, None] * len(counts) + classes[:, None]
            counts.view(-1, shots).index_add_(0, cells.flatten(), values.view(-1, shots))
        else:
            cells = classes.gather(1, predictions.flatten(1)).view_as(predictions)
            cells += classes[:, :, None, None] * len(counts)
            counts.view(-1, shots).scatter_add_(0, cells.view(-1, shots), is_asked.flatten(0, 2))

    def finish(self) -> ByClass:
        sum_over_ranks(self._counts)
        asked_order = np.argsort(np.argsort(self._protocol.shots))
        confusion = self._counts.permute(2, 0, 1).cpu().numpy()[asked_order]
        return ByClass(self._protocol, self._names, confusion)

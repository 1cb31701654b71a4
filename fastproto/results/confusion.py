"""Accuracy by class, and which classes are taken for which.

Of C x C pairs of classes few are ever confused, so only the mistakes that happened are kept.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastproto.episodes.design import Shot
from fastproto.episodes.protocol import Protocol
from fastproto.io.layouts import Path
from fastproto.results.plots import plot_confusion
from fastproto.results.report import Report, Tabular, percent, plain
from fastproto.utils.checks import require_memory

_MOST_LISTED = 2**24  # entries of the matrices that `to_dict` writes out in full
_MOST_DRAWN = 2048  # classes, which is already more than a picture has pixels


class Mistakes(NamedTuple):
    """Each kind of mistake that was made, sorted by the first three fields. All are int64 [n]."""

    shot: np.ndarray  # a position in `shots`
    true: np.ndarray  # a position in `classes`
    predicted: np.ndarray  # likewise
    times: np.ndarray


class ByClass(Tabular):
    """A result class by class. Classes are in sorted order.

    Attributes:
        classes: the labels [C].
        accuracy: [shots, C]; NaN for a class that had no queries.
        queries: int64 [C], how many each class had over all the episodes.
        mistakes: the confusion matrices' entries off the diagonal that are not zero.
    """

    def __init__(
        self, protocol: Protocol, classes: np.ndarray, queries: np.ndarray, mistakes: Mistakes
    ) -> None:
        self.protocol, self.shots = protocol, protocol.shots
        self.classes, self.queries, self.mistakes = classes, queries, mistakes
        self._correct = np.tile(queries, (len(self.shots), 1))
        np.subtract.at(self._correct.reshape(-1), self._rows, mistakes.times)
        with np.errstate(invalid="ignore"):
            self.accuracy = self._correct / queries

    @property
    def _rows(self) -> np.ndarray:
        """Each mistake's place in a flattened [shots, C]."""
        return self.mistakes.shot * len(self.classes) + self.mistakes.true

    @cached_property
    def confusion(self) -> np.ndarray:
        """int64 [shots, C, C]: how often a query of the row's class was given the column's.

        Raises:
            ValueError: if that would not fit in memory.
        """
        count, shape = len(self.classes), (*self._correct.shape, len(self.classes))
        what = f"confusion matrices of {count:,} classes"
        require_memory(8 * self._correct.size * count, what, "read `mistakes` in their place")
        confusion = np.zeros(shape, np.int64)
        confusion[self.mistakes[:3]] = self.mistakes.times
        confusion[:, np.arange(count), np.arange(count)] = self._correct
        return confusion

    def to_dict(self) -> dict[str, Any]:
        """Return plain values for JSON. Past 2^24 entries, "mistakes" stands in for "confusion"."""
        is_small = self._correct.size * len(self.classes) <= _MOST_LISTED
        mistakes = self.mistakes._asdict().items()
        return {
            "classes": [x if isinstance(x, int | str) else str(x) for x in self.classes.tolist()],
            "accuracy": plain(self.accuracy),
            "queries": self.queries.tolist(),
            "confusion": self.confusion.tolist() if is_small else None,
            "mistakes": None if is_small else {name: x.tolist() for name, x in mistakes},
        }

    def plot(self, path: Path | None = None, *, shot: Shot | None = None, ax: Any = None) -> Any:
        """Draw the matrix at `shot`, by default the largest; save and return the figure.

        Past 2,048 classes, each row and column pools a run of neighbours, named by the first.
        """
        place = self._largest_shot if shot is None else self.protocol.place_of(shot)
        title = f"shots: {self.protocol.shot_names()[place]}; {self.protocol.describe()}"
        run = -(-len(self.classes) // _MOST_DRAWN)
        counts = np.diag(np.add.reduceat(self._correct[place], range(0, len(self.classes), run)))
        true, predicted, times = (x[self.mistakes.shot == place] for x in self.mistakes[1:])
        np.add.at(counts, (true // run, predicted // run), times)
        title += f"; {run} classes to a cell" * (run > 1)
        return plot_confusion(counts, self._names()[::run], title, path, ax)

    @property
    def _largest_shot(self) -> int:
        return int(np.argmax(self.protocol.slots))

    def _names(self) -> list[str]:
        return [str(name) for name in self.classes.tolist()]

    def _worst_mistakes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return [shots, C]: the class that each is most often taken for, and the share of it."""
        count, ranks = len(self.classes), np.zeros_like(self._correct)
        # Ranked by how often, and then by which class comes first.
        each = self.mistakes.times * count + (count - 1 - self.mistakes.predicted)
        np.maximum.at(ranks.reshape(-1), self._rows, each)
        return count - 1 - ranks % count, ranks // count / np.maximum(self.queries, 1)

    def _records(self) -> list[dict[str, Any]]:
        labels, (rivals, shares) = self.classes.tolist(), self._worst_mistakes()
        return [
            {
                "class": labels[c],
                "shots": k,
                "accuracy": float(self.accuracy[place, c]),
                "taken_for": labels[rival] if share else None,
                "taken_share": float(share),
            }
            for place, k in enumerate(self.shots)
            for c, (rival, share) in enumerate(zip(rivals[place], shares[place], strict=True))
        ]

    def _reports(self) -> list[Report]:
        place, names, shots = self._largest_shot, self._names(), self.protocol.shot_names()
        rivals, shares = (x[place] for x in self._worst_mistakes())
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

"""Accuracy by shot, and paired differences of it."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastproto.episodes import Episodes
from fastproto.io.layouts import Path
from fastproto.plots import plot_curves
from fastproto.protocol import Protocol
from fastproto.report import Report, Tabular, percent, plain, records_of


class Point(NamedTuple):
    """A result at one shot."""

    accuracy: float
    ci95: float
    loss: float


class Gain(NamedTuple):
    """A difference at one shot."""

    accuracy: float
    ci95: float


class Curve(Tabular):
    """The statistics of whole-number scores [shots, episodes].

    Attributes:
        accuracy: the mean over episodes, float64 [shots].
        ci95: the half-width of its 95% interval over episodes [shots]; NaN for one episode.
        average: the mean of `accuracy` over the shots.
        average_ci95: its interval, from each episode's own average, as the shots are correlated.
    """

    _quantity = "accuracy (%)"

    def __init__(self, protocol: Protocol, correct: np.ndarray) -> None:
        self.protocol, self._correct = protocol, correct
        source = protocol.source
        self.shots, self.ways, self.queries = protocol.shots, source.ways, source.queries
        self.episodes, self.seed, self.split = source.count, protocol.seed, protocol.split
        self.remarks = [protocol.remark] if protocol.remark else []
        decisions = self.ways * self.queries
        self.accuracy, self.ci95 = _mean_and_interval(correct, decisions)
        sums = correct.sum(0, keepdims=True)
        average, interval = _mean_and_interval(sums, decisions * len(self.shots))
        self.average, self.average_ci95 = average.item(), interval.item()

    @cached_property
    def per_episode(self) -> np.ndarray:
        """The accuracy of each episode, float64 [episodes, shots]."""
        return np.divide(self._correct.T, self.ways * self.queries, order="C")

    @cached_property
    def indices(self) -> Episodes:
        """The episodes, as row numbers of the features that were passed."""
        return self.protocol.source.materialise()

    def to_dict(self) -> dict[str, Any]:
        """Return the protocol and the figures as plain values, ready for JSON."""
        fields = ("accuracy", "ci95", "average", "average_ci95")
        return self.protocol.to_dict() | {name: plain(getattr(self, name)) for name in fields}

    def plot(self, path: Path | None = None, *, ax: Any = None) -> Any:
        """Draw the curve in its interval's band, on `ax` if given; save and return the figure."""
        name = getattr(self, "method", "gain")
        return plot_curves({name: self}, self.protocol.describe(), self._quantity, path, ax)

    def _records(self) -> list[dict[str, Any]]:
        return records_of(shots=self.shots, accuracy=self.accuracy, ci95=self.ci95)

    def _position(self, shot: int) -> int:
        if shot not in self.shots:
            raise ValueError(f"shot {shot!r} was not evaluated; the shots are {self.shots}")
        return self.shots.index(shot)

    def _rows(self, sign: str = "") -> list[list[str]]:
        figures = zip(self.shots, self.accuracy, self.ci95, strict=True)
        rows = [[str(k), percent(value, interval, sign)] for k, value, interval in figures]
        if len(rows) > 1:
            rows.append(["average", percent(self.average, self.average_ci95, sign)])
        return rows

    def _notes(self) -> list[str]:
        interval = "± is the 95% interval over episodes."
        return [interval if self.episodes > 1 else "One episode gives no interval.", *self.remarks]


class Result(Curve):
    """What `evaluate` returns. Subtract one from another for a paired `Difference`.

    Attributes:
        loss: the mean negative log-likelihood [shots], which depends on the features' scale.
        method: the transforms and the head, by name; "none" is the plain prototype classifier.
        backend: the kernels and the device that computed it.
    """

    def __init__(
        self,
        protocol: Protocol,
        correct: np.ndarray,
        loss: np.ndarray,
        backend: str,
        method: str,
        note: str | None,
    ) -> None:
        super().__init__(protocol, correct)
        self.loss, self.backend, self.method = loss, backend, method
        self.remarks += [note] if note else []

    def at(self, shot: int) -> Point:
        """Return the accuracy, its interval and the loss at one shot."""
        place = self._position(shot)
        return Point(*(float(field[place]) for field in (self.accuracy, self.ci95, self.loss)))

    def __sub__(self, other: "Result") -> "Difference":
        if not isinstance(other, Result):
            return NotImplemented
        if set(self.shots) != set(other.shots):
            raise ValueError(f"results for shots {self.shots} and {other.shots} cannot be paired")
        if not self.protocol.source.matches(other.protocol.source):
            raise ValueError(
                "results on different episodes cannot be paired; "
                "compute the second with replay=<the first result>"
            )
        aligned = other._correct[[other.shots.index(k) for k in self.shots]]
        return Difference(self.protocol, self._correct - aligned)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "loss": plain(self.loss),
            "method": self.method,
            "backend": self.backend,
        }

    def _records(self) -> list[dict[str, Any]]:
        figures = {"accuracy": self.accuracy, "ci95": self.ci95, "loss": self.loss}
        return records_of(method=self.method, shots=self.shots, **figures)

    def _reports(self) -> list[Report]:
        losses = [*(f"{value:#.4g}".rstrip(".") for value in self.loss), ""]
        rows = [[*row, loss] for row, loss in zip(self._rows(), losses, strict=False)]
        method = "prototype classifier" if self.method == "none" else self.method
        title = [self.protocol.describe(), f"{method}, {self.backend}"]
        return [Report(title, ["shots", self._quantity, "loss"], rows, self._notes())]


class Difference(Curve):
    """One result minus another, episode by episode."""

    _quantity = "paired gain (points)"

    def at(self, shot: int) -> Gain:
        """Return the difference in accuracy and its paired interval at one shot."""
        place = self._position(shot)
        return Gain(float(self.accuracy[place]), float(self.ci95[place]))

    def _reports(self) -> list[Report]:
        header = ["shots", self._quantity]
        return [Report([self.protocol.describe()], header, self._rows("+"), self._notes())]


def _mean_and_interval(scores: np.ndarray, out_of: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the interval of each row of scores / out_of."""
    count = scores.shape[1]
    # In integers, the variance has no cancellation and needs no copy of the scores.
    sums = scores.sum(1, dtype=np.int64)
    squares = np.einsum("se,se->s", scores, scores, dtype=np.int64)
    scatter = [count * int(q) - int(s) ** 2 for s, q in zip(sums, squares, strict=True)]
    factor = 1.96 / (count * out_of * math.sqrt(count - 1)) if count > 1 else math.nan
    return sums / (count * out_of), np.sqrt(np.array(scatter, np.float64)) * factor

"""Accuracy by shot, and paired differences of it."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastproto.episodes.protocol import Protocol
from fastproto.episodes.source import Episodes
from fastproto.io.layouts import Path
from fastproto.results.confusion import ByClass
from fastproto.results.interval import Influence
from fastproto.results.plots import plot_curves
from fastproto.results.report import Report, Tabular, percent, plain, records_of
from fastproto.utils.checks import shot_position


class Point(NamedTuple):
    """A result at one shot."""

    accuracy: float
    ci95: float
    loss: float


class Gain(NamedTuple):
    """A difference at one shot."""

    accuracy: float
    ci95: float


class Counts(NamedTuple):
    correct: np.ndarray  # integers [shots, episodes]
    out_of: int | np.ndarray  # the queries of every episode, or of each
    influence: Influence | None


class Curve(Tabular):
    """The statistics of the episodes' scores.

    Attributes:
        accuracy: the mean over episodes, float64 [shots].
        ci95: the half-width of its 95% interval over episodes [shots]; NaN for one episode.
        average: the mean of `accuracy` over the shots.
        average_ci95: its interval, from each episode's own average, as the shots are correlated.
        fresh_ci95, average_fresh_ci95: the same for fresh rows of these classes, or None.
        interval: "fresh" if those were computed, and else "episodes". Tables and plots show it.
    """

    _quantity = "accuracy (%)"

    def __init__(self, protocol: Protocol, counts: Counts) -> None:
        self.protocol, self._counts, source = protocol, counts, protocol.source
        self.shots, self.ways, self.queries = protocol.shots, source.ways, source.queries_asked
        self.episodes, self.seed, self.split = source.count, protocol.seed, protocol.split
        correct, out_of, influence = counts
        self.remarks = list(filter(None, [protocol.remark, influence and influence.remark]))
        self.accuracy, self.ci95 = _mean_and_interval(correct, out_of)
        sums = correct.sum(0, keepdims=True)
        average, interval = _mean_and_interval(sums, out_of * len(self.shots))
        self.average, self.average_ci95 = average.item(), interval.item()
        self.interval = "episodes" if influence is None else "fresh"
        self.fresh_ci95, self.average_fresh_ci95 = None, None
        # [2, shots + 1]: the accuracy and the interval that is shown, with the average last.
        self.columns = np.array([[*self.accuracy, self.average], [*self.ci95, self.average_ci95]])
        if influence is not None:
            self.columns[1] = widths = np.hypot(self.columns[1], influence.half_widths())
            self.fresh_ci95, self.average_fresh_ci95 = widths[:-1], widths[-1].item()

    @property
    def interval_name(self) -> str:
        if self.interval == "episodes":
            return "95% interval over episodes"
        units = "groups" if self.protocol.population.has_groups else "rows"
        return f"95% interval for fresh {units} of these classes"

    @cached_property
    def per_episode(self) -> np.ndarray:
        """The accuracy of each episode, float64 [episodes, shots]."""
        return np.ascontiguousarray((self._counts.correct / self._counts.out_of).T)

    @cached_property
    def indices(self) -> Episodes:
        """The episodes, as row numbers of the features that were passed."""
        return self.protocol.source.materialise()

    def to_dict(self) -> dict[str, Any]:
        """Return the protocol and the figures as plain values, ready for JSON."""
        fields = [*self._by_shot(), "average", "average_ci95"]
        fields += ["average_fresh_ci95"] * (self.interval == "fresh")
        figures = {name: plain(getattr(self, name)) for name in fields}
        return self.protocol.to_dict() | figures | {"interval": self.interval}

    def plot(self, path: Path | None = None, *, ax: Any = None) -> Any:
        """Draw the curve in its interval's band, on `ax` if given; save and return the figure."""
        return plot_curves({getattr(self, "method", "gain"): self}, self._quantity, path, ax)

    def _by_shot(self) -> dict[str, np.ndarray]:
        fresh = {} if self.fresh_ci95 is None else {"fresh_ci95": self.fresh_ci95}
        return {"accuracy": self.accuracy, "ci95": self.ci95, **fresh}

    def _records(self) -> list[dict[str, Any]]:
        return records_of(shots=self.shots, **self._by_shot())

    def _rows(self, sign: str = "") -> list[list[str]]:
        names = self.protocol.shot_names() + ["average"] * (len(self.shots) > 1)
        return [
            [name, percent(value, width, sign)]
            for name, value, width in zip(names, *self.columns, strict=False)
        ]

    def _notes(self) -> list[str]:
        interval = f"± is the {self.interval_name}."
        return [interval if self.episodes > 1 else "One episode gives no interval.", *self.remarks]


class Result(Curve):
    """What `evaluate` returns. Subtract one from another for a paired `Difference`.

    Attributes:
        loss: the mean negative log-likelihood [shots], which depends on the features' scale.
        method: the transforms and the head, by name; "none" is the plain prototype classifier.
        backend: the kernels and the device that computed it.
        by_class: accuracy by class and the confusion matrix, if `by_class=True` asked for them.
    """

    def __init__(
        self,
        protocol: Protocol,
        counts: Counts,
        loss: np.ndarray,
        by_class: ByClass | None,
        backend: str,
        method: str,
        note: str | None,
    ) -> None:
        super().__init__(protocol, counts)
        self.loss, self.by_class, self.backend, self.method = loss, by_class, backend, method
        self.remarks += [note] if note else []

    def at(self, shot: int) -> Point:
        """Return the accuracy, its interval over episodes and the loss at one shot."""
        place = shot_position(self.shots, shot)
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
        places = [other.shots.index(k) for k in self.shots]
        (correct, out_of, mine), theirs = self._counts, other._counts.influence
        same_units = self.protocol.population.has_groups_of(other.protocol.population)
        influence = mine.minus(theirs, places) if mine and theirs and same_units else None
        counts = Counts(correct - other._counts.correct[places], out_of, influence)
        return Difference(self.protocol, counts)

    def to_dict(self) -> dict[str, Any]:
        fields = {"method": self.method, "backend": self.backend}
        by_class = {} if self.by_class is None else {"by_class": self.by_class.to_dict()}
        return super().to_dict() | fields | by_class

    def _by_shot(self) -> dict[str, np.ndarray]:
        return super()._by_shot() | {"loss": self.loss}

    def _records(self) -> list[dict[str, Any]]:
        return [{"method": self.method, **record} for record in super()._records()]

    def _reports(self) -> list[Report]:
        losses = [*(f"{value:#.4g}".rstrip(".") for value in self.loss), ""]
        rows = [[*row, loss] for row, loss in zip(self._rows(), losses, strict=False)]
        method = "prototype classifier" if self.method == "none" else self.method
        title = [self.protocol.describe(), f"{method}, {self.backend}"]
        curve = Report(title, ["shots", self._quantity, "loss"], rows, self._notes())
        return [curve, *([] if self.by_class is None else self.by_class._reports())]


class Difference(Curve):
    """One result minus another, episode by episode."""

    _quantity = "paired gain (points)"

    def at(self, shot: int) -> Gain:
        """Return the difference in accuracy and its paired interval over episodes, at one shot."""
        place = shot_position(self.shots, shot)
        return Gain(float(self.accuracy[place]), float(self.ci95[place]))

    def _reports(self) -> list[Report]:
        header = ["shots", self._quantity]
        return [Report([self.protocol.describe()], header, self._rows("+"), self._notes())]


def _mean_and_interval(
    scores: np.ndarray, out_of: int | np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the interval of each row of scores / out_of."""
    count = scores.shape[1]
    if isinstance(out_of, np.ndarray):
        shares = scores / out_of
        return shares.mean(1), shares.std(1) * (
            1.96 / math.sqrt(count - 1) if count > 1 else math.nan
        )
    # In integers, the variance has no cancellation and needs no copy of the scores.
    sums = scores.sum(1, dtype=np.int64)
    squares = np.einsum("se,se->s", scores, scores, dtype=np.int64)
    scatter = [count * int(q) - int(s) ** 2 for s, q in zip(sums, squares, strict=True)]
    factor = 1.96 / (count * out_of * math.sqrt(count - 1)) if count > 1 else math.nan
    return sums / (count * out_of), np.sqrt(np.array(scatter, np.float64)) * factor

"""Accuracy by shot, and paired differences of it."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastproto.episodes.design import Shot
from fastproto.episodes.protocol import Protocol
from fastproto.episodes.source import Episodes
from fastproto.io.layouts import Path
from fastproto.results.confusion import ByClass
from fastproto.results.interval import Influence, student_quantile
from fastproto.results.plots import plot_curves
from fastproto.results.report import Report, Tabular, percent, plain, records_of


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
    auroc: np.ndarray | None = None  # [shots, episodes], where there are outliers


class Curve(Tabular):
    """The statistics of the episodes' scores.

    Attributes:
        accuracy: the mean over episodes, float64 [shots].
        ci95: the half-width of its 95% interval over episodes [shots]; NaN for one episode.
        average: the mean of `accuracy` over the shots.
        average_ci95: its interval, from each episode's own average, as the shots are correlated.
        fresh_ci95, average_fresh_ci95: the same for fresh rows of these classes, or None.
        auroc, auroc_ci95: the mean of each episode's AUROC [shots], with the outliers as positives,
            and its 95% interval over episodes; None without outliers.
        interval: "fresh" if that one was computed, and else "episodes". Tables and plots show it.
    """

    _quantity, _auroc_quantity = "accuracy (%)", "AUROC (%)"

    def __init__(self, protocol: Protocol, counts: Counts) -> None:
        self.protocol, self._counts, source = protocol, counts, protocol.source
        self.shots, self.ways, self.queries = (
            protocol.shots,
            source.design.ways_asked,
            source.design.queries,
        )
        self.episodes, self.seed, self.split = source.count, protocol.seed, protocol.split
        correct, out_of, influence, auroc = counts
        self.remarks = list(filter(None, [protocol.remark, influence and influence.remark]))
        self.accuracy, self.ci95 = _mean_and_interval(correct, out_of)
        self.auroc, self.auroc_ci95 = None, None
        if auroc is not None:
            self.auroc, self.auroc_ci95 = _statistics(auroc)
        sums = correct.sum(0, keepdims=True)
        average, interval = _mean_and_interval(sums, out_of * len(self.shots))
        self.average, self.average_ci95 = average.item(), interval.item()
        self.interval = "episodes" if influence is None else "fresh"
        self.fresh_ci95, self.average_fresh_ci95 = None, None
        # [2, shots + 1]: the accuracy and the interval that is shown, with the average last.
        self.columns = np.array([[*self.accuracy, self.average], [*self.ci95, self.average_ci95]])
        if influence is not None:
            by_episodes = self.columns[1] * student_quantile(self.episodes - 1) / 1.96
            self.columns[1] = widths = np.hypot(by_episodes, influence.half_widths())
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
        names = "accuracy", "ci95", "fresh_ci95", "auroc", "auroc_ci95"
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _records(self) -> list[dict[str, Any]]:
        return records_of(shots=np.array(self.shots, object), **self._by_shot())

    def _table(self, sign: str = "") -> tuple[list[str], list[list[str]]]:
        """Return the header and the rows."""
        header = ["shots", self._quantity]
        names = self.protocol.shot_names() + ["average"] * (len(self.shots) > 1)
        rows = [
            [name, percent(value, width, sign)]
            for name, value, width in zip(names, *self.columns, strict=False)
        ]
        if (auroc := self._counts.auroc) is not None:
            header.append(self._auroc_quantity)
            figures = _statistics(np.vstack([auroc, auroc.mean(0)]))
            for row, value, width in zip(rows, *figures, strict=False):
                row.append(percent(value, width, sign))
        return header, rows

    def _notes(self) -> list[str]:
        has_both = self.auroc is not None and self.interval == "fresh"
        exception = ", but over episodes for the AUROC" * has_both
        interval = f"± is the {self.interval_name}{exception}."
        return [interval if self.episodes > 1 else "One episode gives no interval.", *self.remarks]


class Result(Curve):
    """What `evaluate` returns. Subtract one from another for a paired `Difference`.

    Attributes:
        loss: the mean negative log-likelihood [shots], which depends on the features' scale.
        method: the transforms and the head, by name; "none" is the plain prototype classifier.
        transductive: whether the method saw all of an episode's queries together.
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
        transductive: bool = False,
    ) -> None:
        super().__init__(protocol, counts)
        self.loss, self.by_class, self.backend, self.method = loss, by_class, backend, method
        self.transductive = transductive
        self.remarks += [note] if note else []

    def at(self, shot: Shot) -> Point:
        """Return the accuracy, its interval over episodes and the loss at one shot."""
        place = self.protocol.place_of(shot)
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
        mine, theirs, influence, auroc = self._counts, other._counts, None, None
        same_units = self.protocol.population.has_groups_of(other.protocol.population)
        if mine.influence and theirs.influence and same_units:
            influence = mine.influence.minus(theirs.influence, places)
        if mine.auroc is not None and theirs.auroc is not None:
            auroc = mine.auroc - theirs.auroc[places]
        counts = Counts(mine.correct - theirs.correct[places], mine.out_of, influence, auroc)
        return Difference(self.protocol, counts)

    def to_dict(self) -> dict[str, Any]:
        """Return the protocol, the method and the figures as plain values, ready for JSON."""
        fields = {"method": self.method, "transductive": self.transductive, "backend": self.backend}
        by_class = {} if self.by_class is None else {"by_class": self.by_class.to_dict()}
        return super().to_dict() | fields | by_class

    def _by_shot(self) -> dict[str, np.ndarray]:
        return super()._by_shot() | {"loss": self.loss}

    def _records(self) -> list[dict[str, Any]]:
        return [
            {"method": self.method, **record, "transductive": self.transductive}
            for record in super()._records()
        ]

    def _reports(self) -> list[Report]:
        losses = [*(f"{value:#.4g}".rstrip(".") for value in self.loss), ""]
        header, rows = self._table()
        rows = [[*row, loss] for row, loss in zip(rows, losses, strict=False)]
        method = "prototype classifier" if self.method == "none" else self.method
        title = [
            self.protocol.describe(),
            f"{method}{' (transductive)' * self.transductive}, {self.backend}",
        ]
        curve = Report(title, [*header, "loss"], rows, self._notes())
        return [curve, *([] if self.by_class is None else self.by_class._reports())]


class Difference(Curve):
    """One result minus another, episode by episode."""

    _quantity, _auroc_quantity = "paired gain (points)", "in AUROC"

    def at(self, shot: Shot) -> Gain:
        """Return the difference in accuracy and its paired interval over episodes, at one shot."""
        place = self.protocol.place_of(shot)
        return Gain(float(self.accuracy[place]), float(self.ci95[place]))

    def _reports(self) -> list[Report]:
        return [Report([self.protocol.describe()], *self._table("+"), self._notes())]


def _statistics(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of each row of [shots, episodes], and its interval."""
    count = values.shape[1]
    return values.mean(1), values.std(1) * (1.96 / math.sqrt(count - 1) if count > 1 else math.nan)


def _mean_and_interval(
    scores: np.ndarray, out_of: int | np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the interval of each row of scores / out_of."""
    count = scores.shape[1]
    if isinstance(out_of, np.ndarray):
        return _statistics(scores / out_of)
    # In integers, the variance has no cancellation and needs no copy of the scores.
    sums = scores.sum(1, dtype=np.int64)
    squares = np.einsum("se,se->s", scores, scores, dtype=np.int64)
    scatter = [count * int(q) - int(s) ** 2 for s, q in zip(sums, squares, strict=True)]
    factor = 1.96 / (count * out_of * math.sqrt(count - 1)) if count > 1 else math.nan
    return sums / (count * out_of), np.sqrt(np.array(scatter, np.float64)) * factor

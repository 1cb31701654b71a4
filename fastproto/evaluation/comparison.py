"""Several methods on the same episodes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Unpack

import numpy as np

from fastproto.data.arrays import Labels
from fastproto.data.inputs import Features
from fastproto.episodes.options import check_names, lists_options
from fastproto.evaluation.experiment import Experiment, Options, with_defaults
from fastproto.io.layouts import Path
from fastproto.methods.method import make_method
from fastproto.results.plots import plot_curves
from fastproto.results.report import Report, Tabular, percent
from fastproto.results.result import Result

WITH_BASE = ("none", "l2", "center", "center+l2", "pca", "est", "est+l2", "lda", "lda+l2")
WITHOUT_BASE = ("none", "l2", "episode-est+l2", "episode-lda+l2")


class Comparison(Tabular, Mapping[str, Result]):
    """Each method's result, by name. Any two can be subtracted for a paired difference."""

    def __init__(self, results: dict[str, Result]) -> None:
        self._results = results
        self._first = next(iter(results.values()))
        self.shots = self._first.shots

    def __getitem__(self, method: Any) -> Result:
        name = method if isinstance(method, str) else make_method(method).name
        if name not in self._results:
            raise KeyError(f"{name!r} was not compared; the methods are {list(self._results)}")
        return self._results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    @property
    def best(self) -> dict[int, str]:
        """The most accurate method at each shot."""
        return {k: names[0] for k, names in self.contenders.items()}

    @property
    def contenders(self) -> dict[int, list[str]]:
        """At each shot the best method, then those whose paired gap is within its interval."""
        return dict(zip(self.shots, self._leaders, strict=False))

    @cached_property
    def _leaders(self) -> list[list[str]]:
        """The contenders at each shot, and then on the average over shots."""
        gaps: dict[str, dict[str, np.ndarray]] = {}
        leaders = []
        for column, accuracies in enumerate(np.array([r.columns[0] for r in self.values()]).T):
            ranked = [list(self)[place] for place in np.argsort(-accuracies, kind="stable")]
            if ranked[0] not in gaps:
                gaps[ranked[0]] = {name: (self[ranked[0]] - self[name]).columns for name in self}
            figures = {name: gap[:, column] for name, gap in gaps[ranked[0]].items()}
            leaders.append([name for name in ranked if not figures[name][0] > figures[name][1]])
        return leaders

    def to_dict(self) -> dict[str, Any]:
        """Return the protocol, the winners at each shot and every result, ready for JSON."""
        contenders = list(self.contenders.values())
        return self._first.protocol.to_dict() | {
            "interval": self._first.interval,
            "best": [names[0] for names in contenders],
            "contenders": contenders,
            "methods": {name: result.to_dict() for name, result in self.items()},
        }

    def plot(self, path: Path | None = None, *, ax: Any = None) -> Any:
        """Draw every method's curve and interval, on `ax` if given; save and return the figure."""
        return plot_curves(self, "accuracy (%)", path, ax)

    def _records(self) -> list[dict[str, Any]]:
        leaders = self.contenders
        return [
            row
            | {
                "method": name,
                "best": name == leaders[row["shots"]][0],
                "contender": name in leaders[row["shots"]],
            }
            for name, result in self.items()
            for row in result._records()
        ]

    def _reports(self) -> list[Report]:
        count = len(self.shots) + (len(self.shots) > 1)
        leaders, is_narrow = self._leaders, count <= 4
        rows = []
        for name, result in self.items():
            marks = ["*" if name == each[0] else "~" if name in each else " " for each in leaders]
            figures = [percent(x, ci if is_narrow else math.nan) for x, ci in result.columns.T]
            rows.append([name, *map(str.__add__, figures[:count], marks)])
        notes = [f"* best; ~ not significantly worse, by the paired {self._first.interval_name}."]
        if not is_narrow and self._first.episodes > 1:
            widest = max(result.columns[1].max() for result in self.values())
            notes.append(f"Each figure's own interval is within ± {percent(widest)}.")
        remarks = (remark for result in self.values() for remark in result.remarks)
        header = [
            "method \\ shots",
            *(f"{k} " for k in self._first.protocol.shot_names()),
            "average ",
        ][: count + 1]
        title = [self._first.protocol.describe(), f"accuracy (%), {self._first.backend}"]
        return [Report(title, header, rows, [*notes, *dict.fromkeys(remarks)])]


@lists_options(Options)
def compare(
    features: Features,
    labels: Labels | None = None,
    *,
    methods: Iterable[Any] | None = None,
    by_class: bool = False,
    **options: Unpack[Options],
) -> Comparison:
    """Evaluate several methods on the same episodes. The other arguments are `evaluate`'s.

    Args:
        methods: names such as "est+l2" or "l2+logistic", transforms, heads, or (transform, head)
            pairs. The default is every transform if there is a base, or else those that need none.
    """
    check_names(compare, options)
    experiment = Experiment(features, labels, with_defaults(options, interval="fresh"), by_class)
    if methods is None:
        methods = WITH_BASE if experiment.base.exists else WITHOUT_BASE
    is_one = isinstance(methods, str) or not isinstance(methods, Iterable)
    given = [methods] if is_one else list(methods)
    if not given:
        raise ValueError("methods is empty")
    results: dict[str, Result] = {}
    for each, result in zip(given, experiment.run([*map(make_method, given)]), strict=True):
        name = each if isinstance(each, str) else result.method
        results[f"{name} #{len(results) + 1}" if name in results else name] = result
    return Comparison(results)

"""Several methods on the same episodes."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from fastproto.data.inputs import Banks
from fastproto.episodes.protocol import EPISODES, SEED, Request
from fastproto.episodes.source import Episodes
from fastproto.evaluation.bank_transforms import BankTransforms
from fastproto.evaluation.evaluate import make_protocol
from fastproto.evaluation.runner import Extras, score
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


def compare(
    features: Any,
    labels: Any = None,
    *,
    methods: Iterable[Any] | None = None,
    base: Any = None,
    shots: int | Iterable[int] | None = None,
    ways: int | Literal["all"] | None = None,
    queries: int | Literal["all"] | None = None,
    episodes: int = EPISODES,
    seed: int = SEED,
    split: str | None = None,
    device: str | torch.device | None = None,
    replay: Result | Episodes | None = None,
    query_pool: Any = None,
    groups: Any = None,
    min_shots: int | None = None,
    interval: Literal["fresh", "episodes"] = "fresh",
    by_class: bool = False,
) -> Comparison:
    """Evaluate several methods on the same episodes. The other arguments are `evaluate`'s.

    Args:
        methods: names such as "est+l2" or "l2+logistic", transforms, heads, or (transform, head)
            pairs. The default is every transform if there is a base, or else those that need none.
        interval: the paired interval by which the winners are marked.
    """
    extras = Extras.checked(interval, by_class)
    banks = Banks.of(features, labels, groups, query_pool, device)
    protocol = make_protocol(
        banks, replay, Request(shots, ways, queries, episodes, seed, split, min_shots)
    )
    transforms = BankTransforms(banks, protocol.source, base)
    if methods is None:
        methods = WITH_BASE if transforms.has_base else WITHOUT_BASE
    given = (
        [methods]
        if isinstance(methods, str) or not isinstance(methods, Iterable)
        else list(methods)
    )
    if not given:
        raise ValueError("methods is empty")
    parsed = [make_method(each) for each in given]
    # Fitting everything first finds a bad method before any time goes into episodes.
    fitted = [transforms.fit(method.transform) for method in parsed]
    results: dict[str, Result] = {}
    for each, method, (chain, note) in zip(given, parsed, fitted, strict=True):
        name = each if isinstance(each, str) else method.name
        if name in results:
            name = f"{name} #{len(results) + 1}"
        results[name] = score(transforms.apply(chain), protocol, method, note, extras)
    return Comparison(results)

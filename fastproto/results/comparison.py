"""Several results on the same episodes, and which of them win."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fastproto.episodes.design import Shot
from fastproto.io.layouts import Path
from fastproto.methods.method import MethodLike, make_method
from fastproto.results.markup import BEST, CLOSE, TRANSDUCTIVE
from fastproto.results.plots import plot_curves
from fastproto.results.report import Report, Tabular, percent
from fastproto.results.result import Curve, Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Figures = Callable[[Curve], np.ndarray]  # gives [2, columns]: the values, and their intervals


def _accuracy(curve: Curve) -> np.ndarray:
    return curve.columns


def _auroc(curve: Curve) -> np.ndarray:
    return np.array([curve.auroc, curve.auroc_ci95])


class Comparison(Tabular, Mapping[str, Result]):
    """Each method's result, by name. Any two can be subtracted for a paired difference.

    Attributes:
        unbalanced: the same methods under `dirichlet=2`, if any is transductive and the queries
            here are balanced; otherwise None.
        validation: the same methods on the validation classes, if `select_on` asked for them. They
            then decide which is `best`.
    """

    _label_names: tuple[str, ...] = ("method",)

    def __init__(self, results: Mapping[str, Result]) -> None:
        self._results = dict(results)
        self._first = next(iter(results.values()))
        self.protocol, self.shots = self._first.protocol, self._first.shots
        self.remarks: list[str] = []
        self.unbalanced: Comparison | None = None
        self.validation: Comparison | None = None

    def __getitem__(self, method: MethodLike) -> Result:
        name = method if isinstance(method, str) else make_method(method).name
        if name not in self._results:
            raise KeyError(f"{name!r} was not compared; the methods are {list(self._results)}")
        return self._results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    @property
    def best(self) -> dict[Shot, str]:
        """The most accurate method at each shot."""
        return {k: names[0] for k, names in self.contenders.items()}

    @property
    def contenders(self) -> dict[Shot, list[str]]:
        """At each shot the best method, then those whose paired gap is within its interval."""
        return dict(zip(self.shots, self._leaders, strict=False))

    @property
    def best_inductive(self) -> str | None:
        """The best method at the most shots, of those that a `FewShotClassifier` can deploy."""
        judge, column = self.validation or self, int(np.argmax(self.protocol.slots))
        names = [name for name, result in self.items() if not result.transductive]
        return max(names, key=lambda name: judge[name].accuracy[column], default=None)

    @cached_property
    def _leaders(self) -> list[list[str]]:
        """The contenders at each shot, and then on the average over shots."""
        return self._rank(_accuracy)

    def _rank(self, figures: Figures) -> list[list[str]]:
        names, gaps, leaders = list(self), {}, []
        for column, values in enumerate(
            np.array([figures(result)[0] for result in (self.validation or self).values()]).T
        ):
            best, *others = (names[place] for place in np.argsort(-values, kind="stable"))
            if best not in gaps:
                gaps[best] = {name: figures(self[best] - self[name]) for name in others}
            close = [name for name in others if not np.greater(*gaps[best][name][:, column])]
            leaders.append([best, *close])
        return leaders

    def to_dict(self) -> dict[str, Any]:
        """Return the protocol, the winners at each shot and every result, ready for JSON."""
        contenders = list(self.contenders.values())
        fields = self.protocol.to_dict() | {
            "interval": self._first.interval,
            "best": [names[0] for names in contenders],
            "contenders": contenders,
            "methods": {name: result.to_dict() for name, result in self.items()},
        }
        if self._first.auroc is not None:
            fields["best_auroc"] = [names[0] for names in self._rank(_auroc)]
        others = {"unbalanced": self.unbalanced, "validation": self.validation}
        return fields | {name: table.to_dict() for name, table in others.items() if table}

    def plot(self, path: Path | None = None, *, ax: "Axes | None" = None) -> "Figure":
        """Draw every method's curve and interval, on `ax` if given; save and return the figure."""
        return plot_curves(self, "accuracy (%)", path, ax)

    def _labels(self, name: str) -> Sequence[str]:
        """Return the cells that start a result's row, under `_label_names`."""
        return [name]

    def _records(self) -> list[dict[str, Any]]:
        records = []
        for name, result in self.items():
            labels = dict(zip(self._label_names, self._labels(name), strict=True))
            for column, row in enumerate(result._records()):
                leaders = self._leaders[column]
                record = labels | row | labels
                record |= {"best": name == leaders[0], "contender": name in leaders}
                for key, other in (
                    ("unbalanced", self.unbalanced),
                    ("validation", self.validation),
                ):
                    if other:
                        record[f"{key}_accuracy"] = float(other[name].accuracy[column])
                records.append(record)
        return records

    def _reports(self) -> list[Report]:
        first, results = self._first, self.values()
        columns = [f"{k}-shot" if k[0].isdigit() else k for k in self.protocol.shot_names()]
        with_average = columns + ["average"] * (len(columns) > 1)
        table = self._table(with_average, _accuracy, self._leaders, first.interval_name)
        used = dict.fromkeys(result.backend for result in results)
        backends = "; ".join(x for x in used if not any(y.endswith(f" {x}") for y in used))
        remarks = dict.fromkeys(remark for result in results for remark in result.remarks)
        title = [self.protocol.describe(), f"accuracy (%), {backends}"]
        reports = [table._replace(title=title, notes=[*table.notes, *remarks, *self.remarks])]
        if first.auroc is not None:
            table = self._table(columns, _auroc, self._rank(_auroc), "95% interval over episodes")
            reports.append(table._replace(title=["AUROC (%) of telling outliers from the rest"]))
        if self.unbalanced:
            table = self.unbalanced._reports()[0]
            warning = "With unbalanced queries, on which transductive methods can fall far behind"
            reports.append(table._replace(title=[warning, *table.title]))
        return reports

    def _table(
        self, columns: list[str], figures: Figures, leaders: list[list[str]], interval: str
    ) -> Report:
        labels, is_narrow = len(self._label_names), len(columns) <= 5
        rows, marks, notes = [], {}, []
        for row, (name, result) in enumerate(self.items()):
            values = figures(result).T[: len(columns)]
            cells = [percent(x, ci if is_narrow else math.nan) for x, ci in values]
            rows.append([*self._labels(name), *cells])
            for column, names in enumerate(leaders[: len(columns)], labels):
                if name in names:
                    marks[row, column] = BEST if name == names[0] else CLOSE
            if result.transductive:
                marks[row, labels - 1] = TRANSDUCTIVE
        if TRANSDUCTIVE in marks.values():
            notes.append(f"{TRANSDUCTIVE} is transductive: it sees all of an episode's queries.")
        if not is_narrow and self._first.episodes > 1:
            widest = max(figures(result)[1].max() for result in self.values())
            notes.append(f"Each figure's own interval is within ± {percent(widest)}.")
        legend = {
            BEST: "chosen on the validation classes" if self.validation else "best",
            CLOSE: f"not significantly worse, by the paired {interval}",
        }
        return Report([], [*self._label_names, *columns], rows, notes, marks, legend, labels)


class ModelComparison(Comparison):
    """What `compare_models` returns: a comparison whose results are called "model: method".

    `table[model, method]` is one result too, and `table[model]` that model's own `Comparison`.
    """

    _label_names = ("model", "method")

    def __init__(self, models: Mapping[str, Mapping[str, Result]]) -> None:
        self.models = {model: Comparison(results) for model, results in models.items()}
        self._pairs = {f"{a}: {b}": (a, b) for a, results in models.items() for b in results}
        super().__init__({name: models[a][b] for name, (a, b) in self._pairs.items()})

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple) and len(key) == 2 and key[0] in self.models:
            return self.models[key[0]][key[1]]
        if key in self.models and key not in self._results:
            return self.models[key]
        return super().__getitem__(key)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"models": list(self.models)}

    def _labels(self, name: str) -> Sequence[str]:
        return self._pairs[name]

    def _reports(self) -> list[Report]:
        """Lead with models by methods, on the average over shots."""
        table, *others = super()._reports()
        methods, last = list(next(iter(self.models.values()))), len(table.header) - 1
        if len(methods) == 1:
            return [table, *others]
        rows, marks = [[model] for model in self.models], {}
        for place, result in enumerate(self.values()):
            row, column = divmod(place, len(methods))
            rows[row].append(percent(*result.columns[:, -1]))
            if mark := table.marks.get((place, last)):
                marks[row, column + 1] = mark
            if result.transductive:
                marks[-1, column + 1] = TRANSDUCTIVE
        grid = table._replace(header=["model", *methods], rows=rows, marks=marks, labels=1)
        if len(self.shots) == 1:
            title = [*table.title[:-1], f"{table.header[-1]} {table.title[-1]}"]
            return [grid._replace(title=title), *others]
        shots = ", ".join(self.protocol.shot_names())
        title = [*table.title[:-1], f"accuracy (%), averaged over the shots {shots}"]
        notes = [note for note in table.notes if note.startswith(TRANSDUCTIVE)]
        return [grid._replace(title=title, notes=notes), table, *others]

"""What a study returns, and the cells of its tables."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from statistics import fmean, stdev
from typing import Any

from fastproto.results.report import Printable, Report, percent
from fastproto.training.recipe import Recipe
from fastproto.training.studies.lab import Lab, Scores, run_name


class Study(Printable):
    """What `reproduce` returns. It prints as its tables.

    Attributes:
        scores: {run name: [the figures of each seed's network]}.
        recipes: {run name: its recipe}.
    """

    def __init__(self, lab: Lab, scores: dict[Recipe, list[Scores]], tables: list[Report]) -> None:
        self.data, self.seeds, self.tables = lab.images.name, lab.seeds, tables
        self.recipes = {run_name(recipe): recipe for recipe in scores}
        self.scores = {run_name(recipe): figures for recipe, figures in scores.items()}

    def to_dict(self) -> dict[str, Any]:
        """Return every run's recipe and figures as plain values, ready for JSON."""
        runs = {}
        for name, recipe in self.recipes.items():
            settings = {field: value for field, value in asdict(recipe).items() if field != "seed"}
            runs[name] = {"recipe": settings, "scores": self.scores[name]}
        return {"data": self.data, "seeds": list(self.seeds), "runs": runs}

    def _reports(self) -> Sequence[Report]:
        return self.tables


def heading(lab: Lab, authors: str, protocol: dict[str, Any]) -> list[str]:
    return [
        f"{authors} on {lab.images.name or 'your images'}, {lab.images.describe_classes()}",
        f"Accuracy (%) on {protocol['episodes']:,} {protocol['ways']}-way, "
        f"{protocol['queries']}-query test episodes",
    ]


def footnotes(lab: Lab, recipes: Iterable[Recipe]) -> list[str]:
    spread = (
        f"Figures are means over {len(lab.seeds)} seeds, and ± is their standard deviation."
        if len(lab.seeds) > 1
        else "± is the 95% interval over episodes, for one trained network."
    )
    return [spread, *(recipe.describe() for recipe in recipes)]


def accuracy_cell(results: list[dict[str, Any]], place: int | None = None) -> str:
    """Return the seeds' accuracy with its spread, at the shot in `place` or averaged over shots."""
    points = [
        (r["average"], r["average_ci95"])
        if place is None
        else (r["accuracy"][place], r["ci95"][place])
        for r in results
    ]
    values = [value for value, _ in points]
    return percent(fmean(values), stdev(values) if len(values) > 1 else points[0][1])


def published_cell(figures: Iterable[float | None]) -> str:
    return " / ".join("-" if figure is None else f"{figure:.2f}" for figure in figures)

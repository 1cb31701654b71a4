"""Cao, Law and Fidler: how the training shot shapes the features, and what EST recovers."""

from itertools import product, starmap
from statistics import fmean, median_low
from typing import Any

from fastproto.data.bank import FeatureBank
from fastproto.data.stats import class_stats
from fastproto.embedding.datasets import conventions_of
from fastproto.episodes.sizes import fit_defaults
from fastproto.evaluation.comparison import compare
from fastproto.evaluation.theory import intrinsic_dim, variance_ratio
from fastproto.methods.method import MethodLike
from fastproto.results.report import Report, percent
from fastproto.training.defaults import class_sizes
from fastproto.training.recipe import Recipe, describe_shots
from fastproto.training.studies.lab import Lab, Scores
from fastproto.training.studies.published import CAO
from fastproto.training.studies.tables import (
    Study,
    accuracy_cell,
    footnotes,
    heading,
    published_cell,
)
from fastproto.transforms import EST

TRANSFORMS = ("none", "pca", "est")
DIMS, RHOS = (10, 20, 30, 40, 60, 120, 240), (0.0, 0.001, 0.01, 0.1, 1.0)


def run_study(lab: Lab, shots: tuple[int, ...] | None) -> Study:
    usual = conventions_of(lab.images)
    if shots is None:
        smallest, queries = class_sizes(lab.images, "train")[0][0], lab.options.get("queries")
        most, _ = fit_defaults(smallest, usual.test_shots, usual.queries, queries=queries)
        shots = tuple({1, min(5, most), most})
    # The ablation and the sweep use the training shot that the paper settles on.
    chosen = usual.shots if usual.shots in shots else median_low(shots)
    schedules = [*sorted(shots), range(min(shots), max(shots) + 1)]
    recipes = [*(lab.recipe(shots=k) for k in schedules), lab.recipe(shots=chosen, backbone="fc60")]
    test_shots = range(1, usual.test_shots + 1)
    protocol = lab.protocol("test", test_shots)
    sweep = lab.protocol("val", test_shots) if len(lab.images.rows("val")) else None

    swept, scores = lab.recipe(shots=chosen), {}
    for recipe in dict.fromkeys(recipes):
        settings = {"protocol": protocol, "sweep": sweep if recipe == swept else None}
        scores[recipe] = lab.scores(recipe, cao, **settings)
    tables = [_accuracy_table(lab, protocol, scores), _geometry_table(scores, sweep is not None)]
    if sweep is not None:
        tables.append(_sweep_table(swept, scores[swept]))
    return Study(lab, scores, tables)


def cao(bank: FeatureBank, protocol: dict[str, Any], sweep: dict[str, Any] | None) -> Scores:
    table = compare(bank, methods=TRANSFORMS, interval="episodes", **protocol)
    base = bank.select("train")
    stats = class_stats(base)
    scores: Scores = {name: table[name].to_dict() for name in TRANSFORMS}
    scores |= {"variance_ratio": variance_ratio(stats), "intrinsic_dim": intrinsic_dim(stats)}
    if sweep is not None:
        most = min(bank.dim, len(base.classes) - 1)  # directions that tell the classes apart
        grid = list(product(sorted({min(dim, most) for dim in DIMS}), RHOS))
        methods: list[MethodLike] = ["none", *starmap(EST, grid)]
        plain, *results = compare(bank, methods=methods, interval="episodes", **sweep).values()
        scores["unswept"] = plain.average
        scores["sweep"] = [
            {"dim": dim, "rho": rho, "average": result.average}
            for (dim, rho), result in zip(grid, results, strict=True)
        ]
    return scores


def _trained_with(recipe: Recipe) -> str:
    assert recipe.shots is not None
    return describe_shots(recipe.shots) + (", FC-60" if recipe.backbone == "fc60" else "")


def _accuracy_table(
    lab: Lab, protocol: dict[str, Any], scores: dict[Recipe, list[Scores]]
) -> Report:
    shots, rows = protocol["shots"], []
    for recipe, seeds in scores.items():
        published = CAO.get((lab.images.name, recipe.backbone), {})
        for name in ("none",) if recipe.backbone == "fc60" else TRANSFORMS:
            results = [figures[name] for figures in seeds]
            curve = map(fmean, zip(*(result["accuracy"] for result in results), strict=True))
            theirs = published_cell(published.get((_trained_with(recipe), name), ()))
            average = accuracy_cell(results)
            rows.append([_trained_with(recipe), name, *map(percent, curve), average, theirs])
    header = ["training shots", "transform", *(f"{k}-shot" for k in shots), "average"]
    if any(row[-1] for row in rows):
        marks = [str(k) for k in (1, 5, 10) if k <= conventions_of(lab.images).test_shots]
        header.append(f"published {' / '.join(marks)} / average")
    title, notes = heading(lab, "Cao, Law and Fidler's study", protocol), footnotes(lab, scores)
    return Report(title, header, [row[: len(header)] for row in rows], notes)


def _geometry_table(scores: dict[Recipe, list[Scores]], swept: bool) -> Report:
    rows = [
        [
            _trained_with(recipe),
            f"{fmean(figures['variance_ratio'] for figures in seeds):.3f}",
            f"{fmean(figures['intrinsic_dim'] for figures in seeds):.4g}",
        ]
        for recipe, seeds in scores.items()
    ]
    header = ["training shots", "variance ratio", "intrinsic dimension"]
    notes = [] if swept else ["There are no validation classes, so EST's d and ρ were not swept."]
    return Report(["The features of the training classes"], header, rows, notes)


def _sweep_table(recipe: Recipe, seeds: list[Scores]) -> Report:
    rows: dict[int, list[str]] = {}
    for points in zip(*(figures["sweep"] for figures in seeds), strict=True):
        row = rows.setdefault(points[0]["dim"], [str(points[0]["dim"])])
        row.append(percent(fmean(point["average"] for point in points)))
    title = [
        f"EST on the {_trained_with(recipe)}-shot network: "
        "accuracy (%) on the validation classes, averaged over the test shots"
    ]
    plain = f"With no transform: {percent(fmean(figures['unswept'] for figures in seeds))}."
    return Report(title, ["d", *(f"ρ = {rho:g}" for rho in RHOS)], list(rows.values()), [plain])

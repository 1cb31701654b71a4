"""Hou and Sato: prototypes of pre-trained features, against trained heads and ProtoNet."""

from typing import Any

from fastproto.data.bank import FeatureBank
from fastproto.evaluation.comparison import compare
from fastproto.results.report import Report
from fastproto.training.defaults import BATCH_OPTIONS, EPISODIC_OPTIONS
from fastproto.training.recipe import Recipe, describe_shots
from fastproto.training.studies.lab import Lab, Scores
from fastproto.training.studies.published import HOU_SATO, HOU_SATO_SETS
from fastproto.training.studies.tables import (
    Study,
    accuracy_cell,
    footnotes,
    heading,
    published_cell,
)

TRANSFORMS = ("none", "l2", "center+l2", "est", "est+l2", "lda", "lda+l2")
# The schedule is counted in episodes, so the Baselines keep their own.
_PROTONET_OPTIONS = (*EPISODIC_OPTIONS, "halve_every", "validate_every")


def run_study(lab: Lab, shots: tuple[int, ...] | None) -> Study:
    protocol = lab.protocol("test", (1, 5))
    recipes = [lab.recipe(BATCH_OPTIONS, shots=k) for k in shots or protocol["shots"]]
    recipes += [lab.recipe(_PROTONET_OPTIONS, method=name) for name in ("baseline", "baseline++")]
    scores = {
        recipe: lab.scores(recipe, hou_sato, protocol=protocol, methods=_classifiers(recipe))
        for recipe in recipes
    }
    return Study(lab, scores, [_table(lab, protocol, scores)])


def hou_sato(bank: FeatureBank, protocol: dict[str, Any], methods: list[str]) -> Scores:
    table = compare(bank, methods=methods, interval="episodes", **protocol)
    return {name: table[name].to_dict() for name in methods}


def _classifiers(recipe: Recipe) -> list[str]:
    """A Baseline's trained head has the method's own name."""
    return ["none"] if recipe.shots else [recipe.method, *TRANSFORMS]


def _table(lab: Lab, protocol: dict[str, Any], scores: dict[Recipe, list[Scores]]) -> Report:
    shots, data, rows = protocol["shots"], lab.images.name, []
    header = ["training", "classifier", *(f"{k}-shot" for k in shots)]
    if data in HOU_SATO_SETS:
        header.append("published, ResNet-18")
    for recipe, seeds in scores.items():
        training = recipe.method + (
            f", {describe_shots(recipe.shots)}-shot" if recipe.shots else ""
        )
        for name in _classifiers(recipe):
            results = [figures[name] for figures in seeds]
            label = {recipe.method: "trained head", "none": "prototypes"}.get(name, name)
            rows.append([training, label, *(accuracy_cell(results, i) for i in range(len(shots)))])
            if data in HOU_SATO_SETS:
                first = 2 * HOU_SATO_SETS.index(data)
                rows[-1].append(published_cell(HOU_SATO[recipe.method, name][first : first + 2]))
    title = heading(lab, "Hou and Sato's study", protocol)
    return Report(title, header, rows, footnotes(lab, scores))

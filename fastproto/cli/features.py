"""fastproto evaluate, compare and diagnose"""

import json
import platform
import re
from pathlib import Path
from typing import Any, NamedTuple

import typer

from fastproto.cli import options as o
from fastproto.cli.common import check_outputs
from fastproto.cli.devices import run_on_device
from fastproto.cli.file_options import file_options
from fastproto.cli.inputs import Inputs
from fastproto.utils.progress import showing_progress


class Outputs(NamedTuple):
    as_json: bool
    csv: Path | None
    plot: Path | None
    plot_confusion: Path | None


class Answer(NamedTuple):
    usual: Any  # what the Python call returns for these options
    all_classes: Any = None  # the same with all the classes at once, which then leads
    remark: str | None = None
    left_names_out: bool = False  # the file has class embeddings, which were not asked for


@file_options()
@o.with_shared_options
def evaluate(
    file: o.File,
    transform: o.Transform = None,
    head: o.Head = "prototype",
    class_embeddings: o.ClassEmbeddings = False,
    by_class: o.ByClass = False,
    plot_confusion: o.PlotConfusion = None,
    **options: Any,
) -> None:
    """Show how accuracy grows with the number of labelled rows a class."""
    options |= {"transform": transform, "head": head, "class_embeddings": class_embeddings}
    options |= {"by_class": by_class or plot_confusion is not None}
    _run("evaluate", [file], options | {"plot_confusion": plot_confusion})


@file_options()
@o.with_shared_options
def compare(
    files: o.Files,
    methods: o.Methods = None,
    class_embeddings: o.ClassEmbeddings = False,
    select_on: o.SelectOn = None,
    **options: Any,
) -> None:
    """Find which method, or which of several models, suits the data, on shared episodes."""
    names = methods and re.split(r"\s*,\s*(?![^()]*\))", methods)
    options |= {"methods": names, "class_embeddings": class_embeddings, "select_on": select_on}
    _run("compare" if len(files) == 1 else "compare_models", files, options)


@file_options()
@o.with_shared_options
def diagnose(file: o.File, transform: o.Transform = None, **options: Any) -> None:
    """Set the papers' diagnostics and bounds beside the measured accuracy."""
    _run("diagnose", [file], options | {"transform": transform})


def _run(call: str, files: list[Path], options: dict[str, Any]) -> None:
    inputs = Inputs(files, *(options.pop(name) for name in Inputs._fields[1:]))
    outputs = Outputs(*(options.pop(name, None) for name in Outputs._fields))
    check_outputs(inputs.paths(), *outputs[1:])
    options = {k: value for k, value in o.parse_protocol(options).items() if value is not None}
    import fastproto
    from fastproto.results.plots import picture_format
    from fastproto.utils.distributed import join_torchrun, on_first_rank

    for picture in filter(None, (outputs.plot, outputs.plot_confusion)):
        picture_format(picture)

    def job(device: Any) -> tuple[Answer, str]:
        join_torchrun(device)
        with showing_progress(f"reading {files[0].name}"), fastproto.spread():
            banks, about = inputs.load()
            return _answer(call, banks | options | {"device": device}), about

    answer, about = run_on_device(options.get("device"), job)
    deploy = None
    if call.startswith("compare"):
        table = answer.all_classes or answer.usual
        prior = options["class_embeddings"] or (False if answer.left_names_out else None)
        deploy = inputs.fit_command(table, prior)
    on_first_rank(lambda: _show(answer, about, deploy, outputs))


def _answer(call: str, options: dict[str, Any]) -> Answer:
    import fastproto
    from fastproto.cli.all_classes import options_for_all_classes

    usual = getattr(fastproto, call)(**options)
    if call == "diagnose":
        return Answer(usual)
    features, remark = options["features"], None
    bank = next(iter(features.values())) if isinstance(features, dict) else features
    if left_out := bank.class_embeddings is not None and not options["class_embeddings"]:
        remark = "The file also has the class names' embeddings, which --class-embeddings adds."
    whole = options_for_all_classes(bank, options, usual)
    try:
        return Answer(usual, whole and getattr(fastproto, call)(**whole), remark, left_out)
    except ValueError as error:
        remark = f"All the classes could not be tested at once: {error}."
        return Answer(usual, None, remark, left_out)


def _show(answer: Answer, about: str, deploy: str | None, outputs: Outputs) -> None:
    from fastproto.cli.all_classes import joined_records
    from fastproto.results.report import write_csv

    usual, whole, remark, _ = answer
    if outputs.as_json:
        fields = {"all_classes": whole and whole.to_dict(), "deploy": deploy, "remark": remark}
        fields = {name: value for name, value in fields.items() if value}
        fields |= {"input": about, "versions": _versions()}
        typer.echo(json.dumps(usual.to_dict() | fields, indent=2))
    else:
        ending = deploy and f"To deploy the best at the most shots:\n{deploy}"
        _print(about, *_tables(answer), remark, ending)
    if outputs.csv is not None:
        write_csv(outputs.csv, joined_records(whole, usual) if whole else usual._records())
    if outputs.plot is not None:
        (whole or usual).plot(outputs.plot)
    if outputs.plot_confusion is not None:
        (whole or usual).by_class.plot(outputs.plot_confusion)


def _tables(answer: Answer) -> list[str]:
    from fastproto.cli.all_classes import side_by_side
    from fastproto.results.result import Result

    usual, whole, *_ = answer
    if isinstance(whole, Result):
        return [report.text() for report in side_by_side(whole, usual)]
    return [str(table) for table in (whole, usual) if table is not None]


def _print(*paragraphs: str | None) -> None:
    from rich.console import Console
    from rich.text import Text

    text = Text("\n\n".join(filter(None, paragraphs)))
    text.highlight_regex(r"\d[\d.]*( ± [\d.]+)?\*", "bold green")
    Console(soft_wrap=True).print(text)


def _versions() -> dict[str, str]:
    import numpy
    import torch

    import fastproto

    versions = {module.__name__: module.__version__ for module in (fastproto, torch, numpy)}
    return versions | {"python": platform.python_version()}

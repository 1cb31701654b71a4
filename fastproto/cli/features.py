"""fastproto evaluate, compare and diagnose"""

import json
import platform
import re
from pathlib import Path
from typing import Any

import typer

from fastproto.cli import options as o
from fastproto.cli.common import check_outputs, describe, file_layout
from fastproto.utils.progress import showing_progress

_INPUTS = (
    "file",
    "labels",
    "groups",
    "base",
    "base_labels",
    "query_pool",
    "query_labels",
    "query_groups",
)


@o.with_shared_options
def evaluate(
    file: o.File,
    transform: o.Transform = None,
    head: o.Head = "prototype",
    by_class: o.ByClass = False,
    plot_confusion: o.PlotConfusion = None,
    **options: Any,
) -> None:
    """Show how accuracy grows with the number of labelled rows a class."""
    options |= {"by_class": by_class or plot_confusion is not None, "head": head}
    _run("evaluate", file=file, transform=transform, plot_confusion=plot_confusion, **options)


@o.with_shared_options
def compare(file: o.File, methods: o.Methods = None, **options: Any) -> None:
    """Find which method suits the embeddings, on shared episodes."""
    names = methods and re.split(r"\s*,\s*(?![^()]*\))", methods)
    _run("compare", file=file, methods=names, **options)


@o.with_shared_options
def diagnose(file: o.File, transform: o.Transform = None, **options: Any) -> None:
    """Set the papers' diagnostics and bounds beside the measured accuracy."""
    _run("diagnose", file=file, transform=transform, **options)


def _run(
    call: str,
    as_json: bool,
    csv: Path | None,
    plot: Path | None,
    plot_confusion: Path | None = None,
    **options: Any,
) -> None:
    files = {name: options.pop(name, None) for name in _INPUTS}
    check_outputs(list(files.values()), csv, plot, plot_confusion)
    for picture in filter(None, (plot, plot_confusion)):
        _check_picture(picture)
    layout = file_layout(*map(options.pop, ("label_column", "feature_columns", "decimal")))
    min_rows = options.pop("min_rows")
    options = o.parse_protocol(options)
    import fastproto
    from fastproto.utils.distributed import choose_device, join_torchrun, on_first_rank

    options["device"] = choose_device(options["device"])
    join_torchrun(options["device"])
    with showing_progress(f"reading {files['file'].name}"), fastproto.spread():
        banks, about = _load(files, layout, min_rows)
        given = {name: value for name, value in options.items() if value is not None}
        outcome = getattr(fastproto, call)(**banks, **given)

    def show() -> None:
        _print(outcome, about, as_json)
        if csv is not None:
            outcome.to_csv(csv)
        if plot is not None:
            outcome.plot(plot)
        if plot_confusion is not None:
            outcome.by_class.plot(plot_confusion)

    on_first_rank(show)


def _load(
    files: dict[str, Any], layout: dict[str, Any], min_rows: int | None
) -> tuple[dict[str, Any], str]:
    """Return the banks, as the call's arguments, and a line on each of those that are tested."""
    from fastproto.data.inputs import load, names_column

    whole = load(files["file"], files["labels"], groups=files["groups"], **layout)
    banks = {"features": whole if min_rows is None else whole.drop_small_classes(min_rows)}
    about = describe(files["file"], banks["features"])
    if dropped := len(whole.classes) - len(banks["features"].classes):
        about += f"; small classes left out: {dropped}"
    if files["base"] is not None:
        banks["base"] = load(files["base"], files["base_labels"], **layout)
    if files["query_pool"] is not None:
        groups = files["query_groups"] or (
            files["groups"] if names_column(files["groups"]) else None
        )
        banks["query_pool"] = load(
            files["query_pool"], files["query_labels"], groups=groups, **layout
        )
        about += f"\n{describe(files['query_pool'], banks['query_pool'])}"
    elif files["query_labels"] or files["query_groups"]:
        raise ValueError(
            "--query-labels and --query-groups describe --query-pool, which is missing"
        )
    return banks, about


def _print(outcome: Any, about: str, as_json: bool) -> None:
    if as_json:
        typer.echo(
            json.dumps(outcome.to_dict() | {"input": about, "versions": _versions()}, indent=2)
        )
        return
    from rich.console import Console
    from rich.text import Text

    table = Text(f"{about}\n\n{outcome}")
    table.highlight_regex(r"\d[\d.]*( ± [\d.]+)?\*", "bold green")
    Console(soft_wrap=True).print(table)


def _check_picture(path: Path) -> None:
    from fastproto.io.limits import optional

    kinds = optional(
        "matplotlib.backend_bases", "--plot"
    ).FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in kinds:
        raise ValueError(f"--plot takes a file that ends in .png, .svg or .pdf, not {path}")


def _versions() -> dict[str, str]:
    import numpy
    import torch

    import fastproto

    versions = {module.__name__: module.__version__ for module in (fastproto, torch, numpy)}
    return versions | {"python": platform.python_version()}

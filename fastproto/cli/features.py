"""fastproto evaluate, compare and diagnose"""

import json
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fastproto.cli.common import option, parse_shots
from fastproto.progress import watched_by

EPISODES, FILE, OUTPUT = "Episodes", "Reading the file", "Output"
_SYNTAX = "none, l2, center, pca, est, lda, episode-est or episode-lda, joined by +"

File = Annotated[
    Path,
    Argument(help="Embeddings: .csv, .tsv, .parquet, .npz, .npy, .pt, .safetensors, .h5 or .pkl."),
]
Transform = Annotated[str | None, option(f"{_SYNTAX}.")]
Head = Annotated[str, Option(help="prototype, baseline, baseline++, ridge or logistic.")]
Methods = Annotated[
    str | None, option("Such as none,est+l2,l2+logistic; by default, the transforms.")
]
Base = Annotated[
    Path | None, option("Other classes to fit transforms on; by default, the file's train classes.")
]
Shots = Annotated[
    str | None, option("Labelled rows a class: 5, 1-10 (default) or 1,5,10.", EPISODES)
]
Ways = Annotated[
    str | None, option("Classes an episode, or all; 5 by default, and 2 to diagnose.", EPISODES)
]
Queries = Annotated[int | None, option("Test rows a class; 15 by default.", EPISODES)]
Episodes = Annotated[int, Option(help="How many to draw.", rich_help_panel=EPISODES)]
Seed = Annotated[
    int, Option(help="Gives the same episodes on any device.", rich_help_panel=EPISODES)
]
Split = Annotated[
    str | None, option("train, val, test or all; test if the file has a split.", EPISODES)
]
MinRows = Annotated[
    int | None, option("Leave out the classes with fewer rows than this.", EPISODES)
]
Labels = Annotated[Path | None, option("The labels, if they are in a second file.", FILE)]
BaseLabels = Annotated[Path | None, option("The same for --base.", FILE)]
LabelColumn = Annotated[str | None, option("The column or array of labels.", FILE)]
FeatureColumns = Annotated[str | None, option("Names or patterns, such as emb_* or a,b,c.", FILE)]
Decimal = Annotated[str | None, option("A CSV file's decimal mark: . or ,", FILE)]
AsJson = Annotated[
    bool, Option("--json", help="Print JSON in place of the table.", rich_help_panel=OUTPUT)
]
Csv = Annotated[Path | None, option("Also write the figures to this CSV file.", OUTPUT)]
Plot = Annotated[Path | None, option("Also draw them in this .png, .svg or .pdf file.", OUTPUT)]
Device = Annotated[str | None, option("The default is a GPU if there is one.")]


def evaluate(
    file: File, transform: Transform = None,
    head: Head = "prototype",
    base: Base = None, shots: Shots = None, ways: Ways = None, queries: Queries = None,
    episodes: Episodes = 10_000, seed: Seed = 0, split: Split = None, min_rows: MinRows = None,
    labels: Labels = None, base_labels: BaseLabels = None, label_column: LabelColumn = None,
    feature_columns: FeatureColumns = None, decimal: Decimal = None, as_json: AsJson = False,
    csv: Csv = None, plot: Plot = None, device: Device = None,
) -> None:  # fmt: skip
    """Show how accuracy grows with the number of labelled rows a class."""
    _run("evaluate", **locals())


def compare(
    file: File,
    methods: Methods = None,
    base: Base = None, shots: Shots = None, ways: Ways = None, queries: Queries = None,
    episodes: Episodes = 10_000, seed: Seed = 0, split: Split = None, min_rows: MinRows = None,
    labels: Labels = None, base_labels: BaseLabels = None, label_column: LabelColumn = None,
    feature_columns: FeatureColumns = None, decimal: Decimal = None, as_json: AsJson = False,
    csv: Csv = None, plot: Plot = None, device: Device = None,
) -> None:  # fmt: skip
    """Find which method suits the embeddings, on shared episodes."""
    _run(
        "compare", **{**locals(), "methods": methods and re.split(r"\s*,\s*(?![^()]*\))", methods)}
    )


def diagnose(
    file: File, transform: Transform = None,
    base: Base = None, shots: Shots = None, ways: Ways = None, queries: Queries = None,
    episodes: Episodes = 10_000, seed: Seed = 0, split: Split = None, min_rows: MinRows = None,
    labels: Labels = None, base_labels: BaseLabels = None, label_column: LabelColumn = None,
    feature_columns: FeatureColumns = None, decimal: Decimal = None, as_json: AsJson = False,
    csv: Csv = None, plot: Plot = None, device: Device = None,
) -> None:  # fmt: skip
    """Set the papers' diagnostics and bounds beside the measured accuracy."""
    _run("diagnose", **locals())


def _run(call: str, as_json: bool, csv: Path | None, plot: Path | None, **options: Any) -> None:
    inputs = [options[name] for name in ("file", "base", "labels", "base_labels") if options[name]]
    _check_outputs(inputs, csv, plot)
    options["shots"] = parse_shots(options["shots"])
    if (ways := options.pop("ways")) is not None:
        options["ways"] = int(ways) if ways.lstrip("-").isdecimal() else ways
    import fastproto
    from fastproto.training.hardware import choose_device, join_torchrun, on_first_rank

    options["device"] = choose_device(options["device"])
    join_torchrun(options["device"])
    columns = options.pop("feature_columns")
    layout = {name: options.pop(name) for name in ("label_column", "decimal")}
    layout["feature_columns"] = columns and [name.strip() for name in columns.split(",")]
    file, min_rows, base_labels = (
        options.pop("file"),
        options.pop("min_rows"),
        options.pop("base_labels"),
    )
    with _progress(f"reading {file.name}"), fastproto.spread():
        whole = fastproto.load(file, options.pop("labels"), **layout)
        bank = whole if min_rows is None else whole.drop_small_classes(min_rows)
        if options["base"] is not None:
            options["base"] = fastproto.load(options["base"], base_labels, **layout)
        outcome = getattr(fastproto, call)(bank, **options)

    dropped = len(whole.classes) - len(bank.classes)
    about = (
        f"{file.name}: {len(bank):,} rows of {bank.dim:,} features in {len(bank.classes):,} classes"
    )
    about = "; ".join(
        filter(None, [about, whole.note, f"small classes left out: {dropped}" * (dropped > 0)])
    )
    on_first_rank(lambda: _show(outcome, about, as_json, csv, plot))


def _show(outcome: Any, about: str, as_json: bool, csv: Path | None, plot: Path | None) -> None:
    if as_json:
        typer.echo(
            json.dumps(outcome.to_dict() | {"input": about, "versions": _versions()}, indent=2)
        )
    else:
        from rich.console import Console
        from rich.text import Text

        table = Text(f"{about}\n\n{outcome}")
        table.highlight_regex(r"\d[\d.]*( ± [\d.]+)?\*", "bold green")
        Console(soft_wrap=True).print(table)
    if csv is not None:
        outcome.to_csv(csv)
    if plot is not None:
        outcome.plot(plot)


def _check_outputs(inputs: list[Path], csv: Path | None, plot: Path | None) -> None:
    """Refuse, before any work, what would fail at the end or destroy an input."""
    for path in filter(None, (csv, plot)):
        if not path.parent.is_dir():
            raise FileNotFoundError(f"{path} cannot be written: there is no folder {path.parent}")
        if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
            raise ValueError(f"{path} is an input, and would be overwritten")
    if plot is not None:
        from fastproto.io.limits import optional

        kinds = optional(
            "matplotlib.backend_bases", "--plot"
        ).FigureCanvasBase.get_supported_filetypes()
        if plot.suffix[1:].lower() not in kinds:
            raise ValueError(f"--plot takes a file that ends in .png, .svg or .pdf, not {plot}")


@contextmanager
def _progress(first: str) -> Iterator[None]:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    name = progress.TextColumn("{task.description}", markup=False)
    columns = (
        name,
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(first, total=None)
        with watched_by(
            lambda work, done, total: bar.update(
                task, description=work, completed=min(done, total - 1), total=total
            )
        ):
            yield


def _versions() -> dict[str, str]:
    import numpy
    import torch

    import fastproto

    versions = {module.__name__: module.__version__ for module in (fastproto, torch, numpy)}
    return versions | {"python": platform.python_version()}

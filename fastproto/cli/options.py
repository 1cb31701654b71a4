"""The options of the commands that read embeddings."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from fastproto.cli.common import option, parse_shots
from fastproto.cli.file_options import FILE, FORMATS
from fastproto.episodes.options import ProtocolOptions, keyword, options_of

EPISODES, OUTPUT = "Episodes", "Output"

File = Annotated[Path, Argument(help=f"Embeddings: {FORMATS}.")]
Files = Annotated[
    list[Path], Argument(help=f"Embeddings of the same rows, a file for each model: {FORMATS}.")
]
Transform = Annotated[
    str | None,
    option(
        "l2, center, whiten, pca, est, lda, episode-whiten, episode-est, episode-lda; join by +."
    ),
]
Head = Annotated[
    str,
    Option(
        help="prototype, auto, ridge, logistic, kernel, knn, matching, baseline or baseline++; or, "
        "transductive: soft-kmeans, bd-cspn, laplacian-shot, tim, alpha-tim, pt-map or oslo."
    ),
]
Methods = Annotated[
    str | None, option("Such as none,est+l2,l2+logistic; by default auto, logistic and transforms.")
]
ClassEmbeddings = Annotated[
    bool, Option("--class-embeddings", help="Use the file's embeddings of the class names too.")
]
SelectOn = Annotated[
    str | None, option("val chooses the best on the validation classes, and reports the test ones.")
]
Base = Annotated[
    Path | None, option("Other classes to fit transforms on; by default, the file's train classes.")
]
QueryPool = Annotated[Path | None, option("A test set, from which all the queries come.", EPISODES)]
Groups = Annotated[
    str | None,
    option("The column or file of patients, speakers or the like, to keep apart.", EPISODES),
]
QueryLabels = Annotated[
    Path | None, option("The labels of --query-pool, if in a second file.", FILE)
]
QueryGroups = Annotated[
    str | None, option("Its groups, if not in the column that --groups names.", FILE)
]
Interval = Annotated[
    str,
    Option(
        help="fresh, for new rows of these classes, or episodes, as in the papers.",
        rich_help_panel=OUTPUT,
    ),
]
ByClass = Annotated[
    bool,
    Option(
        "--by-class",
        help="Add accuracy by class; in JSON, the confusion matrix too.",
        rich_help_panel=OUTPUT,
    ),
]
PlotConfusion = Annotated[Path | None, option("Draw the confusion matrix in this file.", OUTPUT)]
MinRows = Annotated[
    int | None, option("Leave out the classes with fewer rows than this.", EPISODES)
]
Labels = Annotated[Path | None, option("The labels, if they are in a second file.", FILE)]
BaseLabels = Annotated[Path | None, option("The labels of --base, if in a second file.", FILE)]
AsJson = Annotated[
    bool, Option("--json", help="Print JSON in place of the table.", rich_help_panel=OUTPUT)
]
Csv = Annotated[Path | None, option("Also write the figures to this CSV file.", OUTPUT)]
Plot = Annotated[Path | None, option("Also draw them in this .png, .svg or .pdf file.", OUTPUT)]
Device = Annotated[str | None, option("The default is a GPU if there is one.")]

_PROTOCOL = options_of(ProtocolOptions)
# The options that take one count or several. They arrive as text, for `parse_protocol`.
_COUNTS = [
    name for name, (hint, *_) in _PROTOCOL.items() if int in get_args(hint) and hint != int | None
]
_EXAMPLES = {"shots": "5, 1-10, all or 1,5,all", "ways": "5, 5-20 or all"}
_SHARED: dict[str, tuple[Any, Any]] = {
    "base": (Base, None),
    "query_pool": (QueryPool, None),
    "groups": (Groups, None),
    "min_rows": (MinRows, None),
    "labels": (Labels, None),
    "base_labels": (BaseLabels, None),
    "query_labels": (QueryLabels, None),
    "query_groups": (QueryGroups, None),
    "interval": (Interval, "fresh"),
    "as_json": (AsJson, False),
    "csv": (Csv, None),
    "plot": (Plot, None),
    "device": (Device, None),
}


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer a command's `**options` as the protocol's options and the shared ones."""
    protocol = {}
    for name, (hint, text, default) in _PROTOCOL.items():
        kind = hint if hint in (int, int | None, float | None) else str | None
        examples = f" Such as {_EXAMPLES[name]}." if name in _EXAMPLES else ""
        protocol[name] = Annotated[kind, option(text + examples, EPISODES)], default
    signature = inspect.signature(command)
    *own, _ = signature.parameters.values()
    shared = [keyword(name, *option) for name, option in (protocol | _SHARED).items()]
    command.__dict__["__signature__"] = signature.replace(parameters=[*own, *shared])
    return command


def parse_protocol(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with their counts, such as 5, 1-10 or 1,5,10, as Python has them."""
    return options | {name: _counts(name, options[name]) for name in _COUNTS}


def _counts(name: str, text: str | None) -> int | range | list[int | str] | str | None:
    if text in (None, "all"):
        return text
    try:
        counts = parse_shots(text.removesuffix(",all")) or []
    except ValueError:
        examples = _EXAMPLES.get(name, "a count or all")
        raise ValueError(f"--{name} takes {examples}, not {text!r}") from None
    if text.endswith(",all"):
        return [*counts, "all"]
    span = range(counts[0], counts[-1] + 1)
    return counts[0] if len(counts) == 1 else span if counts == list(span) else [*counts]

"""What the commands share."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec

import typer

P = ParamSpec("P")


def one_line_errors(command: Callable[P, None]) -> Callable[P, None]:
    """Report bad input as one line and exit status 1, with no traceback."""

    @functools.wraps(command)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except (ValueError, TypeError, OSError, ImportError) as error:
            typer.echo(f"Error: {' '.join(str(error).split())}", err=True)
            raise typer.Exit(1) from None

    return guarded


def echo_once(text: str) -> None:
    """Print from the first rank only, under torchrun."""
    from fastproto.utils.distributed import on_first_rank

    on_first_rank(lambda: typer.echo(text))


def option(text: str, panel: str | None = None) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, show_default=False)


def parse_shots(text: str | None) -> list[int] | None:
    if text is None:
        return None
    parts = [re.fullmatch(r"\s*(\d{1,6})(?:-(\d{1,6}))?\s*", part) for part in text.split(",")]
    spans = [range(int(part[1]), int(part[2] or part[1]) + 1) for part in parts if part]
    if len(spans) < len(parts) or not all(spans):
        raise ValueError(f"--shots takes 5, 1-10 or 1,5,10, not {text!r}")
    return [shot for span in spans for shot in span]


def file_layout(
    label_column: str | None, columns: str | None, decimal: str | None
) -> dict[str, Any]:
    """Return `load`'s arguments for these options."""
    names = [name.strip() for name in columns.split(",")] if columns else None
    return {"label_column": label_column, "feature_columns": names, "decimal": decimal}


def describe(file: Path, bank: Any) -> str:
    size = f"{len(bank):,} rows of {bank.dim:,} features in {len(bank.classes):,} classes"
    return "; ".join(filter(None, [f"{file.name}: {size}", bank.note]))


def check_outputs(inputs: list[Any], *outputs: Path | None) -> None:
    """Refuse, before any work, what would fail at the end or destroy an input."""
    existing = [path for path in map(Path, filter(None, inputs)) if path.exists()]
    paths = list(filter(None, outputs))
    for path in paths:
        if not path.parent.is_dir():
            raise FileNotFoundError(f"{path} cannot be written: there is no folder {path.parent}")
        if path.exists() and any(map(path.samefile, existing)):
            raise ValueError(f"{path} is an input, and would be overwritten")
        if sum(path.resolve() == other.resolve() for other in paths) > 1:
            raise ValueError(f"{path} is named for two outputs")

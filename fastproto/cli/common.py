"""What the commands share."""

import functools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ParamSpec

import typer

from fastproto.io.atomic import check_writable, is_stream

P = ParamSpec("P")
# How .npz and torch files, .npy, HDF5, Parquet, Arrow, MATLAB files and pickles begin.
_SIGNATURES = (b"PK\x03\x04", b"\x93NUMPY", b"\x89HDF", b"PAR1", b"ARROW1", b"MATLAB", b"\x80")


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


def describe(file: Path, bank: Any) -> str:
    size = f"{len(bank):,} rows of {bank.dim:,} features"
    size += f" in {len(bank.classes):,} classes" if bank.has_labels else ", with no labels"
    return "; ".join(filter(None, [f"{file.name}: {size}", bank.note]))


def check_outputs(
    inputs: Iterable[str | Path | None], *outputs: Path | None, overwrite: bool = False
) -> None:
    """Refuse, before any work, what would fail at the end or destroy the user's data.

    An output may never be an input. It may be a stored model or bank only with `overwrite`.
    """
    existing = [path for path in map(Path, filter(None, inputs)) if os.path.exists(path)]
    paths = [path for path in outputs if path is not None and not is_stream(path)]
    for path in paths:
        check_writable(path)
        if path.exists() and any(map(path.samefile, existing)):
            raise ValueError(f"{path} is an input, and would be overwritten")
        if path.exists() and not overwrite and _holds_arrays(path):
            raise FileExistsError(f"{path} exists, and holds a model or data, which would be lost")
        if sum(path.resolve() == other.resolve() for other in paths) > 1:
            raise ValueError(f"{path} is named for two outputs")


def _holds_arrays(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(8)
    return start.startswith(_SIGNATURES) or (bool(start) and path.suffix == ".safetensors")

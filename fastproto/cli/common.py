"""What the commands share."""

import functools
from collections.abc import Callable
from typing import ParamSpec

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


def preferred_device(asked: str | None = None) -> str:
    """Return the device that was asked for, or else a GPU if there is one."""
    import torch

    return asked or ("cuda" if torch.cuda.is_available() else "cpu")

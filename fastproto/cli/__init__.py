"""The command line. Commands import the library themselves, so that help does not load torch."""

from collections.abc import Callable

import typer

from fastproto.cli.check import check
from fastproto.cli.classifier import fit, predict, suggest
from fastproto.cli.common import one_line_errors
from fastproto.cli.demo import demo
from fastproto.cli.embed import embed
from fastproto.cli.features import compare, diagnose, evaluate
from fastproto.cli.training import extract, reproduce, train

app = typer.Typer(no_args_is_help=True, add_completion=False)


@app.callback()
def main() -> None:
    """Few-shot evaluation on fused C++ and Triton kernels."""


COMMANDS: list[Callable[..., None]] = [
    demo,
    check,
    evaluate,
    compare,
    diagnose,
    embed,
    fit,
    predict,
    suggest,
    train,
    extract,
    reproduce,
]
for command in COMMANDS:
    app.command()(one_line_errors(command))

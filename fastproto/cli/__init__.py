"""The command line. Commands import the library themselves, so that help does not load torch."""

import typer

from fastproto.cli.common import one_line_errors
from fastproto.cli.demo import demo

app = typer.Typer(no_args_is_help=True, add_completion=False)


@app.callback()
def main() -> None:
    """Few-shot evaluation on fused C++ and Triton kernels."""


for command in (demo,):
    app.command()(one_line_errors(command))

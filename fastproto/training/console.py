"""Progress, on standard error and from the first rank only."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from fastproto.ranks import rank_and_world_size


def say(message: str, wanted: bool) -> None:
    if wanted and rank_and_world_size()[0] == 0:
        print(message, file=sys.stderr, flush=True)


@contextmanager
def progress_bar(
    title: str, total: int, wanted: bool, done: int = 0
) -> Iterator[Callable[[int, str], None]]:
    """Yield a function of the count done and a remark. A log file gets no bar."""
    console = Console(stderr=True)
    interactive = console.is_terminal or console.is_jupyter
    shown = wanted and interactive and rank_and_world_size()[0] == 0
    columns = (
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[remark]}"),
    )
    with Progress(*columns, console=console, transient=True, disable=not shown) as bar:
        task = bar.add_task(title, total=total, completed=done, remark="")
        yield lambda count, remark: bar.update(task, completed=count, remark=remark)

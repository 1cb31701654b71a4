"""How far long work has come, for whoever is watching."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Watcher = Callable[[str, int, int], None]  # the work's name, the part done and the whole
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def report_progress(name: str, done: int, total: int) -> None:
    if (watcher := _watcher.get()) is not None:
        watcher(name, done, total)


@contextmanager
def progress_bar(title: str, wanted: bool = True) -> Iterator[Watcher]:
    """Yield a watcher that draws a bar on standard error. A log file gets none."""
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        MofNCompleteColumn,
        Progress,
        TextColumn,
        TimeElapsedColumn,
        TimeRemainingColumn,
    )

    console = Console(stderr=True)
    is_shown = wanted and (console.is_terminal or console.is_jupyter)
    name = TextColumn("{task.description}", markup=False)
    columns = name, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not is_shown) as bar:
        task = bar.add_task(title, total=None)
        yield lambda work, done, total: bar.update(
            task, description=work, completed=done, total=total
        )


@contextmanager
def showing_progress(title: str) -> Iterator[None]:
    with progress_bar(title) as watcher, watched_by(watcher):
        yield

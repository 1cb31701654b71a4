"""How far long work has come, for whoever is watching."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Watcher = Callable[[str, int, int], None]  # the work's name, the part done and the whole
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
_PATIENCE, _REFRESH = 1.0, 0.2  # seconds before a Python call shows progress, and between lines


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


@contextmanager
def progress_if_slow() -> Iterator[None]:
    """Show the progress of a Python call once it proves slow, unless something is watching it."""
    line = _ProgressLine()
    try:
        with watched_by(_watcher.get() or line.update):
            yield
    finally:
        line.erase()


class _ProgressLine:
    """One line that rewrites itself. Notebooks follow that too, where a bar would need widgets."""

    def __init__(self) -> None:
        self._began, self._width = time.monotonic(), 0
        self._due = self._began + _PATIENCE

    def update(self, name: str, done: int, total: int) -> None:
        if (now := time.monotonic()) < self._due:
            return
        from rich.console import Console

        from fastproto.utils.distributed import rank_and_world_size  # --help must not load torch

        self._due, console = now + _REFRESH, Console(stderr=True)
        if (console.is_terminal or console.is_jupyter) and rank_and_world_size()[0] == 0:
            figures = f": {done:,} of {total:,}, {now - self._began:.0f} s"
            text = name[: max(0, console.width - len(figures) - 1)] + figures
            self._width = max(self._width, len(text))
            print(f"\r{text:{self._width}}", end="", file=sys.stderr, flush=True)

    def erase(self) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)

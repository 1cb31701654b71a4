"""Progress, on standard error and from the first rank only."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastproto.utils import progress
from fastproto.utils.distributed import rank_and_world_size


def say(message: str, wanted: bool) -> None:
    if wanted and rank_and_world_size()[0] == 0:
        print(message, file=sys.stderr, flush=True)


@contextmanager
def progress_bar(
    title: str, total: int, wanted: bool, done: int = 0
) -> Iterator[Callable[[int, str], None]]:
    """Yield a function of the count done and a remark."""
    with progress.progress_bar(title, wanted and rank_and_world_size()[0] == 0) as watcher:
        watcher(title, done, total)
        yield lambda count, remark: watcher(f"{title} {remark}", count, total)

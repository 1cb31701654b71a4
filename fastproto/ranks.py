"""Sharing episodes and class statistics among the processes of torch.distributed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch.distributed as dist
from torch import Tensor

_spreading = ContextVar("spreading", default=False)


@contextmanager
def spread() -> Iterator[None]:
    """Share the episodes and class statistics of the calls inside among all ranks.

    Every rank must make the same calls on the same features, and each gets the whole result.
    Outside this block a call involves no other rank, so one rank may evaluate on its own.
    """
    token = _spreading.set(True)
    try:
        yield
    finally:
        _spreading.reset(token)


def rank_and_world_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def my_runs(count: int, step: int) -> Iterator[tuple[int, int]]:
    """Yield this rank's share of 0..count, as (first, last) runs of at most `step`."""
    rank, size = rank_and_world_size() if _spreading.get() else (0, 1)
    begin, end = count * rank // size, count * (rank + 1) // size
    return ((first, min(first + step, end)) for first in range(begin, end, step))


def sum_over_ranks(*tensors: Tensor) -> None:
    """Replace each tensor by its sum over the ranks that share the work."""
    if not _spreading.get() or rank_and_world_size()[1] == 1:
        return
    for tensor in tensors:
        carried = tensor.cuda() if dist.get_backend() == "nccl" else tensor
        dist.all_reduce(carried)
        tensor.copy_(carried)

"""Sharing work among the processes of torch.distributed."""

import atexit
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fastproto.utils.checks import checked_device

T = TypeVar("T")
_spreading = ContextVar("spreading", default=False)


@contextmanager
def spread() -> Iterator[None]:
    """Share the episodes and class statistics of the calls inside among all ranks.

    Every rank must make the same calls on the same features, and each gets the whole result.
    Outside this block a call involves no other rank, so one rank may evaluate on its own.

    Example:
        >>> with fp.spread():  # under torchrun, after init_process_group
        ...     result = fp.evaluate(features, labels)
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


def _rank_and_sharers() -> tuple[int, int]:
    return rank_and_world_size() if _spreading.get() else (0, 1)


def rank_chunks(count: int, step: int) -> Iterator[tuple[int, int]]:
    """Yield this rank's share of 0..count, as (first, last) chunks of at most `step`."""
    rank, size = _rank_and_sharers()
    begin, end = count * rank // size, count * (rank + 1) // size
    return ((first, min(first + step, end)) for first in range(begin, end, step))


def sum_over_ranks(*tensors: Tensor) -> None:
    """Replace each tensor by its sum over the ranks that share the work."""
    if _rank_and_sharers()[1] == 1:
        return
    # However the group was asked for, this reads as "cuda:nccl" or "cpu:gloo,cuda:nccl".
    served = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    for tensor in tensors:
        carried = tensor if tensor.device.type in served else tensor.to(served[0])
        dist.all_reduce(carried)
        tensor.copy_(carried)


def gather_from_ranks(value: T) -> list[T]:
    """Return the value of each rank that shares the work."""
    values = [value] * _rank_and_sharers()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def choose_device(asked: str | torch.device | None) -> torch.device:
    """Return the device asked for, or else a GPU. Under torchrun, "cuda" is the rank's own."""
    if asked is None:
        asked = "cuda" if torch.cuda.is_available() else "cpu"
    if str(asked) == "cuda" and "LOCAL_RANK" in os.environ:
        asked = f"cuda:{os.environ['LOCAL_RANK']}"
    return checked_device(asked)


def join_torchrun(device: torch.device) -> None:
    """Join the other processes that torchrun started, if it did, until this one exits."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # An optimiser imports this module, whose default arguments would keep the group from being
    # destroyed. Its threads would then abort the interpreter as it exits.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def on_first_rank(job: Callable[[], T]) -> T:
    """Run `job` on rank 0, and return its result or raise its error on every rank."""
    rank, size = rank_and_world_size()
    if size == 1:
        return job()
    outcome: list[Any] = [None, None]
    if rank == 0:
        try:
            outcome[0] = job()
        except (ValueError, TypeError, OSError) as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]

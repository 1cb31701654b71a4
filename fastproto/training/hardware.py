"""The device that a job runs on, and the other processes that share the job."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fastproto.checks import checked_device
from fastproto.episodes import random_key
from fastproto.ranks import rank_and_world_size

T = TypeVar("T")

PRECISIONS = ("float32", "bfloat16")


def choose_device(asked: str | torch.device | None) -> torch.device:
    """Return the device asked for, or else a GPU. Under torchrun, "cuda" is the rank's own."""
    if asked is None:
        asked = "cuda" if torch.cuda.is_available() else "cpu"
    if str(asked) == "cuda" and "LOCAL_RANK" in os.environ:
        asked = f"cuda:{os.environ['LOCAL_RANK']}"
    return checked_device(asked)


def fastest_precision(device: torch.device) -> str:
    """Return bfloat16 only where the hardware has it, since emulating it is slow."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if native else "float32"


def check_precision(precision: str) -> str:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, not {precision!r}")
    return precision


def autocast(device: torch.device, precision: str) -> torch.autocast:
    halved = check_precision(precision) == "bfloat16"
    # A CUDA graph must recast the weights at each replay, so the casts cannot be cached.
    return torch.autocast(device.type, torch.bfloat16, halved, cache_enabled=False)


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Make `device` current and tune cuDNN; afterwards restore those and the random generators."""
    cudnn, gpus = torch.backends.cudnn, [] if device.type == "cpu" else [device]
    tuned = cudnn.benchmark
    with (
        torch.accelerator.device_index(device.index if gpus else None),
        torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"),
    ):
        cudnn.benchmark = not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled())
        try:
            yield
        finally:
            cudnn.benchmark = tuned


def reseed(device: torch.device, *numbers: int) -> None:
    """Seed the host and `device`, which is current. torch.manual_seed would seed every GPU."""
    key = random_key(*numbers)
    torch.default_generator.manual_seed(key)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(key)


def join_torchrun(device: torch.device) -> None:
    """Join the other processes that torchrun started, if it did, until this one exits."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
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

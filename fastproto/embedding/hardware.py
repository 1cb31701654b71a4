"""Precision, random state and settings of the device that a job runs on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastproto.episodes.sampled import random_key

PRECISIONS = ("float32", "bfloat16")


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

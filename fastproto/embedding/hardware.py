"""Precision, random state and settings of the device that a job runs on."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fastproto.episodes.sampled import random_key

PRECISIONS = ("float32", "bfloat16")


def fastest_precision(device: torch.device) -> str:
    """Return bfloat16 only where the hardware has it, since emulating it is slow."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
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
    """Make `device` current and set cuDNN up; afterwards restore those and the random state."""
    cudnn: Any = torch.backends.cudnn
    gpus = [] if device.type == "cpu" else [device]
    tuned, precisions = cudnn.benchmark, (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
    with (
        torch.accelerator.device_index(device.index if gpus else None),
        torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"),
    ):
        cudnn.benchmark = not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled())
        # By default cuDNN rounds float32 to TF32's ten bits. torch.compile reads this older flag,
        # which cannot itself be read once a program has set the newer ones.
        cudnn.allow_tf32 = False
        try:
            yield
        finally:
            cudnn.benchmark, cudnn.allow_tf32 = tuned, precisions[0] == "tf32"
            cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = precisions


@contextmanager
def lent_to(device: torch.device, module: nn.Module) -> Iterator[None]:
    """Work on `device` with the module there, and afterwards put it back."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    home = next((tensor.device for tensor in tensors), device)
    with working_on(device):
        if home == device:  # visiting every layer takes as long as a small call
            yield
            return
        try:
            module.to(device)
            yield
        finally:
            module.to(home)


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Turn off gradients and training mode, and afterwards give each layer its mode back."""
    training = [layer for layer in network.modules() if layer.training]
    if training:
        network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer in training:
            layer.training = True


@contextmanager
def inference(network: nn.Module, device: torch.device, precision: str) -> Iterator[None]:
    with evaluating(network), autocast(device, precision):
        yield


def reseed(device: torch.device, *numbers: int) -> None:
    """Seed the host and `device`, which is current. torch.manual_seed would seed every GPU."""
    key = random_key(*numbers)
    torch.default_generator.manual_seed(key)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(key)

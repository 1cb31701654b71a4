"""A simulated CUDA device, which runs the package's host code for GPUs on a machine with none.

    pytest --simulate-gpu

It raises where CUDA would: on mixed devices, on a host read of device memory, on a wait inside a
graph's capture, and past `gpu.capacity`. It counts launches and syncs. The arithmetic is the CPU's,
and it has no streams, CuPy, NCCL or torch.compile.
"""

import contextlib

import torch
import torch._dynamo  # now, since it would look for a real driver if it found the device

from . import kernels, tensors
from .device import gpu
from .graphs import Graph

__all__ = ["gpu", "install"]


class Stream:
    """Work is done as it is launched, so no stream has any to wait for."""

    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


def install():
    """Give this process the device, for good."""
    kernels.install()
    tensors.install()
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": "Simulated GPU",
        "get_device_capability": (9, 0),
        "mem_get_info": (2**33, 2**34),
        "memory_allocated": 0,
        "max_memory_allocated": 0,
        "get_rng_state": torch.zeros(1),
        **dict.fromkeys(["device", "device_of", "stream"], contextlib.nullcontext()),
        **dict.fromkeys(["set_device", "manual_seed", "manual_seed_all", "set_rng_state"]),
        **dict.fromkeys(["graph_pool_handle", "empty_cache", "reset_peak_memory_stats"]),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _returning(answer))
    torch.cuda.Stream = torch.cuda.current_stream = Stream
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, Graph.capture
    torch.cuda.is_current_stream_capturing = lambda: gpu.graph is not None
    torch.cuda.synchronize = lambda device=None: gpu.sync("synchronize")
    torch.accelerator.device_index = torch.cuda.device
    torch.compile = lambda function, **options: function
    # The tensors are the CPU's underneath, so the CPU's autocast is the one that reaches them.
    autocast = torch.autocast.__init__
    torch.autocast.__init__ = lambda self, device_type, *a, **k: autocast(self, "cpu", *a, **k)


def _returning(answer):
    return lambda *args, **kwargs: answer

"""The state of the simulated device."""

import contextlib
import math
import sys
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import _disable_current_modes


@dataclass
class Trace:
    """How often each line of the package launched a kernel, or made the host wait."""

    launches: Counter = field(default_factory=Counter)
    syncs: Counter = field(default_factory=Counter)


@dataclass
class Device:
    capacity: float = math.inf  # bytes of the largest tensor that it can hold
    trace: Trace | None = None
    graph: object = None  # that is being captured
    is_bypassed: bool = False

    def holds(self, value):
        """A tensor is on the device if its storage is marked. Views and parameters share that."""
        if self.is_bypassed or not isinstance(value, torch.Tensor):
            return False
        with torch._C.DisableTorchFunction():
            value = torch.func.debug_unwrap(value)
            return torch._C._has_storage(value) and hasattr(value.untyped_storage(), "on_gpu")

    def take(self, tensor):
        storage = tensor.untyped_storage()
        if storage.nbytes() > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory: {storage.nbytes()} bytes")
        storage.on_gpu = True

    def launch(self, name):
        if self.trace is not None:
            self.trace.launches[f"{_caller()} {name}"] += 1

    def sync(self, name):
        if self.graph is not None:
            raise RuntimeError(f"CUDA error: {name} is not permitted while a graph is captured")
        if self.trace is not None:
            self.trace.syncs[f"{_caller()} {name}"] += 1

    @contextlib.contextmanager
    def tracing(self):
        with replaced(self, "trace", Trace()):
            yield self.trace

    @contextlib.contextmanager
    def bypassed(self):
        """Inside, every tensor is the CPU tensor that it really is."""
        with (
            replaced(self, "is_bypassed", True),
            torch._C.DisableTorchFunction(),
            _disable_current_modes(),
        ):
            yield


@contextlib.contextmanager
def replaced(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _caller():
    frame = sys._getframe()
    while frame.f_back and not frame.f_globals.get("__name__", "").startswith("fastproto"):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}:{frame.f_lineno}"


gpu = Device()

"""The only place that chooses a back end."""

import functools
import os
from importlib.util import find_spec

import torch

from fastproto.kernels.operands import (
    Centres,
    ClassTensors,
    LinearHeads,
    Plan,
    Step,
    Table,
    Workload,
)
from fastproto.kernels.reference import Backend

__all__ = [
    "Backend",
    "Centres",
    "ClassTensors",
    "LinearHeads",
    "Plan",
    "Step",
    "Table",
    "Workload",
    "backend_for",
]


def backend_for(device: torch.device) -> Backend:
    """Return the kernels for `device`, or those that FASTPROTO_BACKEND names."""
    return _choose(device, os.environ.get("FASTPROTO_BACKEND", ""))


@functools.cache
def _choose(device: torch.device, name: str) -> Backend:
    from fastproto.kernels import cpp

    known = [*cpp.INSTRUCTION_SETS, "triton", "reference"]
    if name and name not in known:
        raise ValueError(f"FASTPROTO_BACKEND is {name!r}; this machine has {', '.join(known)}")
    if name == "reference":
        return Backend()
    if device.type == "cuda" and torch.version.hip is None:
        capability = torch.cuda.get_device_capability(device)
        return _triton(capability) if capability >= (7, 0) else Backend()  # Triton's oldest target
    if device.type != "cpu":
        return Backend()
    if name == "triton" and os.environ.get("TRITON_INTERPRET") == "1":
        return _triton((8, 0))
    return cpp.CppBackend(name if name in cpp.INSTRUCTION_SETS else known[0])


def _triton(capability: tuple[int, int]) -> Backend:
    if find_spec("triton") is None:
        raise ImportError(
            "fastproto's GPU kernels need Triton, which Linux builds of torch for CUDA include. "
            "Install it, or set FASTPROTO_BACKEND=reference to use the slower plain-torch path."
        )
    from fastproto.kernels.gpu import TritonBackend

    return TritonBackend(capability)

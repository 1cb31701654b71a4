"""Running the cases, and describing the machine that they ran on."""

import os
import platform
import statistics
import time
import traceback
from collections.abc import Iterator, Sequence
from importlib.metadata import distributions, version
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

import fastproto
from fastproto.evaluation.evaluate import evaluate
from fastproto.kernels import backend_for
from fastproto.kernels.linalg import algebra_for, float64_home
from fastproto.selftest.cases import Answers, Case, all_cases, gaussian_classes

# Relative to an answer's largest value. One changed decision or index is well beyond it.
TOLERANCE = 1e-4
MAIN_CALL = "evaluate: 10,000 episodes of 5 ways, 1 to 10 shots and 640 features"
_PACKAGES = ["triton", "cupy", "cupy-cuda12x", "cupy-cuda13x", "numpy", "scipy", "scikit-learn"]
_PLAIN_TORCH = {"FASTPROTO_BACKEND": "reference", "FASTPROTO_LINALG": "torch"}


class Outcome(NamedTuple):
    case: str
    passed: bool
    error: float | None  # None if it raised, or gave values that are not finite
    traceback: str | None = None


def describe(device: torch.device) -> dict[str, str]:
    """Return the versions, the device and the back ends."""
    facts = {
        "fastproto": fastproto.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "torch": str(torch.__version__),
        **{name: version(name) for name in _PACKAGES if any(distributions(name=name))},
        "device": str(device),
    }
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        memory = torch.cuda.mem_get_info(device)[1] / 2**30
        facts["gpu"] = f"{torch.cuda.get_device_name(device)}, sm_{major}{minor}, {memory:.0f} GiB"
    facts["threads"] = str(torch.get_num_threads())
    facts["kernels"] = backend_for(device).name
    facts["linear algebra"] = algebra_for(float64_home(device)).name
    return facts | {name: os.environ[name] for name in _PLAIN_TORCH if name in os.environ}


def run_cases(device: torch.device, only: Sequence[str] = ("",)) -> Iterator[Outcome]:
    """Yield the outcome of each case whose name holds one of `only`."""
    for name, case in all_cases().items():
        if not any(part in name for part in only):
            continue
        try:
            error = _error_of(case, device)
        except Exception:  # the report should show every case, whatever went wrong in one
            yield Outcome(name, False, None, traceback.format_exc())
        else:
            yield Outcome(name, error <= TOLERANCE, error if np.isfinite(error) else None)


def _error_of(case: Case, device: torch.device) -> float:
    found = _as_arrays(case(lambda tensor: tensor.to(device)))
    with patch.dict(os.environ, _PLAIN_TORCH):
        expected = _as_arrays(case(Tensor.double))
    pairs = zip(found, expected, strict=True)
    return float(
        np.max([np.abs(ours - right).max() / np.abs(right).max() for ours, right in pairs])
    )


def _as_arrays(answers: Answers) -> list[np.ndarray]:
    return [x.numpy(force=True) if isinstance(x, Tensor) else np.asarray(x) for x in answers]


def time_main_call(device: torch.device) -> float:
    """Return the median seconds of `MAIN_CALL`. Its result is on the host, so it has waited."""
    bank = gaussian_classes(20, 600, 640).to(device)
    times: list[float] = []
    evaluate(bank, episodes=10)  # compiles
    while len(times) < 9 and sum(times) < 2:
        start = time.perf_counter()
        evaluate(bank)
        times.append(time.perf_counter() - start)
    return statistics.median(times)

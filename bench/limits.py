"""What the device can do at best: multiply-adds a second, and bytes of memory a second."""

import ctypes
import functools
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from timing import seconds

# BLAS is no measure of a CPU's peak, as it may not use the widest vectors.
_PROBE = """
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
typedef float Floats __attribute__((vector_size(4 * LANES)));
volatile float factor = 0.5f, total;

long multiply_add(long turns) {
  Floats sums[12], x = factor - (Floats){0}, y = factor - (Floats){0};
  for (int i = 0; i < 12; ++i) sums[i] = x * (float)i;
  for (long turn = 0; turn < turns; ++turn) {
#pragma GCC unroll 12
    for (int i = 0; i < 12; ++i) sums[i] = sums[i] * x + y;
  }
  for (int i = 0; i < 12; ++i) x += sums[i];
  for (int lane = 0; lane < LANES; ++lane) total = total + x[lane];
  return turns * 12 * LANES;
}
"""


@functools.cache
def multiply_add_rate(device: torch.device) -> float:
    if device.type == "cuda":  # three float16 products make one of float32
        square = torch.ones(8192, 8192, dtype=torch.half, device=device)
        return len(square) ** 3 / 3 / _best(lambda: square @ square, device)
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    command = [os.environ.get("CC", "cc"), "-O2", native, "-ffp-contract=fast", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "probe.so")
        subprocess.run([*command, "-xc", "-", "-o", library], input=_PROBE, text=True, check=True)
        probe = ctypes.CDLL(str(library)).multiply_add
    probe.argtypes, probe.restype = [ctypes.c_long], ctypes.c_long
    shares = [2**25] * torch.get_num_threads()
    with ThreadPoolExecutor(len(shares)) as pool:
        return sum(pool.map(probe, shares)) / _best(lambda: list(pool.map(probe, shares)), device)


@functools.cache
def bandwidth(device: torch.device) -> float:
    large, copy = torch.ones(2, 2**26, device=device)
    reading, copying = (_best(job, device) for job in (large.sum, lambda: copy.copy_(large)))
    return large.nbytes / min(reading, copying / 2)


def _best(job: Callable[[], object], device: torch.device) -> float:
    time.sleep(0.2)
    return min(seconds(job, device) for _ in range(6))

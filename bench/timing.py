"""Fair timing, and peak memory."""

import ctypes
import functools
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

Job = Callable[[], object]


def seconds(job: Job, device: torch.device, calls: int = 1) -> float:
    """Return the mean wall time of `calls` calls, with the device idle before and after."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    wait(device)
    start = time.perf_counter()
    for _ in range(calls):
        job()
    wait(device)
    return (time.perf_counter() - start) / calls


def race(
    jobs: Mapping[str, Job], device: torch.device, budget: float = 6.0, rest: float = 0.0
) -> dict[str, float]:
    """Return each warm job's median time. They take turns, so that noise falls on all alike.

    A `rest` before each turn lets the last job's threads stop spinning.
    """
    calls = {name: max(1, int(0.02 / seconds(job, device))) for name, job in jobs.items()}
    times: dict[str, list[float]] = {name: [] for name in jobs}
    deadline, rounds = time.perf_counter() + budget, 0
    while rounds < 3 or (rounds < 25 and time.perf_counter() < deadline):
        for name, job in jobs.items():
            time.sleep(rest)
            times[name].append(seconds(job, device, calls[name]))
        rounds += 1
    return {name: statistics.median(taken) for name, taken in times.items()}


def peak_megabytes(job: Job, device: torch.device) -> float | None:
    """Return the most memory that a call adds to its device, where the system can tell."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        job()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    if platform.libc_ver()[0] != "glibc":
        return None
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = read_field("/proc/self/status", "VmRSS")
    job()
    after = read_field("/proc/self/status", "VmHWM")
    return max(0, int(after.split()[0]) - int(before.split()[0])) * 1024 / 1e6


@functools.cache
def keep_freed_memory() -> None:
    """Stop glibc from returning freed blocks, whose page faults can halve a reference's speed."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def read_field(path: str, name: str) -> str:
    found = re.search(rf"^{name}\s*:\s*(.*)$", Path(path).read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()

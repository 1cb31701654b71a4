"""What the benchmarks share: fair timing, peak memory, the hardware line and the output."""

import argparse
import ctypes
import json
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

import fastproto
from fastproto.kernels import backend_for
from fastproto.report import Report

Job = Callable[[], object]


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default)
    parser.add_argument("--only", nargs="+", metavar="CASE", help="run just these cases")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    return parser


def chosen(cases: Mapping[str, Any], only: list[str] | None) -> dict[str, Any]:
    if unknown := set(only or ()) - set(cases):
        sys.exit(f"no such case: {', '.join(sorted(unknown))}; the cases are {', '.join(cases)}")
    return {name: case for name, case in cases.items() if not only or name in only}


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
    before = _read_field("/proc/self/status", "VmRSS")
    job()
    after = _read_field("/proc/self/status", "VmHWM")
    return max(0, int(after.split()[0]) - int(before.split()[0])) * 1024 / 1e6


def keep_freed_memory() -> None:
    """Stop glibc from returning freed blocks, whose page faults can halve a reference's speed."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def _read_field(path: str, name: str) -> str:
    found = re.search(rf"^{name}\s*:\s*(.*)$", Path(path).read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def hardware(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif sys.platform == "linux":
        name = _read_field("/proc/cpuinfo", "model name")
    else:
        name = platform.machine()
    return {
        "device": name,
        "threads": torch.get_num_threads(),
        "kernels": backend_for(device).name,
        "torch": torch.__version__,
        "fastproto": fastproto.__version__,
    }


def show(rows: list[dict[str, Any]], args: argparse.Namespace, **summary: float) -> None:
    """Print the rows, which share their keys, with the hardware."""
    machine = hardware(args.device)
    if args.json:
        print(json.dumps({"hardware": machine, "cases": rows, **summary}, indent=2))
        return
    title = [", ".join(f"{key}: {value}" for key, value in machine.items())]
    header = [key.replace("_", " ") for key in rows[0]]
    cells = [[_cell(value) for value in row.values()] for row in rows]
    notes = [f"{key.replace('_', ' ')}: {value:.2f}" for key, value in summary.items()]
    print(Report(title, header, cells, notes).text())


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def gaussian_classes(sizes: list[int], dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return rectified Gaussian features and their labels, about as hard as miniImageNet's."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.repeat_interleave(torch.tensor(sizes))
    centres = 0.5 + torch.randn(len(sizes), dim, generator=generator) * 1.1 / dim**0.25
    features = torch.randn(len(labels), dim, generator=generator)
    for rows, centre in zip(features.split(sizes), centres, strict=True):
        rows += centre
    return features.relu_(), labels

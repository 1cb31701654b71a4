"""What the benchmarks share: contests, their options and their output."""

import argparse
import fnmatch
import functools
import json
import platform
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from limits import bandwidth, multiply_add_rate
from timing import Job, keep_freed_memory, peak_megabytes, race, read_field, seconds

import fastproto
from fastproto.kernels import backend_for
from fastproto.results.report import Report


class Contest(NamedTuple):
    """One job, through each of our interfaces and by other means."""

    shape: str
    ours: Mapping[str, Job]
    # Given our first answer, exits if that is wrong and otherwise returns the other means. One
    # whose name starts with ~ does a less exact job, and is shown beside the others.
    rivals: Callable[[Any], Mapping[str, Job]]
    multiply_adds: float = 0  # that the job's definition takes
    bytes_moved: float = 0  # at the least
    shares: Mapping[str, float] = {}  # of the job, for the slow rivals that do only a part
    rest: float = 0  # see `race`


def hold(
    name: str, contest: Contest, device: torch.device, budget: float = 3.0
) -> list[dict[str, Any]]:
    """Return a row for each interface, against the fastest rival and then the others."""
    keep_freed_memory()
    answers: list[Any] = []
    firsts = {
        interface: seconds(lambda job=job: answers.append(job()), device)
        for interface, job in contest.ours.items()
    }
    rivals = contest.rivals(answers[0])
    del answers[:]
    for warm_up in rivals.values():
        warm_up()
    jobs = {**contest.ours, **{f"rival {name}": job for name, job in rivals.items()}}
    times = race(jobs, device, budget, contest.rest)
    (rival_time, best), *others = sorted(
        ((times[f"rival {name}"] / contest.shares.get(name, 1), name) for name in rivals),
        key=lambda rival: (rival[1].startswith("~"), rival[0]),
    )
    ratios = ", ".join(f"{rival_time / times[interface]:.2f}" for interface in contest.ours)
    progress(f"{name}, {contest.shape}: {ratios}")
    least = max(
        contest.multiply_adds and contest.multiply_adds / multiply_add_rate(device),
        contest.bytes_moved and contest.bytes_moved / bandwidth(device),
    )
    return [
        {
            "case": name,
            "shape": contest.shape,
            "via": interface,
            "ms": times[interface] * 1e3,
            "first_ms": firsts[interface] * 1e3,
            "peak_MB": peak_megabytes(job, device),
            "%_of_limit": 100 * least / times[interface] or None,
            "rival": best,
            "rival_ms": rival_time * 1e3,
            "ratio": rival_time / times[interface],
            "others": ", ".join(f"{name} {t / times[interface]:.1f}" for t, name in others) or None,
        }
        for interface, job in contest.ours.items()
    ]


def by_interface(call: Callable[..., object], *tensors: torch.Tensor) -> dict[str, Job]:
    """Return the call on tensors and, on a CPU, on NumPy arrays."""
    jobs = {"torch": functools.partial(call, *tensors)}
    if tensors[0].is_cpu:
        jobs["numpy"] = functools.partial(call, *(tensor.numpy() for tensor in tensors))
    return jobs


def variants(function: Callable[..., Any], compiled: bool) -> dict[str, Callable[..., Any]]:
    torch.compiler.reset()
    return {"eager": function} | (
        {"compiled": torch.compile(function, dynamic=False)} if compiled else {}
    )


def require(is_right: object, what: str) -> None:
    if not is_right:
        sys.exit(f"wrong answer: {what}")


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default)
    parser.add_argument(
        "--only", nargs="+", metavar="CASE", help="names, or patterns such as fit-*"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument(
        "--no-compile", dest="compile", action="store_false", help="skip torch.compile"
    )
    return parser


def chosen(cases: Mapping[str, Any], only: list[str] | None) -> dict[str, Any]:
    """Return the cases that match any of the patterns."""
    if unknown := [pattern for pattern in only or () if not fnmatch.filter(cases, pattern)]:
        sys.exit(f"no such case: {', '.join(unknown)}; the cases are {', '.join(cases)}")
    return {
        name: case
        for name, case in cases.items()
        if any(fnmatch.fnmatch(name, x) for x in only or "*")
    }


def hardware(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif sys.platform == "linux":
        name = read_field("/proc/cpuinfo", "model name")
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
    keys = [key for key in rows[0] if any(row[key] is not None for row in rows)]
    header = [key.replace("_", " ") for key in keys]
    cells = [[_cell(row[key]) for key in keys] for row in rows]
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

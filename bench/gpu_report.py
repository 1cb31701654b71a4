"""Check and measure a GPU in under eight minutes, with no network, and leave one file.

The most important steps come first, and each writes to the file as it goes, so a run that is cut
short is still worth sending. Without a GPU it runs on the CPU and the simulated device.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple, TextIO

import torch

from fastproto.selftest.cases import KERNEL_CASES

ROOT = Path(__file__).parents[1]


class Step(NamedTuple):
    name: str
    seconds: int  # that it may take, with whatever the steps before it have left over
    command: list[str]


def steps(has_gpu: bool) -> list[Step]:
    python = [sys.executable, "-u"]
    check = [*python, "-m", "fastproto", "check"]
    tests = [*python, "-m", "pytest", "-q", "--tb=short", "--numprocesses=auto", "--maxprocesses=4"]
    tests += ["-m", "gpu"] if has_gpu else ["--simulate-gpu"]

    def bench(script: str, *cases: str) -> list[str]:
        return [*python, f"bench/{script}.py", "--only", *cases]

    def sanitized(tool: str) -> list[str]:
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        cases = [f"--only={case}" for case in KERNEL_CASES]
        return [*sanitizer, *check, *cases]

    return [
        Step("driver", 5, ["nvidia-smi"]),
        Step("check", 55, check),
        Step("evaluate", 50, bench("episodes", "mini-sweep")),
        Step("loss", 40, bench("loss", "*")),
        Step("tests", 110, tests),
        Step("memcheck", 40, sanitized("memcheck")),
        Step("heads", 30, bench("heads", "ridge")),
        Step("transforms", 20, bench("transforms", "38400x640")),
        Step("training", 45, bench("training", "protonet-28")),
        Step("racecheck", 30, sanitized("racecheck")),
        Step("other shapes", 35, bench("episodes", "mini-5shot", "omniglot", "wide")),
    ]


def run(command: list[str], report: TextIO, seconds: float) -> str:
    """Run a command with its output going to `report`, and return how it ended."""
    if not shutil.which(command[0]):
        return f"skipped: there is no {command[0]}"
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    if command[0] == "compute-sanitizer":  # each tensor then has an allocation of its own
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    process = subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=report, stderr=report, start_new_session=True
    )
    try:
        return "FAILED" if process.wait(seconds) else "ok"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then reports the failures so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        return "OUT OF TIME"
    finally:
        if process.poll() is None:  # with its workers, which would spoil the next step's timing
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.txt"))
    parser.add_argument("--only", nargs="+", metavar="STEP", help="to give a step more time")
    args, summary = parser.parse_args(), []
    every = steps(torch.cuda.is_available())
    chosen = [step for step in every if step.name in (args.only or [step.name])]
    if not chosen:
        parser.error(f"the steps are {', '.join(step.name for step in every)}")
    # Steps that are left out give their time to the others.
    scale = sum(step.seconds for step in every) / sum(step.seconds for step in chosen)
    deadline = time.monotonic()
    with args.out.open("w") as report:
        for name, seconds, command in chosen:
            print(f"\n===== {name}: {' '.join(command)}", file=report, flush=True)
            start, deadline = time.monotonic(), deadline + scale * seconds
            outcome = run(command, report, deadline - start)
            summary.append(f"{name:14}{time.monotonic() - start:4.0f} s  {outcome}")
            print(summary[-1], flush=True)
            print(f"\n{summary[-1]}", file=report, flush=True)
        print("\n===== summary", *summary, sep="\n", file=report)
    print(f"The report is in {args.out}.")
    sys.exit(any(line.endswith("FAILED") for line in summary))


if __name__ == "__main__":
    main()

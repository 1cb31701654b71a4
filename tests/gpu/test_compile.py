"""The Triton kernels build for real GPUs, which the interpreter cannot show."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# KiB of shared memory that one block may use, by compute capability.
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


@pytest.mark.parametrize(
    "arguments", ["75", "90", "90 --odd", *(f"{n} --products" for n in (80, 86, 89, 100, 120))]
)
def test_kernels_compile_within_the_hardware_limits(arguments):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile.py"), *arguments.split()]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    architecture, kernels = int(arguments.split()[0]), [*map(json.loads, run.stdout.splitlines())]
    assert kernels
    for kernel in kernels:
        name = kernel["kernel"]
        assert kernel["shared"] <= SHARED_MEMORY[architecture] * 1024, kernel
        assert kernel["tensor_memory"] <= 512, kernel
        assert kernel["stack"] <= (64 if architecture == 90 else 640), kernel  # spilled bytes
        assert kernel["options"]["enable_fp_fusion"], kernel
        assert kernel["asserts"] == (name in ("_average_classes", "_score_queries")), kernel
        if name in ("_score_supports", "_score_prototypes"):
            assert kernel["tensor_cores"] == (architecture >= 80), kernel

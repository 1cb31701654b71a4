"""The Triton kernels build for real GPUs, which the interpreter cannot show."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile_within_the_hardware_limits(architecture):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_for_gpu.py"), str(architecture)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    kernels = json.loads(run.stdout)
    assert kernels
    for kernel in kernels:
        # Consumer cards of the sm_80 family have 99 KiB of shared memory.
        assert kernel["shared"] <= (99 if architecture == 80 else 227) * 1024, kernel
        assert kernel["stack"] <= (512 if architecture == 80 else 64), kernel  # spilled bytes
        assert kernel["tensor_cores"] or not kernel["kernel"].startswith("_score"), kernel
        checks_labels = kernel["kernel"].startswith(("_average_classes", "_score_queries"))
        assert kernel["asserts"] == checks_labels, kernel

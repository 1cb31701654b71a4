"""`fastproto check`, and the commands' choice of a device."""

import json
import re
from pathlib import Path

import pytest
import torch
from oracles import make_bank
from typer.testing import CliRunner

import fastproto as fp
from fastproto import kernels
from fastproto.cli import app
from fastproto.cli.devices import run_on_device
from fastproto.kernels.cpp import CppBackend
from fastproto.selftest.cases import KERNEL_CASES
from fastproto.selftest.run import run_cases


def test_check_passes_and_names_what_it_ran_on():
    run = CliRunner().invoke(app, ["check", "--json", "--device", "cpu"])
    report = json.loads(run.stdout)
    assert [case for case in report["cases"] if not case["passed"]] == []
    assert run.exit_code == 0
    assert report["machine"]["kernels"].startswith("C++")
    assert report["evaluate_seconds"] > 0


@pytest.mark.gpu
def test_check_launches_every_triton_kernel(simulated_gpu):
    with simulated_gpu.tracing() as trace:
        outcomes = list(run_cases(torch.device("cuda"), KERNEL_CASES))
    assert [case for case in outcomes if not case.passed] == []
    source = "".join(x.read_text() for x in Path(kernels.__file__).parent.glob("gpu/*.py"))
    entry_points = set(re.findall(r"^ +(_\w+)\[", source, re.MULTILINE))
    assert "_sample" in entry_points
    assert entry_points <= {where.split()[1] for where in trace.launches}


@pytest.mark.parametrize(
    ("fault", "shown"),
    [
        (lambda correct, loss: (correct + (torch.arange(len(correct[0])) == 7), loss), r"\de-0"),
        (lambda correct, loss: (correct, loss * 1.001), "1e-03"),
        (lambda correct, loss: 1 / 0, "ZeroDivisionError"),
    ],
    ids=["one decision", "the loss", "a crash"],
)
def test_check_fails_on_a_wrong_kernel(monkeypatch, fault, shown):
    right = CppBackend.score_episodes
    monkeypatch.setattr(CppBackend, "score_episodes", lambda *args: fault(*right(*args)))
    run = CliRunner().invoke(app, ["check", "--device", "cpu", "--only", "float16"])
    assert run.exit_code == 1
    assert re.search(f"float16 +FAILED +{shown}", run.stdout)


@pytest.mark.gpu
def test_a_command_leaves_a_full_gpu_only_if_it_chose_it(simulated_gpu, monkeypatch, capsys):
    def job(device):
        return torch.ones(100).to(device).device.type

    assert run_on_device(None, job) == "cuda"
    monkeypatch.setattr(simulated_gpu, "capacity", 399)
    assert run_on_device(None, job) == "cpu"
    assert "Using the CPU" in capsys.readouterr().err
    with pytest.raises(ValueError, match="--device cpu"):
        run_on_device("cuda", job)


@pytest.mark.gpu
def test_commands_finish_on_a_bank_larger_than_the_gpu(simulated_gpu, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    fp.FeatureBank(make_bank(6, 20, 16)).save("bank.npz")
    monkeypatch.setattr(simulated_gpu, "capacity", 1000)
    for command in [
        "evaluate bank.npz --episodes 5",
        "compare bank.npz --episodes 5 --methods l2",
        "diagnose bank.npz --episodes 5",
        "fit bank.npz --out model.npz --method ridge",
        "suggest bank.npz -n 3",
    ]:
        run = CliRunner().invoke(app, command.split())
        assert run.exit_code == 0, (command, run.output)
        assert "Using the CPU" in run.stderr, command

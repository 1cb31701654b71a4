"""Choosing CuPy, and reducing through NCCL, with neither installed."""

import sys
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

import fastproto as fp
from fastproto import kernels
from fastproto.kernels import linalg
from fastproto.utils.distributed import sum_over_ranks


@pytest.mark.parametrize(
    ("package", "version", "chosen"),
    [
        ("cupy_cuda13x", "14.0.1", "cupy"),
        ("cupy", "15.0.0a1", "cupy"),
        ("cupy_cuda13x", "13.6.0", "torch"),
        ("cupy_cuda12x", "14.0.1", "torch"),
    ],
)
def test_cupy_is_used_if_it_is_recent_and_for_torchs_cuda(
    tmp_path, monkeypatch, package, version, chosen
):
    (folder := tmp_path / f"{package}-{version}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setitem(sys.modules, "cupy", Mock())
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(linalg, "_has_cupy", linalg._has_cupy.__wrapped__)
    assert linalg.algebra_for(torch.device("cuda")).name == chosen


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "carriers"),
    [("cuda:nccl", ["cuda", "cuda"]), ("cpu:gloo,cuda:nccl", ["cpu", "cuda"])],
)
def test_sums_travel_on_a_device_that_the_group_serves(monkeypatch, config, carriers):
    seen, tensors = [], [torch.ones(2), torch.ones(2, device="cuda")]
    monkeypatch.setattr("fastproto.utils.distributed.rank_and_world_size", lambda: (0, 2))
    monkeypatch.setattr(dist, "get_backend_config", lambda: config)
    monkeypatch.setattr(dist, "all_reduce", lambda x: seen.append(x.mul_(2).device.type))
    with fp.spread():
        sum_over_ranks(*tensors)
    assert seen == carriers
    assert [tensor.tolist() for tensor in tensors] == [[2, 2], [2, 2]]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("capability", "route"),
    [((8, 6), "Triton"), ((7, 5), "Triton without tensor cores"), ((6, 0), "torch reference")],
)
def test_the_result_names_the_route_for_each_generation(
    simulated_gpu, monkeypatch, capability, route
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(kernels, "_choose", kernels._choose.__wrapped__)
    result = fp.evaluate(torch.eye(5)[:, None].repeat(1, 2, 1).cuda(), episodes=2)
    assert result.backend == f"{route} on cuda:0"
    assert result.accuracy == [1.0]

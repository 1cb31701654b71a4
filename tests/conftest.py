import os
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from fastproto.kernels import backend_for
from fastproto.kernels.cpp import INSTRUCTION_SETS


def pytest_addoption(parser):
    parser.addoption("--trials", type=int, default=4, help="seeds for each test of random shapes")
    parser.addoption(
        "--simulate-gpu", action="store_true", help="run the CUDA tests alone, on a simulated GPU"
    )


def pytest_configure(config):
    if config.getoption("simulate_gpu"):
        if torch.cuda.is_available() or not find_spec("triton"):
            pytest.exit("the simulated GPU is for machines with Triton and no GPU", returncode=0)
        from gpu import simulator

        simulator.install()
    elif not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


def pytest_generate_tests(metafunc):
    if "trial" in metafunc.fixturenames:
        metafunc.parametrize("trial", range(metafunc.config.getoption("trials")))


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "trial" in parameters and parameters.get("device") not in ("triton", "reference"):
            item.add_marker("random_shapes")
        if parameters.get("device") == "triton" and torch.cuda.is_available():
            item.add_marker("gpu")
    if config.getoption("simulate_gpu"):
        items[:] = [item for item in items if item.get_closest_marker("gpu")]


def pytest_runtest_setup(item):
    is_simulated = item.config.getoption("simulate_gpu")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("not_simulated") and is_simulated:
        pytest.skip("needs more than the simulated GPU has")


@pytest.fixture(params=[*INSTRUCTION_SETS, "triton", "reference"])
def device(request, monkeypatch):
    """Each back end in turn, as the device to give it. Without a GPU, Triton is interpreted."""
    if request.param == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv("FASTPROTO_BACKEND", request.param)
    return torch.device(
        "cuda" if request.param == "triton" and torch.cuda.is_available() else "cpu"
    )


@pytest.fixture(params=["direct", "by table"])
def route(request, monkeypatch):
    """Each of the two ways in which the C++ kernels score episodes, whatever it costs."""
    kernels = {"device", "hardware"} & set(request.fixturenames)
    if request.param == "by table" and not backend_for(
        request.getfixturevalue(*kernels)
    ).name.startswith("C++"):
        pytest.skip("only the C++ kernels use a table")
    step = 0 if request.param == "direct" else 250
    monkeypatch.setattr("fastproto.kernels.cpp.tabulating_step", lambda *_: step)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def hardware(request):
    """Each real device, with its own kernels, for work too large for the interpreter."""
    return torch.device(request.param)


@pytest.fixture(params=["", "torch"])
def algebra(request, monkeypatch, hardware):
    """The name of the array module in use on `hardware`: its own, and then torch."""
    monkeypatch.setenv("FASTPROTO_LINALG", request.param)
    if not request.param and hardware.type == "cuda":
        pytest.importorskip("cupy")
    return request.param or ("cupy" if hardware.type == "cuda" else "numpy")


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real banks and images, which is not part of the project."""
    folder = Path(os.environ.get("FASTPROTO_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set FASTPROTO_DATA to a folder of real data")
    return folder


@pytest.fixture
def simulated_gpu(request):
    """The simulated device, for tests that count its launches or limit its memory."""
    if not request.config.getoption("simulate_gpu"):
        pytest.skip("needs --simulate-gpu")
    from gpu.simulator import gpu

    return gpu


@pytest.fixture
def ctrl_c():
    """Python's own handler, which a process that was started in the background lacks."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)

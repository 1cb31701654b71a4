"""The simulated device refuses what CUDA refuses. On a real GPU, these tests hold it to that."""

import numpy as np
import pytest
import torch

from fastproto.kernels import backend_for

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "mistake",
    [
        lambda on_gpu, on_host: on_gpu + on_host,
        lambda on_gpu, on_host: on_gpu[1:].exp() @ on_host[1:],
        lambda on_gpu, on_host: torch.cat([on_gpu.new_zeros(2), on_host]),
        lambda on_gpu, on_host: on_host[on_gpu.long()],
        lambda on_gpu, on_host: on_gpu.index_select(0, on_host.long()),
        lambda on_gpu, on_host: on_host.sum().add_(on_gpu.sum()),
    ],
)
def test_devices_do_not_mix(mistake):
    with pytest.raises(RuntimeError, match="device"):
        mistake(torch.ones(3, device="cuda"), torch.ones(3))


def test_indices_and_single_numbers_may_come_from_the_host():
    values = torch.arange(3.0).cuda()[torch.tensor([2, 0])] * torch.tensor(2.0)
    assert values.is_cuda
    assert values.tolist() == [4, 0]


def test_the_host_cannot_read_the_device():
    values = torch.ones(2, 3).cuda()
    with pytest.raises(TypeError, match="numpy"):
        np.asarray(values.T)
    with pytest.raises(ValueError, match=r"C\+\+ kernels cannot read a tensor that is on cuda"):
        backend_for(torch.device("cpu")).peak_magnitude(values)


def test_launches_and_syncs_are_counted(simulated_gpu):
    values = torch.ones(4, device="cuda")
    with simulated_gpu.tracing() as trace:
        doubled = values.view(2, 2) * 2
        doubled.sum().item()
        doubled.cpu().exp()
    assert (trace.launches.total(), trace.syncs.total()) == (2, 2)


def test_a_capture_cannot_wait_for_the_device(simulated_gpu):
    values = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        values.nonzero()

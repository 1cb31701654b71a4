"""At a millisecond a call, each launch and each wait for the GPU shows. These are the most allowed.

A failure lists them by line. Raise a budget only for work that cannot be fused or kept on the host.
"""

import pytest
import torch
from oracles import make_bank

import fastproto as fp

pytestmark = pytest.mark.gpu


def assert_within(gpu, job, launches, syncs):
    job()  # fills the caches
    with gpu.tracing() as trace:
        job()
    assert 0 < trace.launches.total() <= launches, trace.launches
    assert trace.syncs.total() <= syncs, trace.syncs


@pytest.mark.parametrize(
    ("options", "launches", "syncs"),
    [
        ({}, 7, 6),
        ({"episodes": 10_000}, 7, 6),
        ({"ways": 20}, 10, 6),
        ({"interval": "fresh"}, 8, 7),
        ({"by_class": True}, 22, 10),
        ({"head": "ridge"}, 11, 7),
        ({"head": "knn", "shots": [1, 5]}, 110, 6),
        ({"head": "baseline", "shots": 5}, 155, 6),
        ({"head": "baseline(epochs=20)", "ways": 20, "shots": 7, "episodes": 2}, 180, 6),
    ],
    ids=str,
)
def test_evaluate(simulated_gpu, options, launches, syncs):
    bank, options = make_bank(20, 30, 160).cuda(), {"episodes": 10} | options
    assert_within(simulated_gpu, lambda: fp.evaluate(bank, **options), launches, syncs)


def test_fitting_est(simulated_gpu):
    base = make_bank(20, 30, 64).cuda()
    assert_within(simulated_gpu, lambda: fp.EST(dim=10).fit(base), 75, 20)


@pytest.mark.parametrize(("ways", "launches", "syncs"), [(5, 3, 0), (None, 4, 1)])
def test_the_loss_and_its_gradient(simulated_gpu, ways, launches, syncs):
    support, query = (rows.requires_grad_() for rows in make_bank(2, 25, 64).cuda())
    labels, one = torch.arange(25, device="cuda") // 5, torch.ones((), device="cuda")

    def step():
        loss = fp.prototypical_loss(support, labels, query, labels, ways=ways)
        torch.autograd.grad(loss, (support, query), one)

    assert_within(simulated_gpu, step, launches, syncs)

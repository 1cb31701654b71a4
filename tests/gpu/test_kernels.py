"""Triton kernels, and routes through them, that the tests of the public calls do not reach."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from oracles import make_bank
from torch.testing import assert_close

import fastproto as fp
from fastproto.kernels import Backend, Table
from fastproto.kernels.reference_descent import Descent
from fastproto.methods.sweep import Sweep

gpu = pytest.importorskip("fastproto.kernels.gpu")
pytestmark = pytest.mark.parametrize("device", ["triton"], indirect=True)


def draw_indices(count, *shape):
    return torch.randint(count, shape, generator=torch.Generator().manual_seed(count))


@pytest.mark.parametrize(
    ("supports", "queries", "dim", "dtype", "centred"),
    [
        (50, 75, 48, torch.float32, True),
        (70, 3, 21, torch.float64, False),
        (5, 0, 1, torch.float16, True),
        (1, 9, 40, torch.bfloat16, False),
        (0, 4, 7, torch.float32, False),
    ],
)
def test_episode_products_are_those_of_float64(device, supports, queries, dim, dtype, centred):
    table = (make_bank(3, 30, dim + 3).flatten(0, 1) + 100).to(device, dtype)[:, 3:]
    pool = (make_bank(2, 20, dim, seed=1).flatten(0, 1) + 100).to(device, dtype)
    support, query = draw_indices(90, 2, supports), draw_indices(40, 2, queries)
    operands = table, pool, support.to(device), query.to(device), centred
    found = gpu.TritonBackend().episode_products(*operands)
    assert_close(found, Backend().episode_products(*operands), rtol=1e-13, atol=1e-11)


@pytest.mark.parametrize("cosine_scale", [0.0, 2.0])
@pytest.mark.parametrize(("ways", "dim"), [(5, 27), (20, 142), (300, 11)])
def test_heads_of_any_size_are_trained_as_the_reference_does(device, ways, dim, cosine_scale):
    features, start = make_bank(2, 7, dim).to(device), make_bank(2, ways, dim + 1, seed=1) / dim
    labels, order = draw_indices(ways, 2, 7).to(device), draw_indices(99, 2, 7).argsort().int()
    moves = []
    for backend in (gpu.TritonBackend(), Backend()):
        weights, descent = start.to(device, copy=True), Descent(0.1, 0.9, 0.5, 0.01, cosine_scale)
        backend.train_heads(features, labels, weights, order.to(device), descent)
        moves.append(weights.cpu() - start)
    assert_close(*moves, rtol=1e-4, atol=1e-5)


def test_near_ties_follow_float64_without_tensor_cores(device):
    # Class 0, far away, is the origin of the sums. Class 2 is class 1 moved by a float32 rounding.
    rows = make_bank(1, 62, 512)[0].abs()
    rows[0], rows[2] = -rows[0], rows[1] * (1 + 1e-7 * rows[2])
    table, support = Table(rows.to(device), 10.0), torch.arange(3, device=device).view(1, 3, 1)
    query = torch.arange(2, 62, device=device).view(1, 3, 20)
    answers = []
    for backend in (gpu.TritonBackend((7, 5)), Backend()):
        predictions = query.new_empty((1, 3, 20, 1), dtype=torch.int32)
        correct, loss = backend.score_episodes(table, table, support, query, (1,), predictions)
        answers.append((predictions, correct.long(), loss))
    assert_close(*answers, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_hashes_are_those_that_saved_transforms_hold(device, dtype):
    rows = (make_bank(1, 19, 140)[0].double() / 3).to(device, dtype)[:, 1:]
    assert torch.equal(gpu.TritonBackend().hash_rows(rows), Backend().hash_rows(rows))


@pytest.mark.parametrize("count", [9, 600, 2049])
def test_labels_are_renumbered_as_the_reference_does(device, count):
    values = torch.tensor([-(2**63), -100, -1, 7, 2**40, 2**63 - 1])
    labels = values[draw_indices(6, 3, count)].to(device)
    for query_labels in (None, labels.flip(1)[:, :5].contiguous()):
        found = gpu.TritonBackend().renumber(labels, query_labels)
        assert_close(found, Backend().renumber(labels, query_labels))


@pytest.mark.parametrize(
    ("labels", "message"), [([3, 5], "holds 4, which no support"), ([4, -100], "one class")]
)
def test_labels_that_give_no_loss_are_refused(device, labels, message):
    with pytest.raises(ValueError, match=message):
        gpu.TritonBackend().renumber(*(torch.tensor(x, device=device) for x in (labels, [4])))


FEATURES = {
    "plain": lambda bank: bank,
    "unit": lambda bank: torch.nn.functional.normalize(bank, dim=2),
    "offset": lambda bank: bank + 1e4,
    "narrow": lambda bank: bank[..., :2],
    "tiny": lambda bank: bank * 1e-20,
    "huge": lambda bank: bank[..., :2] * 1e8,
    "constant": lambda bank: bank * 0 + 1,
}


@pytest.mark.not_simulated
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's overflows
@pytest.mark.parametrize("head", ["ridge(alpha=0.1)", "kernel(gamma=0.7)"])
@pytest.mark.parametrize(
    ("features", "ways", "shots"), [("unit", 17, [2]), *((name, 3, [1, 4]) for name in FEATURES)]
)
def test_regression_heads_decide_as_float64_does(device, monkeypatch, head, features, ways, shots):
    bank = FEATURES[features](make_bank(ways, 8, 24))
    options = {"head": head, "ways": ways, "shots": shots, "queries": 4, "episodes": 1}
    with patch.object(Sweep, "__call__", autospec=True, side_effect=Sweep.__call__) as in_torch:
        found = fp.evaluate(bank.to(device), by_class=True, **options)
    assert in_torch.called == (features in ("tiny", "huge", "constant"))  # the kernel declines them
    monkeypatch.setenv("FASTPROTO_BACKEND", "reference")
    expected = fp.evaluate(bank.double().to(device), by_class=True, **options)
    assert found.backend.startswith("Triton")
    np.testing.assert_array_equal(found.by_class.accuracy, expected.by_class.accuracy)
    np.testing.assert_array_equal(found.per_episode, expected.per_episode)
    np.testing.assert_allclose(found.loss, expected.loss, rtol=1e-5)

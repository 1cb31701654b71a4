"""Every back end's decisions and losses against float64."""

import numpy as np
import pytest
import torch
from oracles import assert_matches_float64, make_bank

import fastproto as fp
from fastproto.kernels import cpp

# ways, shots, queries, dim
SHAPES = [
    (5, range(1, 11), 15, 64),
    (2, [1], 1, 1),
    (3, [37], 2, 7),
    (3, range(1, 20), 3, 17),
    (20, range(1, 6), 5, 33),
    (5, [5], 15, 700),
    (35, [1, 5, 20], 5, 24),
    (2, [40, 3], 70, 9),
    (66, [1], 2, 16),
    (30, [1, 2], 5, 5),
]


@pytest.mark.parametrize(("ways", "shots", "queries", "dim"), SHAPES)
def test_shapes(device, route, ways, shots, queries, dim):
    bank = make_bank(ways + 1, max(shots) + queries + 1, dim).to(device)
    result = fp.evaluate(bank, ways=ways, shots=shots, queries=queries, episodes=3)
    assert_matches_float64(bank, result)


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes(device, route, seed):
    rng = np.random.default_rng(seed)
    ways, queries, dim = rng.integers(2, 14), rng.integers(1, 20), rng.integers(1, 150)
    shots = rng.choice(np.arange(1, 14), rng.integers(1, 6), replace=False)
    dtype = [torch.float32, torch.float16, torch.bfloat16, torch.float64][seed % 4]
    bank = make_bank(14, 34, dim, seed).to(device, dtype)
    result = fp.evaluate(bank, ways=ways, shots=shots, queries=queries, episodes=3, seed=seed)
    assert_matches_float64(bank, result)


@pytest.mark.parametrize(
    ("ways", "shots", "queries", "dim"),
    [(1000, [1, 2], 1, 100), (3, [1, 4], 5, 30_001), (90, [1, 2, 3], 3, 800), (4, [400], 9, 50)],
)
def test_large_shapes(hardware, route, ways, shots, queries, dim):
    bank = make_bank(ways, max(shots) + queries, dim).to(hardware)
    result = fp.evaluate(bank, ways=ways, shots=shots, queries=queries, episodes=3)
    assert_matches_float64(bank, result)


def with_outlier(bank, size):
    bank = bank.clone()
    bank[0, 0] *= size
    return bank


def in_clusters(bank, gap):
    return bank + gap * (torch.arange(len(bank)) % 2)[:, None, None]


HARD = {
    "offset": lambda bank: bank + 1e4,
    "float64 offset": lambda bank: bank.double() + 1e9,
    "small": lambda bank: bank * 1e-6,
    "large": lambda bank: bank * 1e6,
    "too small to square": lambda bank: bank * 1e-30,
    "too large to square": lambda bank: bank * 1e30,
    "near the largest float32": lambda bank: bank * (3e38 / bank.abs().max()),
    "beyond float32": lambda bank: bank.double() * 1e100,
    "float16": lambda bank: (bank * 5000).half(),
    "subnormal float16": lambda bank: (bank * 1e-5).half(),
    "bfloat16": lambda bank: bank.bfloat16(),
    "outlier": lambda bank: with_outlier(bank, 1e5),
    "huge outlier": lambda bank: with_outlier(bank, 1e25),
    "near clusters": lambda bank: in_clusters(bank, 10),
    "far clusters": lambda bank: in_clusters(bank, 1000),
    "tight far clusters": lambda bank: in_clusters(bank * 0.1, 30),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's overflows
@pytest.mark.parametrize("name", HARD)
def test_hard_features(device, route, name):
    bank = HARD[name](make_bank(4, 8, 40)).to(device)
    assert_matches_float64(bank, fp.evaluate(bank, shots=[1, 3], queries=4, episodes=4))


@pytest.mark.parametrize("name", HARD)
def test_hard_features_over_many_episodes(hardware, route, name):
    bank = HARD[name](make_bank(10, 40, 200)).to(hardware)
    assert_matches_float64(bank, fp.evaluate(bank, shots=[1, 3, 10], episodes=300))


def test_near_ties_follow_float64(device, route):
    # Each query is a float32 rounding away from the plane between the two supports.
    support = make_bank(2, 1, 48)
    axis = (support[1] - support[0]).double()
    noise = make_bank(2, 24, 48, seed=1).double()
    query = support.double().mean(0) + noise - (noise @ axis.T) * axis / axis.square().sum()
    bank = torch.cat([support, query.float()], 1).to(device)
    rows = np.arange(50).reshape(1, 2, 25)
    assert_matches_float64(
        bank, fp.evaluate(bank, replay=fp.Episodes(rows[..., :1], rows[..., 1:]))
    )


@pytest.mark.parametrize("value", [0.0, 0.1, 1e4])
def test_constant_features_score_exactly_chance(device, route, value):
    bank = torch.full((4, 6, 5), value, device=device)
    result = fp.evaluate(bank, shots=[1, 3], queries=2, episodes=2)
    np.testing.assert_array_equal(result.per_episode, 0.25)
    np.testing.assert_allclose(result.loss, np.log(4))


def test_one_hot_classes_with_one_query(device, route):
    bank = torch.eye(5, device=device)[:, None].expand(5, 2, 5)
    assert fp.evaluate(bank, shots=1, queries=1, episodes=2).accuracy == [1.0]


def test_close_points_far_from_the_origin(device, route):
    bank = torch.tensor([[[512695.0]] * 2, [[512804.0]] * 2], device=device)
    result = fp.evaluate(bank, episodes=2)
    assert result.accuracy == [1.0]
    assert result.loss == pytest.approx(0, abs=1e-6)


def test_strided_rows_are_read_in_place(device, route):
    wide = make_bank(5, 8, 50).to(device)
    wide[..., :3] = wide[..., 40:] = float("nan")
    bank = fp.FeatureBank(wide[..., 3:40])
    assert bank.features.data_ptr() == wide[..., 3:].data_ptr()
    assert_matches_float64(wide[..., 3:40], fp.evaluate(bank, shots=[2], episodes=2))


def test_triton_averages_in_several_passes(monkeypatch):
    score = pytest.importorskip("fastproto.kernels.gpu.score")
    monkeypatch.setenv("FASTPROTO_BACKEND", "triton")
    monkeypatch.setattr(score, "_PROTOTYPE_BYTES", 2 * 4 * 3 * 10)
    bank = make_bank(4, 75, 10).to("cuda" if torch.cuda.is_available() else "cpu")
    assert_matches_float64(bank, fp.evaluate(bank, ways=3, shots=70, queries=5, episodes=5))


def test_a_table_is_used_only_where_pairs_of_rows_recur(monkeypatch):
    steps, choose = [], cpp.tabulating_step
    monkeypatch.setattr(cpp, "tabulating_step", lambda *x: steps.append(choose(*x)) or steps[-1])
    for rows in (30, 3000):
        fp.evaluate(make_bank(8, rows, 256), episodes=1000)
    assert [step > 0 for step in steps] == [True, False]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cifarfs_resnet18", [66.0, 86.9, 89.6]),
        ("clinc150_minilm", [86.9, 98.6, 99.2]),
        ("cifarfs_protonet10", [46.3, 69.6, 75.0]),
    ],
)
@pytest.mark.not_simulated
def test_real_banks(hardware, shared_data, name, expected):
    bank = fp.load(shared_data / f"{name}.npz").to(hardware)
    result = fp.evaluate(bank, shots=[1, 5, 10])
    np.testing.assert_allclose(100 * result.accuracy, expected, atol=0.4)
    assert_matches_float64(bank.features, fp.evaluate(bank, episodes=500))

"""Class statistics and the theory built on them."""

import itertools
import json
import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from oracles import WORKED_LABELS, WORKED_ROWS, literal_stats, make_bank, ragged_classes
from threadpoolctl import threadpool_info

import fastproto as fp
from fastproto.kernels import Backend, backend_for


def assert_stats(stats, rows, labels, tolerance):
    for got, want in zip(
        ("means", "between", "within", "total"), literal_stats(rows, labels), strict=True
    ):
        assert_allclose(getattr(stats, got).cpu(), want, rtol=0, atol=tolerance * abs(want).max())


def test_worked_values(hardware, algebra):
    stats = fp.class_stats(WORKED_ROWS, WORKED_LABELS, device=hardware)
    assert (stats.classes.tolist(), stats.counts.tolist()) == ([0, 1, 2], [4, 5, 6])
    assert stats.backend == algebra
    assert_allclose(stats.between.cpu(), [[5.0775, -2.283333], [-2.283333, 6.638889]], atol=1e-6)
    assert_allclose(stats.within.cpu(), [[0.881389, 0.138889], [0.138889, 1.768519]], atol=1e-6)

    found = fp.diagnose(WORKED_ROWS, WORKED_LABELS, shots=2, episodes=10, device=hardware)
    assert found.variance_ratio == pytest.approx(4.421433, abs=1e-6)
    assert_allclose(found.eigenvalues, [10.350223, 4.298665], atol=1e-6)
    assert found.intrinsic_dim == 2
    bounds = [found.bounds[name][0] for name in ("gaussian", "moment", "hou_sato")]
    assert_allclose(bounds, [0.377319, 0.462270, 0.103719], atol=1e-6)
    assert 4 * 11.112963**2 / sum(found.terms.values()) == pytest.approx(0.103719, abs=1e-6)
    assert_allclose(fp.theory.vc_gap(3, [100]), 0.332119, atol=1e-6)
    assert fp.theory.vc_gap(5, [1]) == np.inf


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        (torch.double, 1, 0),
        (torch.float, 1, 1e5),
        (torch.float, 1e-30, 0),
        (torch.float, 1e30, 0),
        (torch.half, 1, 50),
        (torch.bfloat16, 1, 0),
    ],
)
def test_unbalanced_classes_in_chunks(hardware, algebra, monkeypatch, dtype, scale, offset):
    monkeypatch.setattr(fp.FeatureBank, "chunk_rows", lambda *_: 1)
    rows, labels = ragged_classes(9, 70, least=250)
    stored = torch.from_numpy(rows * scale + offset).to(hardware, dtype)
    tolerance = 1e-12 if dtype == torch.double else 2e-6
    assert_stats(fp.class_stats(stored, labels), stored.double().cpu(), labels, tolerance)


def test_each_back_end_and_thread_count_gives_the_same_covariances(device, threads):
    rows, labels = ragged_classes(5, 70, least=200)
    found = []
    for count in (1, 3):
        threads(count)
        found.append(fp.class_stats(rows.astype(np.float32), labels, device=device))
    assert_stats(found[0], rows.astype(np.float32).astype(float), labels, 2e-6)
    assert_allclose(found[0].within.cpu(), found[1].within.cpu(), rtol=1e-12)


def test_a_solver_leaves_the_threads_of_blas_as_they_were():
    before = threadpool_info()
    fp.PCA().fit(make_bank())
    assert threadpool_info() == before


def test_a_split_is_selected_and_classes_are_sorted():
    rows, labels = ragged_classes()
    bank = fp.FeatureBank(rows, labels, split={c: "train" if c % 2 else "test" for c in range(7)})
    stats = fp.class_stats(bank, split="train")
    assert stats.classes.tolist() == [1, 3, 5]
    assert_stats(stats, rows[labels % 2 == 1], labels[labels % 2 == 1], 1e-12)


def test_a_memory_mapped_bank_is_never_copied(tmp_path):
    rows = np.random.default_rng(0).standard_normal((100_000, 256), np.float32)
    np.save(tmp_path / "rows.npy", rows)
    mapped, labels = np.load(tmp_path / "rows.npy", mmap_mode="r"), np.arange(100_000) % 9
    with torch.profiler.profile(profile_memory=True) as trace:
        tracemalloc.start()
        chain = fp.Chain("l2+est").fit(mapped, labels)
        in_numpy = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    in_torch = max(event.self_cpu_memory_usage for event in trace.events())
    assert max(in_numpy, in_torch) < rows.nbytes / 4
    assert chain(rows[:3]).shape == (3, 8)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float, torch.double])
def test_row_hashes_depend_on_the_values_alone(device, dtype):
    rows = torch.cat([torch.eye(300)[:, :299], -torch.eye(299), 2 * torch.eye(299)])
    hashes = backend_for(device).hash_rows(rows.to(device, dtype)).cpu()
    assert torch.equal(hashes, Backend().hash_rows(rows))
    assert len(hashes.unique()) == len(rows)


def test_the_moment_bound_uses_the_exact_variance_of_the_margin():
    # Every pair of classes, query and one-shot supports, all drawn with replacement.
    rows, labels = ragged_classes(3, 4, least=3)
    rows[labels == 0] += 5
    groups, first, second = [rows[labels == c] for c in range(3)], [], []
    for a, b in itertools.product(groups, repeat=2):
        to_own, to_other = (((a[:, None] - x[None]) ** 2).sum(2) for x in (a, b))
        margins = to_other[:, None, :] - to_own[:, :, None]
        first.append(margins.mean())
        second.append((margins**2).mean())
    noise = (2 / 3) * np.mean([group.var(0).sum() / (len(group) - 1) for group in groups])
    expected = (np.mean(first) - 2 * noise) ** 2 / np.mean(second)
    assert fp.diagnose(rows, labels, shots=1, episodes=2).bounds["moment"] == pytest.approx(
        expected
    )


def test_bounds_lie_below_the_measured_accuracy(hardware):
    found = fp.diagnose(make_bank(30, 60, 16, spread=1.5).to(hardware), episodes=1000)
    assert all(
        (bound > 0).all() and (bound < found.accuracy).all() for bound in found.bounds.values()
    )
    assert "Gaussian classes" in str(found)
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["vc_gap"][0] is None


@pytest.mark.parametrize("bank", [make_bank(40, 3, 500, spread=0), torch.ones(3, 4, 2)])
def test_noise_and_constants_guarantee_nothing(bank):
    assert all(bound.max() < 0.05 for bound in fp.diagnose(bank, episodes=10).bounds.values())


def test_diagnosis_after_a_transform():
    bank = make_bank(10, 40, 12, spread=3)
    found, direct = (
        fp.diagnose(bank, transform="l2", ways=3, episodes=50),
        fp.diagnose(bank / bank.norm(dim=2, keepdim=True), ways=3, episodes=50),
    )
    assert found.variance_ratio == pytest.approx(direct.variance_ratio)
    assert_allclose(found.bounds["moment"], direct.bounds["moment"], rtol=1e-5)
    two_way = fp.diagnose(bank, transform="l2", episodes=50).bounds["moment"]
    assert_allclose(found.bounds["moment"], 1 - 2 * (1 - two_way))
    assert found.terms["norm"].max() < 1e-10
    with pytest.raises(ValueError, match="not for ridge"):
        fp.diagnose(bank, transform="ridge")

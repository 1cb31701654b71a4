"""Transforms in `evaluate`, and `compare`."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_bank

import fastproto as fp
from fastproto.data.stats import Moments

BANK, BASE = make_bank(), make_bank(12, seed=1)
BASE_ROWS, BASE_LABELS = BASE.flatten(0, 1), np.arange(12).repeat(30)
WITH_SPLIT = fp.FeatureBank(
    torch.cat([BASE, BANK]), split={c: "train" if c < 12 else "test" for c in range(20)}
)


@pytest.mark.parametrize(
    "options",
    [
        {"base": BASE},
        {"base": (BASE_ROWS.numpy(), BASE_LABELS.astype(str).tolist())},
        {"base": dict(enumerate(BASE))},
        {"base": WITH_SPLIT},
        {"base": fp.FeatureBank(BASE, split=dict.fromkeys(range(12), "val"))},
        {"base": BASE, "transform": fp.EST() + fp.L2()},
        {"transform": torch.nn.Sequential(fp.EST().fit(WITH_SPLIT), fp.L2())},
        {"features": WITH_SPLIT},
    ],
)
def test_every_way_to_give_a_base(hardware, options):
    expected = fp.evaluate(fp.Chain("est+l2").fit(BASE)(BANK), episodes=50)
    defaults = {"features": BANK, "transform": "est+l2", "episodes": 50, "device": hardware}
    result = fp.evaluate(**defaults | options)
    assert_allclose(result.accuracy, expected.accuracy, atol=3e-4)
    assert result.method == "est+l2"


def test_a_missing_base_is_explained():
    with pytest.raises(ValueError, match=r"est\+l2 must be fitted on other classes.*base="):
        fp.evaluate(BANK, transform="est+l2")
    with pytest.raises(ValueError, match="base has width 5"):
        fp.evaluate(BANK, transform="est", base=BASE[..., :5])


def test_compare_is_evaluate_on_shared_episodes(hardware):
    sweep = fp.EST(dim=3)
    methods = ["none", "est+l2", "l2+logistic", sweep, (fp.L2(), fp.heads.Ridge(3))]
    options = {"shots": [1, 5], "episodes": 40, "base": BASE, "device": hardware}
    table = fp.compare(BANK, methods=methods, **options)
    assert list(table) == ["none", "est+l2", "l2+logistic", "est(dim=3)", "l2+ridge(alpha=3.0)"]
    for method in methods:
        alone = fp.evaluate(BANK, transform=method, **options)
        assert_array_equal((table[method] - alone).per_episode, 0)
    assert not sweep.is_fitted
    assert json.loads(json.dumps(table.to_dict()))["best"] == list(table.best.values())


def test_statistics_are_computed_once(monkeypatch):
    passes, scatter = [], Moments._residual_scatter
    monkeypatch.setattr(
        Moments, "_residual_scatter", lambda *given: passes.append(1) or scatter(*given)
    )
    table = fp.compare(WITH_SPLIT, episodes=5)
    assert len(passes) == 1
    assert {"none", "l2", "center+l2", "pca", "est", "est+l2", "lda", "lda+l2"} < set(table)
    assert "Fitted on 12 train classes" in str(table)
    assert list(fp.compare(BANK, episodes=5)) == ["none", "l2", "episode-est+l2", "episode-lda+l2"]


def test_marks_follow_the_paired_interval():
    methods = ["est(dim=1)", "none", "pca(dim=24)", "l2", "pca(dim=23)"]
    table = fp.compare(
        BANK, base=BASE, methods=methods, shots=[1, 5], episodes=60, interval="episodes"
    )
    for place, k in enumerate(table.shots):
        best = max(table, key=lambda name: table[name].accuracy[place])
        gaps = {
            name: (table[best].per_episode - table[name].per_episode)[:, place] for name in table
        }
        close = {
            name for name, gap in gaps.items() if gap.mean() <= 1.96 * gap.std(ddof=1) / 60**0.5
        }
        assert (table.best[k], set(table.contenders[k])) == (best, close)
    rows = [line for line in str(table).splitlines() if line.startswith(tuple(methods))]
    assert "".join(rows).count("*") == 3
    assert "~" in "".join(rows[1:])
    assert not {"*", "~"} & set(rows[0])


EXPECTED = {
    "l2": [72.7, 87.8, 90.1, 94.6, 99.0, 99.3],
    "center+l2": [74.7, 87.9, 90.2, 95.3, 99.0, 99.3],
    "pca": [69.1, 85.8, 88.3, 88.9, 97.7, 98.4],
    "est": [70.8, 86.0, 88.2, 90.8, 97.9, 98.5],
    "est+l2": [73.4, 86.5, 88.5, 92.6, 98.3, 98.8],
    "lda": [72.2, 86.4, 88.2, 90.7, 97.8, 98.4],
    "lda+l2": [77.4, 87.5, 89.1, 92.9, 98.3, 98.7],
}


def test_real_banks(hardware, shared_data):
    files = [shared_data / f"{name}.npz" for name in ("cifarfs_resnet18", "clinc150_minilm")]
    tables = [fp.compare(file, shots=[1, 5, 10], device=hardware) for file in files]
    for name, expected in EXPECTED.items():
        assert_allclose(
            100 * np.concatenate([table[name].accuracy for table in tables]), expected, atol=0.5
        )

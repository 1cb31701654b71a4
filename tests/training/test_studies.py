import json
from statistics import fmean, stdev

import numpy as np
import pytest

import fastproto as fp
from fastproto.training.studies import lab
from fastproto.training.trainer import Trainer
from training.pictures import patterns

QUICK = {"episodes": 2, "ways": 3, "queries": 2, "test_episodes": 20, "device": "cpu"}


@pytest.fixture
def images():
    """Named as a standard set, so that the tables have published figures."""
    made = patterns(train=12)
    return made.with_split(made.split, "mini-imagenet")


def row_of(table, *labels):
    (row,) = [row for row in table.rows if tuple(row[: len(labels)]) == labels]
    return dict(zip(table.header, row, strict=True))


def test_caos_tables_hold_each_networks_figures(images, tmp_path, monkeypatch):
    study = fp.reproduce("cao", images, tmp_path, **QUICK)
    accuracy, geometry, sweep = study.tables
    assert [row[0] for row in geometry.rows] == ["1", "5", "10", "1-10", "5, FC-60"]
    assert len(accuracy.rows) == 4 * 3 + 1

    bank = fp.extract(tmp_path / "protonet-conv4-5shot" / "seed0", images, device="cpu")
    expected = fp.evaluate(bank, transform="est", episodes=20)
    row = row_of(accuracy, "5", "est")
    assert row["3-shot"] == f"{100 * expected.at(3).accuracy:.2f}"
    assert row["average"] == f"{100 * expected.average:.2f} ± {100 * expected.average_ci95:.2f}"
    assert row["published 1 / 5 / 10 / average"] == "50.22 / 68.25 / 73.29 / 66.60"

    base = bank.select("train")
    rows = base.features.double().numpy().reshape(12, 12, -1)
    ratio = rows.mean(1).var(0).sum() / rows.var(1).mean(0).sum()
    spectrum = np.linalg.eigvalsh(np.cov(rows.reshape(144, -1).T))[::-1]
    dimension = 1 + (spectrum.cumsum() < 0.9 * spectrum.sum()).sum()
    assert list(row_of(geometry, "5").values()) == ["5", f"{ratio:.3f}", str(dimension)]
    swept = fp.evaluate(bank, transform=fp.EST(10, 0.1).fit(base), split="val", episodes=20)
    assert row_of(sweep, "10")["ρ = 0.1"] == f"{100 * swept.average:.2f}"

    monkeypatch.delattr(Trainer, "step")  # the same call again trains and extracts nothing
    monkeypatch.delattr(lab, "extract")
    again = fp.reproduce("cao", images, tmp_path, **QUICK)
    assert str(again) == str(study)
    assert json.dumps(again.to_dict()) == json.dumps(study.to_dict())


def test_stored_scores_follow_the_settings(tmp_path):
    images, options = patterns(val=0), QUICK | {"shots": 1}
    first, longer, wider = (
        fp.reproduce("cao", images, tmp_path, **options | change).scores["protonet-conv4-1shot"][0]
        for change in ({}, {"episodes": 4}, {"episodes": 4, "test_episodes": 30})
    )
    assert longer["variance_ratio"] != first["variance_ratio"]
    assert (longer["none"]["episodes"], wider["none"]["episodes"]) == (20, 30)


def test_hou_and_satos_table_averages_the_seeds(images, tmp_path):
    options = QUICK | {"backbone": "conv4", "epochs": 1, "batch_size": 64, "seeds": 2}
    (table,) = fp.reproduce("hou-sato", images, tmp_path, **options).tables
    assert len(table.rows) == 2 + 2 * 8
    banks = [
        fp.extract(tmp_path / "baseline++-conv4" / f"seed{n}", images, device="cpu") for n in (0, 1)
    ]
    for label, method, published in [
        ("lda+l2", {"transform": "lda+l2"}, "56.78 / 75.83"),
        ("trained head", {"head": "baseline++"}, "55.07 / 74.71"),
    ]:
        results = [fp.evaluate(b, shots=[1, 5], queries=7, episodes=20, **method) for b in banks]
        seeds = [100 * result.at(5).accuracy for result in results]
        row = row_of(table, "baseline++", label)
        assert row["5-shot"] == f"{fmean(seeds):.2f} ± {stdev(seeds):.2f}"
        assert row["published, ResNet-18"] == published
    assert stdev(seeds) > 0


@pytest.mark.parametrize(
    ("study", "options", "message"),
    [
        ("snell", {}, "study must be one of"),
        ("cao", {"seed": 1}, "no option 'seed'"),
        ("cao", {"epochs": 1}, "no epochs"),
        ("cao", {"shots": [1, 12]}, "needs 13 images"),
        ("hou-sato", {"batch_size": 1000}, "batch_size=1000"),
    ],
)
def test_a_bad_study_is_refused_before_any_training(study, options, message, images, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        fp.reproduce(study, images, tmp_path / "runs", **options)
    assert not (tmp_path / "runs").exists()

"""The commands fit, predict and suggest."""

import io
import json
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import ragged_classes
from typer.testing import CliRunner

import fastproto as fp
from fastproto.cli import app

ROWS, CODES = ragged_classes(7, 12, least=20)
LABELS = np.array(["g", "=f", "e", "007", "NA", "b", "a"])[CODES]
TESTS = ragged_classes(9, 12, seed=1)[0]
FRAME = pd.DataFrame(ROWS, columns=[f"f{i}" for i in range(12)])


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line):
    return CliRunner().invoke(app, line.split())


def printed(line):
    result = run(f"{line} --json")
    assert result.exit_code == 0, result.output
    return pd.DataFrame(json.loads(result.stdout))


def test_prototypes_across_formats():
    names = list("abcdefghijkl")
    frame = pd.DataFrame(ROWS, columns=names).assign(label=LABELS)
    frame[CODES < 5].to_csv("first.csv")
    frame[CODES >= 5][["label", *names[::-1]]].to_parquet("more.parquet")
    pd.DataFrame(TESTS, columns=names)[names[::-1]].assign(price=0.5).to_csv("new.csv")
    np.save("new.npy", TESTS)
    assert "5 classes" in run("fit first.csv --out model.npz --transform l2").stdout
    assert "exists" in run("fit more.parquet --out model.npz").stderr
    assert "7 classes" in run("fit more.parquet --out model.npz --update").stdout
    model = fp.PrototypeClassifier("l2").fit(ROWS, LABELS)
    printed = pd.read_csv(
        io.StringIO(run("predict model.npz new.csv").stdout),
        dtype={"label": str},
        keep_default_na=False,
    )
    assert printed["label"].tolist() == [x.replace("=", "'=") for x in model.predict(TESTS)]
    assert_allclose(printed["probability"], model.predict_proba(TESTS).max(1), atol=1e-4)
    records = json.loads(run("predict model.npz new.npy --json --out labels.csv").stdout)
    assert [record["label"] for record in records] == model.predict(TESTS).tolist()
    assert len(pd.read_csv("labels.csv")) == len(TESTS)
    assert "is an input" in run("predict model.npz new.csv --out new.csv").stderr
    frame.rename(columns={"c": "price"}).to_csv("other.csv")
    for line in ("predict model.npz other.csv", "fit other.csv --out model.npz --update"):
        assert "lack the columns 'c'" in run(line).stderr
    np.save("narrow.npy", TESTS[:, :4])
    assert "width 12, but these have width 4" in run("predict model.npz narrow.npy").stderr


def test_signed_labels_are_printed_as_they_are():
    Path("rows.csv").write_text("label,a,b\n-1,0.5,0.1\n+1,9.5,0.2\n-1+A1,0.1,9.5\n")
    run("fit rows.csv --out model.npz")
    with pytest.warns(UserWarning, match="not calibrated"):
        printed = run("predict model.npz rows.csv").stdout
    assert [line.split(",")[1] for line in printed.split()[1:]] == ["-1", "+1", "'-1+A1"]


def test_fit_is_auto_by_default_and_says_what_to_expect():
    FRAME.assign(label=LABELS).to_parquet("rows.parquet")
    model = fp.FewShotClassifier().fit(ROWS, LABELS)
    said = run("fit rows.parquet --out model.npz").stdout
    assert "method auto" in said
    assert f"accuracy to expect: {model.accuracy_:.1%}" in said
    assert f"all {len(ROWS)} training rows" in said
    np.save("new.npy", TESTS)
    assert_array_equal(printed("predict model.npz new.npy")["label"], model.predict(TESTS))
    assert "transductive" in run("fit rows.parquet --out other.npz --method tim").stderr
    assert not Path("other.npz").exists()


def test_a_base_fits_the_transform():
    base = fp.FeatureBank(*ragged_classes(8, 12, seed=3))
    base.save("base.npz")
    fp.FeatureBank(ROWS, CODES).save("rows.npz")
    run("fit rows.npz --out model.npz --method lda+ridge --base base.npz")
    model = fp.FewShotClassifier([fp.LDA().fit(base), "ridge"]).fit(ROWS, CODES)
    assert_allclose(
        fp.FewShotClassifier.load("model.npz").predict_proba(TESTS), model.predict_proba(TESTS)
    )


def test_predict_keeps_every_row_and_its_id_whatever_the_case_of_the_names():
    FRAME.assign(label=CODES).to_csv("rows.csv", index=False)
    run("fit rows.csv --out model.npz")
    new = FRAME[FRAME.columns[::-1]].rename(columns=str.upper)[:4].assign(id=["007", "b", "c", "d"])
    new.to_csv("new.csv", index=False)
    found = printed("predict model.npz new.csv")
    assert found["id"].tolist() == ["007", "b", "c", "d"]
    assert_array_equal(found["label"], fp.FewShotClassifier.load("model.npz").predict(ROWS[:4]))
    lines = FRAME[:3].to_csv(index=False).splitlines()
    Path("gap.csv").write_text("\n".join([*lines[:2], "," * 11, *lines[2:]]))
    refused = run("predict model.npz gap.csv")
    assert (refused.exit_code, refused.stdout) == (1, "")


def test_one_label_in_three_spellings_is_one_class():
    FRAME.assign(label=CODES).to_csv("first.csv", index=False)
    FRAME.assign(label=CODES * 1.0).to_csv("floats.csv", index=False)
    FRAME.assign(label=CODES).to_parquet("integers.parquet")
    run("fit first.csv --out model.npz --method l2")
    for name in ("floats.csv", "integers.parquet"):
        run(f"fit {name} --out model.npz --update")
    assert_array_equal(fp.FewShotClassifier.load("model.npz").class_counts_, 3 * np.bincount(CODES))


def test_an_update_reads_the_columns_that_the_model_was_fitted_on():
    FRAME.assign(label=CODES, year=2000 + np.arange(len(CODES)) % 7).to_csv("rows.csv", index=False)
    run("fit rows.csv --out model.npz --feature-columns -year")
    run("fit rows.csv --out model.npz --update")
    assert_array_equal(fp.FewShotClassifier.load("model.npz").class_counts_, 2 * np.bincount(CODES))


def test_simultaneous_updates_are_all_kept_and_so_is_the_mode():
    for code in range(6):
        fp.FeatureBank(ROWS[code == CODES], CODES[code == CODES]).save(f"{code}.npz")
    run("fit 0.npz --out model.npz")
    Path("model.npz").chmod(0o600)
    lines = [f"fit {code}.npz --out model.npz --update".split() for code in range(1, 6)]
    threads = [
        threading.Thread(target=app, args=(x,), kwargs={"standalone_mode": False}) for x in lines
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert fp.FewShotClassifier.load("model.npz").classes_.tolist() == [*range(6)]
    assert Path("model.npz").stat().st_mode & 0o777 == 0o600


def test_predict_replaces_no_model_and_refuses_another_models_features():
    fp.FeatureBank(ROWS, CODES, model="first").save("rows.npz")
    fp.FeatureBank(TESTS, model="second").save("new.npz")
    for name in ("model.npz", "other.npz"):
        run(f"fit rows.npz --out {name} --method l2")
    assert "would be lost" in run("predict model.npz rows.npz --out other.npz").stderr
    assert fp.FewShotClassifier.load("other.npz").embedding_model_ == "first"
    assert "must come from 'first'" in run("predict model.npz new.npz").stderr


def test_rejected_rows_have_no_label():
    fp.FeatureBank(ROWS, CODES).save("rows.npz")
    run("fit rows.npz --out model.npz --reject 0.1")
    np.save("new.npy", np.concatenate([TESTS, ROWS[:5]]))
    expected = fp.FewShotClassifier(reject=0.1).fit(ROWS, CODES).predict("new.npy")
    labels = [
        record["label"] for record in json.loads(run("predict model.npz new.npy --json").stdout)
    ]
    assert labels == expected.tolist()
    assert 0 < labels.count(None) < len(labels)


def test_suggest_prints_rows_and_ids():
    FRAME.assign(id=[f"r{row}" for row in range(len(ROWS))]).to_parquet("pool.parquet")
    found = printed("suggest pool.parquet -n 9")
    assert_array_equal(found["row"], fp.suggest(ROWS, 9))
    assert found["id"].tolist() == [f"r{row}" for row in found["row"]]
    fp.FewShotClassifier().fit(ROWS[::2], CODES[::2]).save("model.npz")
    assert (printed("suggest pool.parquet -n 30 --model model.npz")["row"] % 2 == 1).all()

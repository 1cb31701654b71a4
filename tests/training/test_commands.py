import json

import pytest
import torch
from typer.testing import CliRunner

import fastproto as fp
from fastproto.cli import app
from training.pictures import patterns, write_folder


def command(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu"])


def test_a_folder_becomes_a_bank_in_two_commands(tmp_path):
    data = write_folder(tmp_path / "set", patterns(each=5), with_split=True)
    run, out = tmp_path / "run", tmp_path / "new" / "features.npz"
    trained = command("train", data, "--out", run, "--shots", "1-3", "--ways", 4, "--episodes", 3)
    assert trained.exit_code == 0, trained.output
    assert "weights of step 3, validation" in trained.stdout
    assert (fp.load_run(run).recipe.shots, fp.load_run(run).recipe.ways) == ((1, 2, 3), 4)
    assert command("extract", run, data, "--out", out).exit_code == 0
    assert torch.equal(fp.load(out).features, fp.extract(run, data, device="cpu").features)
    assert "5 of 5 test classes" in str(fp.evaluate(out))

    for arguments, message in [
        (("train", data, "--out", run), "already holds a run"),
        (("train", data, "--out", tmp_path / "other", "--shots", "few"), "--shots"),
        (("train", data, "--out", tmp_path / "other", "--learning-rate", 1e30), "no longer finite"),
        (("extract", run, data, "--out", out), "--overwrite"),
        (("extract", data, data, "--out", tmp_path / "other.npz"), "is not a run"),
    ]:
        refused = command(*arguments, "--no-progress")
        assert refused.exit_code == 1
        assert refused.stderr.startswith("Error: ")
        assert refused.stderr.count("\n") == 1
        assert message in refused.stderr
    assert command("extract", run, data, "--out", out, "--split=val", "--overwrite").exit_code == 0
    assert len(fp.load(out).classes) == 3


@pytest.mark.parametrize("as_json", [False, True])
def test_reproduce_prints_tables_or_json(as_json, tmp_path):
    patterns(val=0, each=4).save(data := tmp_path / "set.npz")
    options = ["--shots", 1, "--episodes", 1, "--test-episodes", 10, *["--json"] * as_json]
    shown = command("reproduce", "cao", data, "--out", tmp_path / "runs", *options)
    assert shown.exit_code == 0, shown.output
    if as_json:
        runs = json.loads(shown.stdout)["runs"]
        assert list(runs) == ["protonet-conv4-1shot", "protonet-fc60-1shot"]
    else:
        assert "variance ratio" in shown.stdout
        assert "not swept" in shown.stdout
        assert "published" not in shown.stdout


def test_extract_never_replaces_its_input(tmp_path):
    patterns(each=4).save(data := tmp_path / "set.npz")
    before, run = data.read_bytes(), tmp_path / "run"
    assert command("train", data, "--out", run, "--episodes", 1).exit_code == 0
    (tmp_path / "link.npz").symlink_to(data)
    (tmp_path / "weights.npz").symlink_to(run / "best.pt")
    for out in (data, tmp_path / "link.npz", tmp_path / "weights.npz"):
        assert "is an input" in command("extract", run, data, "--out", out, "--overwrite").stderr
    assert data.read_bytes() == before

import contextlib
import itertools
import json
import shutil
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

import fastproto as fp
from fastproto.training import journal, loop, runs
from fastproto.training.backbones import BACKBONES
from training.pictures import Perceptron, assert_same_run, patterns, quick_run

STORED = Path(__file__).parent / "stored"


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    "options",
    [
        {"shots": [1, 2], "episodes": 7, "validate_every": 3, "halve_every": 2},
        {"method": "baseline++", "optimizer": "sgd", "schedule": "cosine", "weight_decay": 0.1},
    ],
    ids=["protonet", "baseline++"],
)
def test_a_run_stopped_at_any_write_resumes_to_the_same_bits(options, tmp_path, monkeypatch):
    images, write = patterns(), runs.atomic_write
    monkeypatch.setattr(loop, "RECORD_EVERY", 2)
    quick_run(images, tmp_path / "whole", backbone=Perceptron(), **options)
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    for fatal in itertools.count():
        writes, out = itertools.count(), tmp_path / str(fatal)

        def dying_write(path, writes=writes, fatal=fatal):
            if next(writes) == fatal:
                raise Killed
            return write(path)

        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(runs, "atomic_write", dying_write)
            patch.setattr(journal, "atomic_write", dying_write)
            quick_run(images, out, backbone=Perceptron(), **options)
            break
        quick_run(images, out, backbone=Perceptron(seed=min(fatal, 1)), resume=True, **options)
        assert_same_run(out, tmp_path / "whole")
    assert fatal > 8


def test_a_killed_command_resumes_to_the_same_bits(tmp_path):
    patterns().save(data := tmp_path / "set.npz")
    options = {"episodes": 30, "validate_every": 2, "shots": 1, "queries": 1, "device": "cpu"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    out = tmp_path / "killed"
    command = [sys.executable, "-m", "fastproto", "train", data, "--out", out, *flags]
    with subprocess.Popen(command) as child:
        while child.poll() is None and not (out / "best.pt").exists():
            time.sleep(0.002)
        child.kill()
    assert torch.load(out / "last.pt")["step"] < 30
    (out / ".last.pt.00000000.partial").write_text("as a system with no unnamed files leaves")
    fp.train(data, out, resume=True, device="cpu")
    fp.train(data, tmp_path / "whole", **options)
    assert_same_run(out, tmp_path / "whole")
    assert not list(out.glob("*.partial"))


def test_a_finished_run_can_be_made_longer(tmp_path):
    images = patterns()
    quick_run(images, tmp_path / "whole", episodes=6, validate_every=3)
    quick_run(images, tmp_path / "parts", episodes=3, validate_every=3)
    quick_run(images, tmp_path / "parts", episodes=6, resume=True)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_cosine_run_keeps_its_length(tmp_path):
    quick_run(patterns(), tmp_path, schedule="cosine", episodes=2)
    with pytest.raises(ValueError, match="it has episodes=2, not 4"):
        quick_run(patterns(), tmp_path, episodes=4, resume=True)


def test_an_old_run_is_never_overwritten(tmp_path):
    images, out = patterns(), tmp_path / "run"
    quick_run(images, out)
    before = {path: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(FileExistsError, match="already holds a run"):
        quick_run(images, out)
    for change in ({"seed": 1}, {"episodes": 5}, {"backbone": "fc60"}, {"shots": 1}):
        with pytest.raises(ValueError, match=f"other settings: it has {next(iter(change))}="):
            quick_run(images, out, resume=True, **change)
    with pytest.raises(ValueError, match="other settings: it has method='protonet'"):
        fp.train(images, out, resume=True, method="baseline")
    with pytest.raises(ValueError, match="other images"):
        quick_run(patterns(seed=1), out, resume=True)
    with runs.claim_folder(out, True), pytest.raises(FileExistsError, match="another process"):
        quick_run(images, out, resume=True)
    assert quick_run(images, out, resume=True).step == 6
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    (out / "last.pt").unlink()
    with pytest.raises(FileExistsError, match="choose another folder"):
        quick_run(images, out, resume=True)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_bad_checkpoints_are_explained_and_run_no_code(tmp_path):
    good = (quick_run(patterns(), tmp_path / "run").path / "best.pt").read_bytes()
    path, middle = tmp_path / "bad.pt", len(good) // 2
    for damaged in (b"", good[:middle], good[:middle] + bytes(4) + good[middle + 4 :]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"bad\.pt is damaged"):
            fp.load_run(path)
    for contents, message in [
        ({"weights": Touch(tmp_path / "ran")}, "more than tensors"),
        ({"weights": {}}, "not a checkpoint"),
        ({"format": runs.FORMAT, "version": runs.VERSION + 1}, "upgrade fastproto"),
    ]:
        torch.save(contents, path)
        with pytest.raises(ValueError, match=message):
            fp.load_run(path)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(FileNotFoundError, match="is not a run"):
        fp.load_run(tmp_path)


def test_a_run_stored_in_version_1_opens_and_resumes(tmp_path):
    out = shutil.copytree(STORED / "version1", tmp_path / "run")
    images = fp.load_images(out / "images.npz")
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 3))
    found = fp.extract(fp.load_run(out, module), images).features
    np.testing.assert_allclose(found, fp.load(out / "features.npz").features, atol=1e-5)
    run = fp.train(images, out, backbone=module, epochs=2, resume=True, device="cpu")
    assert [record["step"] for record in run.metrics] == [2, 4]


@pytest.mark.parametrize("name", BACKBONES)
def test_backbones_still_read_the_weights_of_version_1(name):
    """The weights are too large to store, so they are made from their names and shapes."""
    expected = json.loads((STORED / "version1" / "backbones.json").read_text())[name]
    np.testing.assert_allclose(features_of_named_weights(name), expected, rtol=1e-6)


def features_of_named_weights(name):
    def wave(shape, phase):
        return torch.arange(shape.numel(), dtype=torch.float64).add(phase).sin().view(shape)

    network = fp.build_backbone(name, 3, (32, 32)).double().eval()
    for key, weight in network.state_dict().items():
        values = wave(weight.shape, zlib.crc32(key.encode()) % 1000)
        weight.copy_(values / weight[0].numel() ** 0.5 if weight.ndim > 1 else 1 + values / 2)
    with torch.no_grad():
        features = network(wave(torch.Size([1, 3, 32, 32]), 0))
    return [features.sum().item(), (features * wave(features.shape, 0)).sum().item()]

"""Starting from an earlier run."""

import shutil

import pytest
import torch
from typer.testing import CliRunner

import fastproto as fp
from fastproto.cli import app
from training.pictures import Perceptron, assert_same_run, patterns, quick_run, write_folder

STILL = {"optimizer": "sgd", "learning_rate": 1e-30, "episodes": 1}  # the weights stay as they are


def assert_same_weights(one, other):
    torch.testing.assert_close(list(one.backbone.parameters()), list(other.backbone.parameters()))


def test_protonet_starts_from_a_baselines_network_and_reopens_alone(tmp_path):
    patterns(each=4).save(data := tmp_path / "set.npz")
    network = {"backbone": "fc60", "size": 32, "normalize": "imagenet"}
    base = quick_run(data, tmp_path / "base", method="baseline", **network)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in STILL.items()]
    arguments = ["train", data, "--out", tmp_path / "run", "--init", base.path, *flags]
    done = CliRunner().invoke(app, [*map(str, arguments), "--device=cpu"])
    assert done.exit_code == 0, done.output
    with pytest.raises(ValueError, match="has a fc60, not a conv4"):
        quick_run(data, tmp_path / "other", init=base, backbone="conv4")
    shutil.rmtree(base.path)
    run = fp.load_run(tmp_path / "run")
    assert_same_weights(run, base)
    assert (run.recipe.method, run.recipe.init) == ("protonet", str(base.path))
    assert (run.recipe.size, run.recipe.normalize) == ((32, 32), base.recipe.normalize)


def test_such_a_run_resumes_without_the_earlier_one_and_leaves_it_unchanged(tmp_path):
    images = patterns(each=4)
    base = quick_run(images, tmp_path / "base", method="baseline")
    quick_run(images, tmp_path / "whole", init=base, episodes=4, validate_every=2)
    assert_same_weights(base, fp.load_run(base.path))
    quick_run(images, tmp_path / "parts", init=base.path, episodes=2, validate_every=2)
    shutil.rmtree(base.path)
    quick_run(images, tmp_path / "parts", init=base.path, episodes=4, resume=True)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_users_module_takes_the_earlier_weights(tmp_path):
    images = patterns(each=4)
    base = quick_run(images, tmp_path / "base", backbone=Perceptron())
    for name, init, module in [("a", base.path, Perceptron(1)), ("b", base, None)]:
        run = quick_run(images, tmp_path / name, init=init, backbone=module, **STILL)
        assert_same_weights(run, base)


def test_classes_that_the_earlier_run_trained_on_are_never_held_out(tmp_path):
    root = write_folder(tmp_path / "set", patterns(each=4))
    base = quick_run(root, tmp_path / "base")
    for name in [name for name, part in base.split.items() if part == "test"][:2]:
        shutil.rmtree(root / name)  # a new hash split would fill their places with seen classes
    run = quick_run(root, tmp_path / "run", init=base)
    assert run.split.items() < base.split.items()
    assert quick_run(root, tmp_path / "run", resume=True).split == run.split
    with pytest.raises(ValueError, match="initial run trained on classes called"):
        quick_run(patterns(train=3, each=4), tmp_path / "leaky", init=base)

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastproto as fp
from fastproto.embedding.hardware import working_on
from fastproto.training.defaults import choose_recipe
from fastproto.training.objectives import Classification, CosineHead
from fastproto.training.trainer import Trainer
from training.pictures import Perceptron, floats, patterns, plain_conv4, quick_run

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "options",
    [
        {"method": "protonet", "ways": 8, "shots": 1, "queries": 3, "episodes": 60},
        {"method": "protonet", "ways": 8, "shots": [1, 2, 3], "queries": 2, "episodes": 60},
        {"method": "baseline", "epochs": 5, "augment": False},
        {"method": "baseline++", "epochs": 5, "augment": False},
    ],
    ids=["protonet", "mixed", "baseline", "baseline++"],
)
@pytest.mark.not_simulated
def test_each_method_learns_what_carries_over_to_new_classes(options, hardware, tmp_path):
    images = patterns(train=32, val=0, test=10)
    precision = "float32" if hardware.type == "cpu" else None
    run = quick_run(images, tmp_path / "run", device=hardware, precision=precision, **options)
    torch.manual_seed(0)
    before, after = (
        fp.evaluate(fp.extract(model, images, split="test"), shots=5, episodes=500).average
        for model in (fp.build_backbone("conv4"), run)
    )
    assert before < 0.5
    assert after > 0.9


@pytest.mark.parametrize(
    ("options", "optimize"),
    [
        ({"halve_every": 2}, functools.partial(torch.optim.Adam, lr=1e-3)),
        (
            {"halve_every": 2, "optimizer": "adamw", "weight_decay": 20},
            functools.partial(torch.optim.AdamW, lr=1e-3, weight_decay=20),
        ),
        (
            {"schedule": "cosine", "optimizer": "sgd", "learning_rate": 1e-4, "weight_decay": 100},
            functools.partial(torch.optim.SGD, lr=1e-4, momentum=0.9, weight_decay=100),
        ),
    ],
    ids=["adam", "adamw", "sgd"],
)
def test_steps_are_those_of_a_plain_loop(options, optimize):
    images = patterns(val=0, test=0)
    options = options | {
        "ways": 4,
        "shots": [1, 3],
        "queries": 3,
        "episodes": 5,
        "precision": "float32",
    }
    with working_on(CPU):
        trainer = Trainer(choose_recipe(images, CPU, options), images, CPU)
        plain = plain_conv4(trainer.encoder.backbone, 3).double()
        found = [trainer.step(step).tolist() for step in range(5)]
    optimizer = optimize(plain.parameters())
    if "schedule" in options:
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    else:
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    sampler = fp.EpisodeSampler(images.labels, ways=4, shots=[1, 3], queries=3, episodes=5)
    for rows, scores in zip(sampler, found, strict=True):
        features, targets = plain(floats(images)[rows].double()), torch.arange(12) // 3
        logits = -torch.cdist(features[-12:], features[:-12].view(4, -1, 64).mean(1)).square()
        loss = F.cross_entropy(logits, targets)
        assert scores == pytest.approx(
            [loss.item(), (logits.argmax(1) == targets).sum().item() / 12], 1e-3
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize(("classes", "scale"), [(200, 2), (201, 10)])
def test_the_cosine_head_is_a_weight_normalised_layer(classes, scale):
    head, layer = CosineHead(6, classes), nn.Linear(6, classes, bias=False)
    layer.load_state_dict({"weight": head.weight})
    nn.utils.parametrizations.weight_norm(layer)
    features = torch.randn(5, 6)
    expected = scale * layer(features / (features.norm(dim=1, keepdim=True) + 1e-5))
    torch.testing.assert_close(head(features), expected)


def test_an_epoch_visits_each_image_once_in_a_new_order():
    images = patterns(val=0, test=0)
    objective = Classification(choose_recipe(images, CPU, {"method": "baseline"}), images.labels, 4)
    rows, targets = map(torch.cat, zip(*map(objective.batch, range(12)), strict=True))
    assert sorted(rows[:96].tolist()) == sorted(rows[96:].tolist()) == list(range(96))
    assert rows[:96].tolist() != rows[96:].tolist()
    assert targets.tolist() == images.labels[rows].tolist()


def test_the_best_weights_are_kept(tmp_path):
    images = patterns()
    val = images.rows("val")  # whose pattern moves to a channel that training learns to ignore
    images.images[val] = images.images[val].roll(1, 3)
    run = quick_run(images, tmp_path / "run", episodes=8, validate_every=1)
    best = max(run.metrics, key=lambda record: record["val_accuracy"])
    assert [record["step"] for record in run.metrics] == list(range(1, 9))
    assert (run.step, run.val_accuracy) == (best["step"], best["val_accuracy"])
    assert run.step < 8
    bank = fp.extract(tmp_path / "run", images, split="val", device="cpu")
    assert fp.evaluate(bank, split="val", shots=2, episodes=2000).average == run.val_accuracy


def test_only_training_images_change_the_weights(tmp_path):
    images, other = patterns(), patterns()
    other.images[images.rows("val")[0] :] //= 2
    runs = [
        quick_run(data, tmp_path / str(place), method="baseline", epochs=1)
        for place, data in enumerate((images, other))
    ]
    torch.testing.assert_close(*(run.backbone.state_dict() for run in runs), rtol=0, atol=0)


def test_defaults_fit_the_data_and_progress_is_shown(tmp_path, capsys):
    run = fp.train(patterns(each=4), tmp_path / "run", episodes=2, device="cpu")
    assert (run.recipe.ways, run.recipe.shots, run.recipe.queries) == (8, (2,), 2)
    shown = capsys.readouterr()
    assert shown.out == ""
    assert "8-way, 2-shot, 2-query" in shown.err
    assert "step 2 of 2" in shown.err


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "maml"}, ValueError, "method must be one of"),
        ({"backbone": "vgg"}, ValueError, "backbone must be"),
        ({"backbone": nn.Linear}, TypeError, "backbone must be"),
        ({"backbone": nn.Flatten()}, ValueError, "no parameters"),
        ({"backbone": Perceptron().double()}, TypeError, "must be float32"),
        ({"ways": 9}, ValueError, "more than the 8 classes"),
        ({"shots": 5, "queries": 8}, ValueError, "needs 13 images.*'c00' has 12"),
        ({"shots": 0}, ValueError, "shots must be at least 1"),
        ({"epochs": 3}, ValueError, "it has no epochs"),
        ({"method": "baseline", "ways": 3}, ValueError, "it has no ways"),
        ({"method": "baseline", "batch_size": 97}, ValueError, "more than the 96 images"),
        ({"learning_rate": float("nan")}, ValueError, "learning_rate must be positive"),
        ({"optimizer": "lion"}, ValueError, "optimizer must be one of"),
        ({"momentum": 0.9}, ValueError, "adam has no momentum"),
        ({"optimizer": "sgd", "momentum": 1}, ValueError, "momentum must be below 1"),
        ({"weight_decay": -1}, ValueError, "weight_decay must be zero or positive"),
        ({"schedule": "cosine", "halve_every": 5}, ValueError, "has no halve_every"),
        ({"init": "no/such/run"}, FileNotFoundError, "no/such/run"),
        ({"init": nn.Flatten()}, TypeError, "init must be a run"),
        ({"precision": "float16"}, ValueError, "precision must be"),
        ({"normalize": (0.5, 0)}, ValueError, "normalize must be"),
        ({"augment": "no"}, TypeError, "True or False"),
        ({"size": 8}, ValueError, "16 pixels a side"),
        ({"backbone": Perceptron(), "size": 8}, ValueError, r"images of shape \[2, 3, 8, 8\]"),
        ({"device": "gpu"}, ValueError, "cannot be used"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        fp.train(patterns(), tmp_path / "run", **options)
    assert not list(tmp_path.glob("run/[!.]*"))


class Failing(Perceptron):
    def __init__(self, spoil):
        super().__init__()
        self.spoil, self.steps = spoil, 0

    def forward(self, images):
        self.steps += self.training
        features = super().forward(images)
        return self.spoil(features) if self.training and self.steps == 4 else features


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda features: features * torch.nan, r"the loss \(nan\) is"),
        (lambda features: features + (0 * features).sqrt(), "the weights are"),  # finite forward
    ],
)
def test_divergence_stops_the_run_and_spares_the_checkpoints(spoil, message, tmp_path):
    with pytest.raises(FloatingPointError, match=f"{message} no longer finite at step 4"):
        quick_run(patterns(val=0), tmp_path / "run", backbone=Failing(spoil), validate_every=2)
    for name in ("best.pt", "last.pt"):
        run = fp.load_run(tmp_path / "run" / name, Failing(spoil))
        assert run.step == 2
        assert all(weight.isfinite().all() for weight in run.backbone.parameters())


def test_a_users_module_is_trained_in_place_and_torch_is_left_as_it_was(tmp_path):
    images, module = patterns(), Perceptron()
    module.layers[1].bias.requires_grad_(False)
    state = torch.get_rng_state()
    with torch.no_grad():
        run = quick_run(images, tmp_path / "run", backbone=module)
    fp.extract(quick_run(images, tmp_path / "conv4").path, images)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.backends.cudnn.benchmark
    assert run.backbone is module
    assert not torch.equal(module.layers[1].weight, Perceptron().layers[1].weight)
    assert torch.equal(module.layers[1].bias, Perceptron().layers[1].bias)
    assert all(weight.grad is None for weight in module.parameters())

    with pytest.raises(ValueError, match=r"load_run\(path, backbone="):
        fp.load_run(run.path)
    with pytest.raises(ValueError, match="do not fit"):
        fp.load_run(run.path, Perceptron(width=9))
    reopened = fp.load_run(run.path, Perceptron(seed=1))
    assert torch.equal(*(fp.extract(model, images).features for model in (run, reopened)))


@pytest.mark.parametrize("method", ["protonet", "baseline++"])
def test_bfloat16_starts_from_nearly_the_same_loss(method, hardware, tmp_path):
    once = {"episodes": 1} if method == "protonet" else {"epochs": 1, "batch_size": 24}
    options = {"method": method, "device": hardware, **once}
    exact, rounded = (
        quick_run(patterns(val=0, each=4), tmp_path / name, precision=name, **options).metrics[0]
        for name in ("float32", "bfloat16")
    )
    assert exact["loss"] != rounded["loss"]
    np.testing.assert_allclose(rounded["loss"], exact["loss"], rtol=0.05)


def test_the_encoder_compiles_as_one_graph_and_takes_the_same_steps(tmp_path, monkeypatch):
    whole = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(torch, "compile", whole)
    eager, compiled = (
        quick_run(patterns(), tmp_path / str(on), augment=True, episodes=3, compile=on).metrics[0]
        for on in (False, True)
    )
    assert compiled["loss"] == pytest.approx(eager["loss"], rel=1e-3)


@pytest.mark.parametrize("method", ["protonet", "baseline", "baseline++"])
def test_the_default_device_changes_nothing(method, tmp_path):
    def features(out):
        quick_run(images, out, method=method)
        return fp.extract(out, images, device="cpu").features

    images = patterns(each=4)
    with torch.device("meta"):
        found = features(tmp_path / "meta")
    assert torch.equal(found, features(tmp_path / "plain"))

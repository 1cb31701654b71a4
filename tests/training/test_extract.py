import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fastproto as fp
from training.pictures import floats, patterns, plain_conv4, quick_run, write_folder


def test_features_are_those_of_eval_mode_whatever_the_batch(tmp_path):
    images = patterns()
    run = quick_run(images, tmp_path / "run", augment=True)
    expected = plain_conv4(run.backbone, 3).eval()(floats(images)).detach()
    for batch_size in (None, 1, 50):
        bank = fp.extract(run, images, batch_size=batch_size, device="cpu")
        torch.testing.assert_close(bank.features, expected)
    assert bank.labels.tolist() == images.class_names[images.labels].tolist()
    assert bank.split == run.split
    test = fp.extract(run, images, split="test", device="cpu")
    torch.testing.assert_close(test.features, expected[images.rows("test")])


def test_a_module_is_left_as_it_was(hardware):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout().eval())
    bank = fp.extract(module, patterns(), device=hardware)
    assert [layer.training for layer in module.modules()] == [True, True, True, False]
    assert module[1].num_batches_tracked == 0
    assert module[0].weight.is_cpu
    assert (bank.dim, bank.device.type) == (4 * 14 * 14, "cpu")


def test_the_classes_that_training_held_out_are_the_ones_tested(tmp_path):
    root = write_folder(tmp_path / "set", patterns(each=4))
    run = quick_run(root, tmp_path / "run", rotations=True)
    (root / "new").mkdir()
    Image.new("RGB", (16, 16)).save(root / "new" / "1.png")
    split = fp.extract(run, root).split
    assert sorted(run.split.values()) == ["test"] * 3 + ["train"] * 10 + ["val"] * 3
    parts = run.split | {"new": "test"}
    assert split == {f"{c}@{turn}": parts[c] for c in parts for turn in (0, 90, 180, 270)}

    for name in ("c00", "c01", "c02"):  # trained on or not, the rest keep their parts
        shutil.rmtree(root / name)
    assert fp.extract(run, root).split.items() < split.items()
    strangers = fp.ImageSet(np.zeros((2, 30, 20), np.uint8), ["x", "y"])
    bank = fp.extract(run, strangers)
    assert (bank.split, bank.classes.tolist(), bank.dim) == (None, ["x", "y"], 64)


def test_testing_on_classes_that_the_run_trained_on_is_pointed_out(tmp_path):
    run = quick_run(patterns(), tmp_path / "run")
    with pytest.warns(UserWarning, match="trained on classes called c06, c07, which"):
        fp.extract(run, patterns(train=3, val=3))


class Returning(nn.Module):
    def __init__(self, output, channels=3):
        super().__init__()
        self.output, self.stem = output, nn.Conv2d(channels, 1, 1)

    def forward(self, pixel_values):
        return self.output(pixel_values)


@pytest.mark.parametrize(
    "output",
    [
        lambda x: x.mean((2, 3), keepdim=True),
        lambda x: {"last_hidden_state": x, "pooler_output": x.mean((2, 3))},
        lambda x: {"last_hidden_state": x.flatten(2).mT, "pooler_output": None},
        lambda x: {"last_hidden_state": x},
    ],
)
def test_outputs_like_those_of_hugging_face_are_understood(output):
    images = patterns(each=1)
    found = fp.extract(Returning(output), images).features
    torch.testing.assert_close(found, floats(images).mean((2, 3)))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (lambda x: (x, x), "one tensor, not a tuple"),
        (lambda x: {"boxes": x}, "boxes"),
        (lambda x: x[:1], "for 2 images"),
        (lambda x: x / 0, "NaN or infinite"),
    ],
)
def test_other_outputs_are_refused(output, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fp.extract(Returning(output), patterns(each=1))


def test_images_are_normalised_as_a_timm_model_expects():
    images, module = patterns(each=1), Returning(lambda x: x)
    module.pretrained_cfg = {"mean": (0.1, 0.2, 0.3), "std": (0.5, 0.25, 2.0)}
    mean, std = torch.tensor(list(module.pretrained_cfg.values()))[..., None, None]
    with pytest.raises(ValueError, match="pass size="):
        fp.extract(module, images)
    module.pretrained_cfg["input_size"] = (3, 24, 20)
    assert fp.extract(module, images).dim == 3 * 24 * 20
    for normalize, expected in [(None, (floats(images) - mean) / std), ((0, 1), floats(images))]:
        found = fp.extract(module, images, size=16, normalize=normalize).features
        torch.testing.assert_close(found, expected.flatten(1))


def test_a_pretrained_hugging_face_model_needs_its_size_and_normalisation():
    images, module = patterns(each=1), Returning(lambda x: x)
    module.name_or_path = "someone/vit"
    with pytest.raises(ValueError, match="image_mean"):
        fp.extract(module, images, size=16)
    with pytest.raises(ValueError, match="someone/vit does not record the size"):
        fp.extract(module, images, normalize="imagenet")
    found = fp.extract(module, images, size=16, normalize=([0.5] * 3, [0.5] * 3)).features
    torch.testing.assert_close(found, 2 * floats(images).flatten(1) - 1)


def test_images_are_fitted_to_the_network_as_pillow_would():
    images = patterns(each=1, side=32)
    found = fp.extract(Returning(lambda x: x, channels=1), images, size=(16, 8)).features
    for pixels, features in zip(images.images.numpy(), found, strict=True):
        expected = Image.fromarray(pixels[:, 8:24]).convert("L").resize((8, 16))
        np.testing.assert_allclose(255 * features.view(16, 8), expected, atol=2)
    grey = fp.ImageSet(images.images[..., 0], images.labels)
    found = fp.extract(Returning(lambda x: x), grey).features
    torch.testing.assert_close(found, floats(grey).flatten(1).repeat(1, 3))


def test_a_folder_without_classes_gives_an_unlabelled_bank_with_file_names(tmp_path):
    root = write_folder(tmp_path / "set", patterns(each=4))
    run = quick_run(root, tmp_path / "run")
    whole, one = fp.extract(run, root), fp.extract(run, root / "c01")
    assert whole.ids[4:8].tolist() == [f"c01/{number:04}.png" for number in range(4, 8)]
    assert (one.has_labels, one.ids[0]) == (False, "0004.png")
    torch.testing.assert_close(one.features, whole.features[4:8])


def test_sixteen_bit_images_are_read_at_the_depth_that_the_run_had(tmp_path):
    images = patterns(each=4)
    for number, (pixels, label) in enumerate(
        zip(images.images.numpy(), images.labels, strict=True)
    ):
        (folder := tmp_path / "set" / f"c{label}").mkdir(parents=True, exist_ok=True)
        grey = pixels[..., 0].astype(np.uint16) * (16 if label else 1)  # c0 is dark
        Image.fromarray(grey).save(folder / f"{number}.png")
    run = quick_run(tmp_path / "set", tmp_path / "run")
    assert run.recipe.bits == 12
    dark = fp.extract(run, tmp_path / "set" / "c0").features
    torch.testing.assert_close(dark, fp.extract(run, tmp_path / "set").features[:4])


@pytest.mark.parametrize("newer_flags", [False, True])
def test_cudnn_keeps_all_of_float32_and_is_then_left_as_it_was(newer_flags, monkeypatch):
    cudnn, seen = torch.backends.cudnn, set()
    if newer_flags:
        monkeypatch.setattr(cudnn.rnn, "fp32_precision", "ieee")
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    fp.extract(Returning(lambda x: seen.add(cudnn.allow_tf32) or x), patterns(each=1))
    assert seen == {False}
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == before
    assert newer_flags or cudnn.allow_tf32

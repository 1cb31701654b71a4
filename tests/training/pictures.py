"""Small image sets and runs for the tests."""

import json

import numpy as np
import torch
from PIL import Image
from torch import nn

import fastproto as fp

EPISODES = {"ways": 3, "shots": 2, "queries": 2, "episodes": 6}
EPOCHS = {"epochs": 2, "batch_size": 32}


def patterns(train=8, val=3, test=5, each=12, side=16, seed=0):
    """A class is a pattern in the red channel. Green and blue hold louder ones that mean nothing,
    so a network scores well on new classes only once it has learned to ignore them."""
    rng, classes = np.random.default_rng(seed), train + val + test
    labels = np.repeat(np.arange(classes), each)
    blocks = rng.uniform(0, 245, (len(labels), 4, 4, 3))
    blocks[..., 0] = rng.uniform(70, 180, (classes, 4, 4))[labels]
    pixels = blocks.repeat(side // 4, 1).repeat(side // 4, 2)
    pixels += rng.uniform(0, 10, pixels.shape)
    split = ["train"] * train + ["val"] * val + ["test"] * test
    return fp.ImageSet(pixels.astype(np.uint8), labels, [f"c{c:02}" for c in range(classes)], split)


def write_folder(root, images, with_split=False):
    for number, (pixels, label) in enumerate(
        zip(images.images.numpy(), images.labels, strict=True)
    ):
        folder = root / (images.split[label] if with_split else "") / images.class_names[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number:04}.png")
    return root


def quick_run(images, out, **options):
    length = EPISODES if options.get("method", "protonet") == "protonet" else EPOCHS
    settings = {"device": "cpu", "precision": "float32", "progress": False}
    return fp.train(images, out, **length | settings | options)


def plain_conv4(like, channels):
    """Snell's Conv-4 as it is usually written, with the weights of ours."""
    blocks = [
        [nn.Conv2d(inputs, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)]
        for inputs in (channels, 64, 64, 64)
    ]
    plain = nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten())
    plain.load_state_dict(dict(zip(plain.state_dict(), like.state_dict().values(), strict=True)))
    return plain


def floats(images):
    return (images.images.permute(0, 3, 1, 2) / 255).contiguous()


class Perceptron(nn.Module):
    """A user's network, with dropout and a `view` that channels-last images would break."""

    def __init__(self, seed=0, width=8):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self.layers = nn.Sequential(nn.Dropout(0.1), nn.Linear(3 * 16 * 16, width))
            self.unused = nn.Linear(1, 1)

    def forward(self, images):
        return self.layers(images.view(len(images), -1))


def assert_same_run(first, second):
    """Both folders hold the same bits, apart from the time taken."""
    for name, fields in (
        ("best.pt", ["step", "weights"]),
        ("last.pt", ["weights", "head", "optimizer"]),
    ):
        one, other = (torch.load(run / name) for run in (first, second))
        for field in fields:
            torch.testing.assert_close(one[field], other[field], rtol=0, atol=0)
    logs = [(run / "metrics.jsonl").read_text().splitlines() for run in (first, second)]
    one, other = ([json.loads(line) | {"seconds": 0} for line in log] for log in logs)
    assert one == other

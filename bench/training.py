"""Time Conv-4's training, extraction and decoding against plain float32 PyTorch and Pillow.

The plain loops have their images on the device as floats and their batches drawn beforehand, and
do not augment, so the ratios err low. Compilation and warm-up are not timed.
"""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from common import Contest, argument_parser, chosen, hold, show
from PIL import Image
from timing import Job
from torch import Tensor, nn

import fastproto as fp
from fastproto.embedding.encoder import Encoder
from fastproto.embedding.extraction import encode_images
from fastproto.embedding.feed import ImageFeed
from fastproto.embedding.hardware import working_on
from fastproto.training.graphs import WARM_UP_CALLS
from fastproto.training.recipe import choose_recipe
from fastproto.training.trainer import Trainer
from fastproto.utils.distributed import choose_device

Race = tuple[str, int, Job, Job]  # the unit, how many a job does, the plain job, and ours


def random_images(side: int, channels: int, classes: int = 64, each: int = 30) -> fp.ImageSet:
    shape = classes * each, side, side, channels
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    return fp.ImageSet(pixels, np.arange(len(pixels)) // each, split=["train"] * classes)


def plain_conv4(like: nn.Module, channels: int, device: torch.device) -> nn.Module:
    """Return Snell's Conv-4 as it is usually written, with the weights of ours."""
    layers: list[nn.Module] = []
    for inputs in (channels, 64, 64, 64):
        layers += [nn.Conv2d(inputs, 64, 3, padding=1), nn.BatchNorm2d(64)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    network = nn.Sequential(*layers, nn.Flatten())
    network.load_state_dict(
        dict(zip(network.state_dict(), like.state_dict().values(), strict=True))
    )
    return network.to(device)


def as_floats(images: fp.ImageSet, device: torch.device) -> Tensor:
    pixels = images.images.permute(0, 3, 1, 2)
    return pixels.to(device, torch.float32, memory_format=torch.contiguous_format) / 255


def plain_episode_loss(features: Tensor, ways: int, queries: int) -> Tensor:
    support, query = features[: -ways * queries], features[-ways * queries :]
    prototypes = support.view(ways, -1, features.shape[1]).mean(1)
    logits = torch.addmm(-prototypes.square().sum(1), query, prototypes.T, alpha=2)
    return F.cross_entropy(logits, torch.arange(len(query), device=query.device) // queries)


def even_steps(trainer: Trainer, count: int) -> list[int]:
    """Return steps whose sizes run evenly from the smallest shot to the largest."""
    by_size = sorted(range(1000), key=lambda step: len(trainer.objective.batch(step)[0]))
    return [by_size[place] for place in np.linspace(0, 999, count, dtype=int)]


def training(
    side: int, channels: int, cpu_steps: int, device: torch.device, **options: Any
) -> Race:
    images = random_images(side, channels)
    recipe = choose_recipe(images, device, options)
    trainer = Trainer(recipe, images, device)
    steps = even_steps(trainer, cpu_steps if device.type == "cpu" else 100)
    batches = [[part.to(device) for part in trainer.objective.batch(step)] for step in steps]
    floats = as_floats(images, device)
    network = plain_conv4(trainer.encoder.backbone, channels, device)
    if recipe.shots is None:
        network.append(nn.Linear(trainer.encoder.feature_width(), 64, device=device))
        plain_loss: Callable[..., Tensor] = F.cross_entropy
    else:
        plain_loss = functools.partial(plain_episode_loss, ways=recipe.ways, queries=recipe.queries)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)

    def plain() -> list[float]:
        losses = []
        for rows, *targets in batches:
            optimizer.zero_grad()
            loss = plain_loss(network(floats[rows]), *targets)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).tolist()

    def ours() -> list[float]:
        return torch.stack([trainer.step(step) for step in steps])[:, 0].tolist()

    expected, found = plain()[0], ours()[0]
    if recipe.shots is not None:  # the same weights and episode
        np.testing.assert_allclose(found, expected, 1e-3 if recipe.precision == "float32" else 5e-2)
    for _ in range(WARM_UP_CALLS if device.type == "cuda" else 0):  # until each shot has its graph
        ours()
    if recipe.batch_size:
        return "images", len(steps) * recipe.batch_size, plain, ours
    return "episodes", len(steps), plain, ours


def extraction(side: int, channels: int, cpu_images: int, device: torch.device) -> Race:
    images = random_images(side, channels, each=cpu_images // 64 if device.type == "cpu" else 300)
    backbone = fp.build_backbone("conv4", channels, images.size)
    network, floats = plain_conv4(backbone, channels, device).eval(), as_floats(images, device)
    encoder = Encoder(backbone, images.size, channels, None, channels_last=True).to(device)
    feed = ImageFeed(images.images, images.rows("all"), device, reused=False)

    @torch.no_grad()
    def plain() -> Tensor:
        return torch.cat([network(batch) for batch in floats.split(256)]).cpu()

    ours = functools.partial(encode_images, encoder, feed)
    torch.testing.assert_close(ours(), plain(), rtol=1e-2, atol=1e-3)  # cuDNN uses tf32
    return "images", len(images), plain, ours


def decoding(folder: Path, cached: bool, device: torch.device) -> Race:
    """Photograph-like JPEGs of ImageNet's usual 500 x 375, down to 84 x 84."""
    root, rng = folder / "photographs", np.random.default_rng(0)
    paths = [root / f"class{number % 4}" / f"{number}.jpg" for number in range(400)]
    for path in paths if not root.exists() else ():
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(rng.integers(256, size=(90, 120, 3), dtype=np.uint8))
        coarse.resize((500, 375)).save(path, quality=90)

    def plain() -> np.ndarray:
        return np.stack([Image.open(path).convert("RGB").resize((84, 84)) for path in paths])

    def ours() -> fp.ImageSet:
        cache = str(folder / "cache") if cached else tempfile.mkdtemp(dir=folder)
        with mock.patch.dict(os.environ, FASTPROTO_CACHE=cache):
            return fp.load_images(root, progress=False)

    assert ours().images.shape == plain().shape
    return "images", len(paths), plain, ours


def cases(folder: Path) -> dict[str, Callable[[torch.device], Race]]:
    omniglot, mini = {"ways": 60, "queries": 5}, {"ways": 20, "queries": 15}
    return {
        "protonet-28": functools.partial(training, 28, 1, 3, shots=1, **omniglot),
        "protonet-28-mixed": functools.partial(training, 28, 1, 5, shots=range(1, 6), **omniglot),
        "protonet-84": functools.partial(training, 84, 3, 1, shots=5, **mini),
        "protonet-84-mixed": functools.partial(training, 84, 3, 2, shots=range(1, 11), **mini),
        "baseline-84": functools.partial(training, 84, 3, 6, method="baseline"),
        "extract-28": functools.partial(extraction, 28, 1, 2048),
        "extract-84": functools.partial(extraction, 84, 3, 256),
        "decode": functools.partial(decoding, folder, False),
        "decode-cached": functools.partial(decoding, folder, True),
    }


def contest(prepare: Callable[[torch.device], Race], device: torch.device) -> Contest:
    unit, count, plain, ours = prepare(device)
    return Contest(f"{count} {unit}", {"torch": ours}, lambda _: {"plain": plain})


def main() -> None:
    args, rows = argument_parser(__doc__).parse_args(), []
    device = choose_device(args.device)
    with tempfile.TemporaryDirectory() as folder, working_on(device):
        for name, prepare in chosen(cases(Path(folder)), args.only).items():
            rows += hold(name, contest(prepare, device), device, budget=6)
    show(rows, args)


if __name__ == "__main__":
    main()

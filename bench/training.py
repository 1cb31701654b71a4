"""Time Conv-4's training and extraction, and decoding, against tuned PyTorch and Pillow.

Both sides have one precision and neither augments. "tuned" is channels-last, pools before the ReLU,
and has a fused Adam, or for extraction its batch norms folded into the convolutions; "compiled" is
that under torch.compile; "usual" is the network and the loop as papers' code has them. The rivals
find their images on the device as floats. Compilation and warm-up are not timed.

The default cases are in float32. `--only "*"` adds mixed shots, 84-pixel episodes and, where the
hardware has it, bfloat16.
"""

import copy
import functools
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from common import Contest, argument_parser, chosen, hold, require, show
from PIL import Image, ImageOps
from timing import Job
from torch import Tensor, nn

import fastproto as fp
from fastproto.embedding.hardware import autocast, fastest_precision, working_on
from fastproto.training.defaults import choose_recipe
from fastproto.training.graphs import WARM_UP_CALLS
from fastproto.training.runs import Run
from fastproto.training.trainer import Trainer
from fastproto.utils.distributed import choose_device

DEFAULT_CASES = ["protonet-28", "baseline-84", "extract-28", "decode"]
CALLS = ("protonet", "baseline", "extract")  # suite.py's
TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}


def random_images(side: int, channels: int, classes: int = 64, each: int = 30) -> fp.ImageSet:
    shape = classes * each, side, side, channels
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    return fp.ImageSet(pixels, np.arange(len(pixels)) // each, split=["train"] * classes)


def plain_conv4(like: nn.Module, tuned: bool) -> nn.Sequential:
    """Return Snell's Conv-4 from torch's own layers, with the weights of ours."""
    layers: list[nn.Module] = []
    for block in copy.deepcopy(like)[:4]:
        last = [nn.MaxPool2d(2), nn.ReLU(inplace=True)] if tuned else [nn.ReLU(), nn.MaxPool2d(2)]
        layers += [block.conv, block.norm, *last]
    return nn.Sequential(*layers, nn.Flatten()).to(memory_format=layout(tuned))


def layout(tuned: bool) -> torch.memory_format:
    return torch.channels_last if tuned else torch.contiguous_format


def as_floats(images: fp.ImageSet, device: torch.device, tuned: bool) -> Tensor:
    pixels = images.images.permute(0, 3, 1, 2)
    return pixels.to(device, torch.float32, memory_format=layout(tuned)).div_(255)


def compiled(network: nn.Module, device: torch.device) -> Callable[[Tensor], Tensor]:
    options = {"triton.cudagraphs": device.type == "cuda"}
    return torch.compile(network, dynamic=False, options=options)


def freezing() -> AbstractContextManager[object]:
    """Let the compiler treat the weights as constants, which it then packs and fuses."""
    from torch._inductor import config

    return config.patch(freezing=True)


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
    side: int, channels: int, cpu_steps: int, args: Any, precision: str = "float32", **options: Any
) -> Contest:
    torch.compiler.reset()
    images, device = random_images(side, channels), choose_device(args.device)
    recipe = choose_recipe(images, device, options | {"precision": precision, "augment": False})
    trainer = Trainer(recipe, images, device, compile=None if args.compile else False)
    steps = even_steps(trainer, cpu_steps if device.type == "cpu" else 100)
    batches = [[part.to(device) for part in trainer.objective.batch(step)] for step in steps]
    start = (
        copy.deepcopy(trainer.encoder.backbone),
        copy.deepcopy(getattr(trainer.objective, "head", None)),
    )

    def rival(name: str) -> Job:
        tuned, head = name != "usual", copy.deepcopy(start[1])
        network, floats = plain_conv4(start[0], tuned), as_floats(images, device, tuned)
        weights = [*network.parameters(), *(head.parameters() if head else ())]
        optimizer = torch.optim.Adam(weights, 1e-3, fused=tuned or None)
        forward = compiled(network, device) if name == "compiled" else network

        def run() -> list[float]:
            losses = []
            for rows, *targets in batches:
                optimizer.zero_grad()
                with autocast(device, precision):
                    features = forward(floats[rows]).float()
                if head:
                    loss = F.cross_entropy(head(features), *targets)
                else:
                    loss = plain_episode_loss(features, recipe.ways, recipe.queries)
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            return torch.stack(losses).tolist()

        return exactly(run, device)

    ours = exactly(lambda: torch.stack([trainer.step(s) for s in steps])[:, 0].tolist(), device)

    def rivals(losses: list[float]) -> dict[str, Job]:
        jobs = {name: rival(name) for name in ["usual", "tuned", *["compiled"] * args.compile]}
        for name, job in jobs.items():  # from the same weights, on the same images
            require(np.isclose(job()[0], losses[0], TOLERANCE[precision]), f"{name}'s first loss")
        for _ in range(WARM_UP_CALLS if device.type == "cuda" else 0):  # until each has its graph
            for job in (ours, *jobs.values()):
                job()
        return jobs

    work = f"batches of {recipe.batch_size}" if recipe.batch_size else f"{recipe.ways}-way episodes"
    return Contest(
        f"{len(steps)} {work}, {side}x{side}x{channels}, {precision}", {"torch": ours}, rivals
    )


def exactly(job: Job, device: torch.device) -> Job:
    """Give a job the settings that fastproto runs with: cuDNN tuned, and no TF32."""

    def run() -> object:
        with working_on(device):
            return job()

    return run


def extraction(
    side: int, channels: int, cpu_images: int, args: Any, precision: str = "float32"
) -> Contest:
    torch.compiler.reset()
    device = choose_device(args.device)
    images = random_images(
        side, channels, each=max(2, cpu_images // 64) if device.type == "cpu" else 300
    )
    backbone = fp.build_backbone("conv4", channels, side).to(device).eval()
    run = Run(Path(), choose_recipe(images, device, {}), backbone, 0, None, {})

    def rival(name: str) -> Job:
        tuned = name != "usual"
        network, floats = plain_conv4(backbone, tuned).eval(), as_floats(images, device, tuned)
        for place in range(0, 16, 4) if tuned else ():
            conv, norm = network[place : place + 2]
            network[place], network[place + 1] = (
                nn.utils.fuse_conv_bn_eval(conv, norm),
                nn.Identity(),
            )
        # On a CPU, batches that stay in the cache; a power of two leaves one shape to compile.
        size = (64 if side < 48 else 8) if tuned and device.type == "cpu" else 256
        forward = compiled(network, device) if name == "compiled" else network

        @torch.no_grad()
        def features() -> Tensor:
            with autocast(device, precision), freezing():
                return torch.cat(
                    [forward(x).to(torch.float32, copy=True) for x in floats.split(size)]
                ).cpu()

        return exactly(features, device)

    def ours() -> Tensor:
        return fp.extract(run, images, precision=precision, device=device, progress=False).features

    def rivals(found: Tensor) -> dict[str, Job]:
        jobs = {name: rival(name) for name in ["usual", "tuned", *["compiled"] * args.compile]}
        for name, job in jobs.items():
            error = (job() - found).abs().max() / found.abs().max()
            require(error < TOLERANCE[precision], f"features against {name}'s")
        return jobs

    return Contest(
        f"{len(images)} of {side}x{side}x{channels}, {precision}", {"torch": ours}, rivals
    )


def write_photographs(root: Path, count: int) -> list[Path]:
    """Write JPEGs of ImageNet's usual 500 x 375, in four class folders."""
    rng = np.random.default_rng(0)
    paths = [root / f"class_{'abcd'[4 * n // count]}" / f"{n:05}.jpg" for n in range(count)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(rng.integers(256, size=(90, 120, 3), dtype=np.uint8))
        coarse.resize((500, 375)).save(path, quality=90)
    return paths


def decoding(folder: Path, args: Any) -> Contest:
    """The first load of a folder, which also fills the cache."""
    paths = write_photographs(folder / "photographs", 200)

    def decode(path: Path, tuned: bool = True) -> Image.Image:
        image = Image.open(path)
        if tuned:
            image.draft(None, (168, 168))
        return ImageOps.fit(image.convert("RGB"), (84, 84), Image.Resampling.BICUBIC)

    def threaded() -> np.ndarray:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return np.stack(list(pool.map(decode, paths)))

    def ours() -> fp.ImageSet:
        with mock.patch.dict(os.environ, FASTPROTO_CACHE=tempfile.mkdtemp(dir=folder)):
            return fp.load_images(folder / "photographs", progress=False)

    def rivals(images: fp.ImageSet) -> dict[str, Job]:
        require(np.array_equal(images.images, threaded()), "the pixels")
        return {"usual": lambda: np.stack([decode(x, False) for x in paths]), "tuned": threaded}

    return Contest(f"{len(paths)} JPEGs to 84x84", {"folder": ours}, rivals)


def drawn_contest(call: str, draw: Any, args: Any) -> Contest:
    """Return one of CALLS at a shape from suite.py's `Draw`."""
    side, channels = draw(22, 32, 64), (1, 3, 3)[draw.place]
    if call == "extract":
        return extraction(side, channels, draw(100, 500, 1000), args)
    if call == "baseline":
        return training(side, channels, 4, args, method="baseline")
    episode = {"ways": draw(3, 12, 20), "shots": draw(1, 3, 5), "queries": draw(2, 5, 10)}
    return training(side, channels, 2, args, **episode)


def cases(folder: Path, device: torch.device) -> dict[str, Callable[[Any], Contest]]:
    omniglot, mini = {"ways": 60, "queries": 5}, {"ways": 20, "queries": 15}
    networks = {
        "protonet-28": functools.partial(training, 28, 1, 1, shots=1, **omniglot),
        "protonet-28-mixed": functools.partial(training, 28, 1, 5, shots=range(1, 6), **omniglot),
        "protonet-84": functools.partial(training, 84, 3, 1, shots=5, **mini),
        "baseline-84": functools.partial(training, 84, 3, 2, method="baseline"),
        "extract-28": functools.partial(extraction, 28, 1, 1024),
        "extract-84": functools.partial(extraction, 84, 3, 256),
    }
    halved = {
        f"{name}-bfloat16": functools.partial(make, precision="bfloat16")
        for name, make in networks.items()
        if fastest_precision(device) == "bfloat16"
    }
    return networks | halved | {"decode": functools.partial(decoding, folder)}


def main() -> None:
    args, rows = argument_parser(__doc__).parse_args(), []
    device = choose_device(args.device)
    with tempfile.TemporaryDirectory() as folder:
        for name, make in chosen(cases(Path(folder), device), args.only or DEFAULT_CASES).items():
            rows += hold(name, make(args), device, budget=2)
    show(rows, args)


if __name__ == "__main__":
    main()

"""Everything that decides a run's result: defaults fit the data; the rest is met or refused."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fastproto.embedding.datasets import conventions_of
from fastproto.embedding.encoder import Encoder, Normalization, choose_normalization, input_channels
from fastproto.embedding.hardware import check_precision, fastest_precision
from fastproto.embedding.images import ImageSet
from fastproto.embedding.sizes import Size, image_size
from fastproto.training.augment import augment
from fastproto.training.backbones import BACKBONES, built_in_name
from fastproto.utils.checks import first_few, real_number, shot_counts, whole_number
from fastproto.utils.distributed import rank_and_world_size

METHODS = ("protonet", "baseline", "baseline++")
EPISODIC_OPTIONS, BATCH_OPTIONS = ("ways", "shots", "queries", "episodes"), ("epochs", "batch_size")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of `train`, with every default filled in.

    Checkpoints store these by name, so a new field needs a default that means the old behaviour.
    """

    method: str
    backbone: str  # a built-in's name, or "module:" and the class of the user's
    size: Size
    channels: int
    normalize: Normalization | None
    rotations: bool
    augment: bool
    ways: int | None = None
    shots: tuple[int, ...] | None = None
    queries: int | None = None
    episodes: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float
    halve_every: int
    validate_every: int
    seed: int
    precision: str
    ranks: int

    @property
    def built_in(self) -> bool:
        return self.backbone in BACKBONES

    def encoder(self, backbone: nn.Module) -> Encoder:
        inputs = self.size, self.channels, self.normalize
        return Encoder(
            backbone,
            *inputs,
            augment=augment if self.augment else None,
            channels_last=self.built_in,
        )

    def describe(self) -> str:
        if self.shots is None:
            schedule = f"{self.epochs:,} epochs in batches of {self.batch_size}"
        else:
            episode = f"{self.ways}-way, {describe_shots(self.shots)}-shot, {self.queries}-query"
            schedule = f"{self.episodes:,} {episode} episodes"
        ranks = f", on each of {self.ranks} ranks" if self.ranks > 1 else ""
        return f"{self.method} on {self.backbone}: {schedule}, {self.precision}{ranks}"


# The fields that are arguments of `train`. The other two follow from the images and the launch.
OPTIONS = tuple(field.name for field in fields(Recipe) if field.name not in ("channels", "ranks"))


def given_options(values: dict[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in OPTIONS if values.get(name) is not None}


def describe_shots(shots: tuple[int, ...]) -> str:
    if len(shots) > 1 and shots == tuple(range(shots[0], shots[-1] + 1)):
        return f"{shots[0]}-{shots[-1]}"
    return ",".join(map(str, shots))


def choose_recipe(images: ImageSet, device: torch.device, asked: dict[str, Any]) -> Recipe:
    """Complete the options that were given. `images` have a split, but no rotations yet."""
    method = asked.get("method", "protonet")
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, not {method!r}")
    episodic = method == "protonet"
    own, foreign = (
        (EPISODIC_OPTIONS, BATCH_OPTIONS) if episodic else (BATCH_OPTIONS, EPISODIC_OPTIONS)
    )
    if misplaced := [name for name in foreign if name in asked]:
        raise ValueError(f"{method} takes {', '.join(own)}; it has no {' or '.join(misplaced)}")

    backbone = asked.get("backbone", "conv4")
    if isinstance(backbone, nn.Module):
        name = f"module:{type(backbone).__qualname__}"
        channels = input_channels(backbone, images.channels)
    else:
        name, channels = built_in_name(backbone), images.channels
    rotations = _flag("rotations", asked.get("rotations", conventions_of(images).rotations))
    sizes = class_sizes(images, "train") * (4 if rotations else 1)
    if len(sizes) < 2:
        raise ValueError(
            f"training needs two classes or more; there are {images.describe_classes()}"
        )
    return Recipe(
        method=method,
        backbone=name,
        size=image_size(asked.get("size", images.size)),
        channels=channels,
        normalize=choose_normalization(asked.get("normalize"), backbone, channels),
        rotations=rotations,
        # Grey sets are mostly characters, which a flip would turn into others.
        augment=_flag("augment", asked.get("augment", not episodic and images.channels == 3)),
        **(_episode_options(images, sizes, asked) if episodic else _batch_options(sizes, asked)),
        learning_rate=real_number("learning_rate", asked.get("learning_rate", 1e-3)),
        halve_every=_count(asked, "halve_every", 2000 if episodic else 0, least=0),
        validate_every=_count(asked, "validate_every", 500 if episodic else 1),
        seed=_count(asked, "seed", 0, least=0),
        precision=check_precision(asked.get("precision", fastest_precision(device))),
        ranks=rank_and_world_size()[1],
    )


def resumed_recipe(
    stored: Recipe, images: ImageSet, device: torch.device, asked: dict[str, Any]
) -> Recipe:
    """Return the stored recipe, made longer if that was asked for. Nothing else may change."""
    if not stored.built_in and "backbone" not in asked:
        raise ValueError(f"the run trains your own {stored.backbone}; pass it as backbone again")
    kept = given_options(asdict(stored))
    # Another method would not take the stored options.
    same_method = asked.get("method", stored.method) == stored.method
    recipe = choose_recipe(images, device, kept | asked if same_method else asked)
    length = "episodes" if stored.episodes else "epochs"
    longest: dict[str, Any] = {length: max(getattr(recipe, length) or 0, getattr(stored, length))}
    allowed = asdict(replace(stored, **longest))
    changes = [
        f"{name}={allowed[name]!r}, not {value!r}"
        for name, value in asdict(recipe).items()
        if value != allowed[name]
    ]
    if changes:
        raise ValueError(
            f"the run cannot resume with other settings: it has {'; '.join(changes)}. "
            "Start a new run in another folder"
        )
    return recipe


def class_sizes(images: ImageSet, part: str) -> list[tuple[int, Any]]:
    """Return the image count and the name of each class in `part`, the smallest first."""
    classes, counts = np.unique(images.labels[images.rows(part)], return_counts=True)
    return sorted(zip(counts.tolist(), images.class_names[classes].tolist(), strict=True))


def require_images(sizes: list[tuple[int, Any]], part: str, shots: int, queries: int) -> None:
    small = [f"{name!r} has {n}" for n, name in sorted(set(sizes)) if n < shots + queries]
    if small:
        raise ValueError(
            f"each {part} class needs {shots + queries} images (shots {shots} + queries "
            f"{queries}), but {first_few(small, len(small))}"
        )


def _episode_options(
    images: ImageSet, sizes: list[tuple[int, Any]], asked: dict[str, Any]
) -> dict[str, Any]:
    usual, smallest = conventions_of(images), min(sizes)[0]
    ways = _count(asked, "ways", min(usual.ways, len(sizes)), least=2)
    if ways > len(sizes):
        raise ValueError(f"ways={ways} is more than the {len(sizes)} classes there are to train on")
    room = smallest - _count(asked, "queries", smallest // 2 or 1)
    shots = shot_counts(asked.get("shots", max(1, min(usual.shots, room))))
    queries = _count(asked, "queries", max(1, min(usual.queries, smallest - max(shots))))
    require_images(sizes, "train", max(shots), queries)
    episodes = _count(asked, "episodes", usual.episodes)
    return {"ways": ways, "shots": tuple(sorted(shots)), "queries": queries, "episodes": episodes}


def _batch_options(sizes: list[tuple[int, Any]], asked: dict[str, Any]) -> dict[str, Any]:
    share = sum(count for count, _ in sizes) // rank_and_world_size()[1]
    batch_size = _count(asked, "batch_size", min(16, share), least=2)
    if batch_size > share:
        raise ValueError(f"batch_size={batch_size} is more than the {share} images of an epoch")
    return {"epochs": _count(asked, "epochs", 400), "batch_size": batch_size}


def _count(asked: dict[str, Any], name: str, default: int, least: int = 1) -> int:
    return whole_number(name, asked.get(name, default), least)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)

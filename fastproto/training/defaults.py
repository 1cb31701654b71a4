"""Completing a recipe: defaults fit the data, and what is given is met or refused."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fastproto.embedding.datasets import conventions_of
from fastproto.embedding.hardware import check_precision, fastest_precision
from fastproto.embedding.images import ImageSet
from fastproto.embedding.models.pooling import is_transformers_model
from fastproto.embedding.pixels import check_bits
from fastproto.embedding.preprocessing import check_normalization, input_channels
from fastproto.embedding.sizes import image_size
from fastproto.episodes.design import shot_counts
from fastproto.episodes.sizes import fit_defaults
from fastproto.training.backbones import built_in_name
from fastproto.training.recipe import Recipe, given_options
from fastproto.utils.checks import first_few, real_number, whole_number
from fastproto.utils.distributed import rank_and_world_size

METHODS = ("protonet", "baseline", "baseline++")
LEARNING_RATES = {"adam": 1e-3, "adamw": 1e-3, "sgd": 1e-2}  # each optimiser's default
SCHEDULES = ("step", "cosine")
EPISODIC_OPTIONS, BATCH_OPTIONS = ("ways", "shots", "queries", "episodes"), ("epochs", "batch_size")


def choose_recipe(images: ImageSet, device: torch.device, asked: dict[str, Any]) -> Recipe:
    """Complete the options that were given. `images` have a split, but no rotations yet."""
    method = _choice(asked, "method", METHODS)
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
    channels, normalize = asked.get("channels", channels), asked.get("normalize")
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
        normalize=None if normalize is None else check_normalization(normalize, channels),
        bits=check_bits(asked.get("bits", images.bits)),
        own_pooling=asked.get("own_pooling", is_transformers_model(backbone)),
        init=asked.get("init"),
        rotations=rotations,
        # Grey sets are mostly characters, which a flip would turn into others.
        augment=_flag("augment", asked.get("augment", not episodic and images.channels == 3)),
        **(_episode_options(images, sizes, asked) if episodic else _batch_options(sizes, asked)),
        **_optimizer_options(asked, episodic),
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
    kept = given_options(asdict(stored)) | network_options(stored)
    # Another method would not take the stored options.
    same_method = asked.get("method", stored.method) == stored.method
    recipe = choose_recipe(images, device, kept | asked if same_method else asked)
    length = "episodes" if stored.episodes else "epochs"
    longest: dict[str, Any] = {length: max(getattr(recipe, length) or 0, getattr(stored, length))}
    # A cosine is drawn over the whole length, so a longer run would have begun otherwise.
    allowed = asdict(stored if stored.schedule == "cosine" else replace(stored, **longest))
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


def network_options(recipe: Recipe) -> dict[str, Any]:
    """Return the settings that a trained network's weights depend on."""
    names = "backbone", "size", "channels", "normalize", "bits", "own_pooling"
    return {name: value for name in names if (value := getattr(recipe, name)) is not None}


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
    given = shot_counts(asked["shots"]) if "shots" in asked else ()
    queries = whole_number("queries", asked["queries"]) if "queries" in asked else None
    # Training wants queries too, so default shots leave them half of the images.
    most, queries = fit_defaults(
        smallest, usual.shots, usual.queries, max(given, default=None), queries, smallest // 2 or 1
    )
    shots = given or (most,)
    require_images(sizes, "train", max(shots), queries)
    episodes = _count(asked, "episodes", usual.episodes)
    return {"ways": ways, "shots": tuple(sorted(shots)), "queries": queries, "episodes": episodes}


def _batch_options(sizes: list[tuple[int, Any]], asked: dict[str, Any]) -> dict[str, Any]:
    share = sum(count for count, _ in sizes) // rank_and_world_size()[1]
    batch_size = _count(asked, "batch_size", min(16, share), least=2)
    if batch_size > share:
        raise ValueError(f"batch_size={batch_size} is more than the {share} images of an epoch")
    return {"epochs": _count(asked, "epochs", 400), "batch_size": batch_size}


def _optimizer_options(asked: dict[str, Any], episodic: bool) -> dict[str, Any]:
    optimizer = _choice(asked, "optimizer", tuple(LEARNING_RATES))
    schedule = _choice(asked, "schedule", SCHEDULES)
    halve_every = _count(asked, "halve_every", 2000 * (episodic and schedule == "step"), least=0)
    if halve_every and schedule == "cosine":
        raise ValueError("the cosine schedule has no halve_every; that is the step schedule's")
    if "momentum" in asked and optimizer != "sgd":
        raise ValueError(f"{optimizer} has no momentum; choose optimizer='sgd' (--optimizer sgd)")
    momentum = real_number("momentum", asked.get("momentum", 0.9), zero_ok=True)
    if momentum >= 1:
        raise ValueError(f"momentum must be below 1, not {momentum}")
    rate = asked.get("learning_rate", LEARNING_RATES[optimizer])
    decay = asked.get("weight_decay", 0.01 if optimizer == "adamw" else 0.0)
    return {
        "optimizer": optimizer,
        "learning_rate": real_number("learning_rate", rate),
        "momentum": momentum if optimizer == "sgd" else None,
        "weight_decay": real_number("weight_decay", decay, zero_ok=True),
        "schedule": schedule,
        "halve_every": halve_every,
    }


def _choice(asked: dict[str, Any], name: str, choices: tuple[str, ...]) -> str:
    """The first choice is the default."""
    if (value := asked.get(name, choices[0])) not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")
    return value


def _count(asked: dict[str, Any], name: str, default: int, least: int = 1) -> int:
    return whole_number(name, asked.get(name, default), least)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)

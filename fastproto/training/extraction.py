"""Images to a bank of features."""

import itertools
import os
import warnings
from collections.abc import Set
from typing import Any

import torch
from torch import nn

from fastproto.data.bank import FeatureBank
from fastproto.embedding.datasets import Data, conventions_of, load_images
from fastproto.embedding.encoder import Encoder, choose_normalization, input_channels
from fastproto.embedding.extraction import encode_images
from fastproto.embedding.feed import ImageFeed
from fastproto.embedding.hardware import working_on
from fastproto.embedding.images import ImageSet
from fastproto.embedding.sizes import Size, image_size
from fastproto.training.runs import Run, load_run
from fastproto.utils.checks import first_few
from fastproto.utils.distributed import choose_device


def extract(
    model: Run | str | os.PathLike[str] | nn.Module,
    data: Data,
    *,
    root: str | os.PathLike[str] | None = None,
    split: str = "all",
    rotations: bool | None = None,
    size: int | Size | None = None,
    normalize: Any = None,
    batch_size: int | None = None,
    precision: str = "float32",
    device: str | torch.device | None = None,
    progress: bool = True,
) -> FeatureBank:
    """Compute each image's features in eval mode, as a float32 bank on the CPU.

    The bank records the class split, so that `evaluate` scores classes that were not trained on.
    Inside `spread()`, the ranks share the images and each gets the whole bank.

    Args:
        model: a run, the path of one, or any module from [B, C, H, W] to features.
        data, root: the images, as for `load_images`.
        split: "train", "val", "test" or "all".
        rotations: add the right-angle turns as classes. The default is to for Omniglot, and for
            the classes of a run that did.
        size: what the network reads. The default is the run's, or the images' own.
        normalize: "imagenet" or (mean, std). The default is the run's, or a timm model's own.
        batch_size: images at once. It changes the features only by rounding.
        precision: "float32" or "bfloat16".
        device: the default is a GPU if there is one. A module is put back where it was.
        progress: show a bar.
    """
    target = choose_device(device)
    if isinstance(model, str | os.PathLike):
        model = load_run(model)
    if not isinstance(model, Run | nn.Module):
        raise TypeError(f"model must be a run, a path or an nn.Module, not {type(model).__name__}")
    run, backbone = (model, model.backbone) if isinstance(model, Run) else (None, model)
    if run is not None:
        size = run.recipe.size if size is None else size
        normalize = run.recipe.normalize if normalize is None else normalize
    images = load_images(data, root=root, size=size, progress=progress)
    images = _classes_as_trained(images, run, rotations)
    rows = images.rows(split)
    if len(rows) == 0:
        raise ValueError(f"there are no {split!r} images: {images.describe_classes()}")

    channels = run.recipe.channels if run else input_channels(backbone, images.channels)
    encoder = Encoder(
        backbone,
        images.size if size is None else image_size(size),
        channels,
        choose_normalization(normalize, backbone, channels),
        channels_last=run is not None and run.recipe.built_in,
    )
    tensors = itertools.chain(backbone.parameters(), backbone.buffers())
    home = next((tensor.device for tensor in tensors), target)
    feed = ImageFeed(images.images, rows, target, reused=False)
    try:
        with working_on(target):
            features = encode_images(encoder.to(target), feed, batch_size, precision, progress)
    finally:
        backbone.to(home)
    parts = None if images.split is None else dict(enumerate(images.split.tolist()))
    bank = FeatureBank(features, images.labels[rows], split=parts)
    bank.index.names = images.class_names[bank.index.names]
    return bank


def _classes_as_trained(images: ImageSet, run: Run | None, rotations: bool | None) -> ImageSet:
    """Give the run's own classes the split and the rotations that they had in training."""
    names, usual = images.class_names.tolist(), conventions_of(images).rotations
    if run is not None and _same_classes(names, run.split.keys()):
        usual = run.recipe.rotations
        if images.split is None:
            images = images.with_split([run.split.get(name, "test") for name in names])
        elif seen := [
            name
            for name, part in zip(names, images.split, strict=True)
            if part == "test" and run.split.get(name) == "train"
        ]:
            # Unrelated sets can share names, so this is not refused.
            warnings.warn(
                f"the run trained on classes called {first_few(seen, len(seen))}, which these "
                "images hold out for testing; if they are the same, the scores will be too high",
                stacklevel=3,
            )
    return images.with_rotations() if (usual if rotations is None else rotations) else images


def _same_classes(names: list[Any], known: Set[Any]) -> bool:
    """One shared name is enough, but sets that merely number their classes share many."""
    return known == set(names) or any(isinstance(name, str) and name in known for name in names)

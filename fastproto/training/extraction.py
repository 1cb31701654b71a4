"""Images to a bank of features, through a run or a user's module."""

import os
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fastproto.data.arrays import as_tensor
from fastproto.data.bank import FeatureBank
from fastproto.embedding.datasets import Data, conventions_of, load_images, standard_name
from fastproto.embedding.decoding import decode_files
from fastproto.embedding.embed import bit_depth, embed_images
from fastproto.embedding.encoder import Encoder
from fastproto.embedding.extraction import encode_images
from fastproto.embedding.feed import ImageFeed
from fastproto.embedding.folders import find_classes
from fastproto.embedding.hardware import inference, lent_to
from fastproto.embedding.images import ImageSet
from fastproto.embedding.inputs import Inputs, read_image_folder
from fastproto.embedding.models.pooling import is_transformers_model
from fastproto.embedding.models.vision import VisionModel
from fastproto.embedding.preprocessing import (
    Normalize,
    Preprocessing,
    check_normalization,
    choose_preprocessing,
    input_channels,
)
from fastproto.embedding.sizes import Size, image_size
from fastproto.training.lineage import same_classes, seen_classes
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
    normalize: Normalize | None = None,
    bits: int | None = None,
    batch_size: int | None = None,
    precision: str = "float32",
    device: str | torch.device | None = None,
    progress: bool = True,
) -> FeatureBank:
    """Compute each image's features in eval mode.

    Inside `spread()`, the ranks share the images and each gets the whole bank.

    Args:
        model: a run, the path of one, or any module from [B, C, H, W] to features. A
            transformers model gets the preprocessing and the pooling that `embed` gives it.
        data, root, bits: the images, as for `load_images`; or a folder of them with no classes.
        split: "train", "val", "test" or "all".
        rotations: add the right-angle turns as classes. The default is to for Omniglot, and for
            the classes of a run that did.
        size: what the network reads. The default is the run's or a pretrained module's own,
            and otherwise the images'.
        normalize: "imagenet" or (mean, std). The default is the run's or a pretrained module's.
        batch_size: images at once. It changes the features only by rounding.
        precision: "float32" or "bfloat16".
        device: the default is a GPU if there is one. A module is put back where it was.
        progress: show a bar.

    Returns:
        A float32 bank on the CPU. It records the file names, and the class split, so that
        `evaluate` scores classes that were not trained on.

    Raises:
        ValueError: an image is damaged, or a pretrained module does not record its size or its
            normalisation and none is given.

    Example:
        >>> print(fp.evaluate(fp.extract("runs/birds", "birds/")))
    """
    target = choose_device(device)
    if isinstance(model, str | os.PathLike):
        model = load_run(model)
    if isinstance(model, Run):
        run, backbone, recipe = model, model.backbone, model.recipe
        size, bits = recipe.size if size is None else size, recipe.bits if bits is None else bits
        own = Preprocessing(image_size(size), recipe.normalize if normalize is None else normalize)
    elif isinstance(model, nn.Module):
        run, backbone, own = None, model, choose_preprocessing(model, size, normalize)
    else:
        raise TypeError(f"model must be a run, a path or an nn.Module, not {type(model).__name__}")

    files = _image_files(data, root, rotations, own)
    if files is None:
        images = load_images(data, root=root, size=own.size, bits=bits, progress=progress)
        images = _classes_as_trained(images, run, rotations)
        inputs, pixels, rows = (
            Inputs.from_image_set(images, split),
            images.images,
            images.rows(split),
        )
    else:
        inputs = files.select(split)
    if own.processor is not None:
        pretrained, bits = VisionModel(backbone, own.processor), bit_depth(inputs, bits)
        with lent_to(target, backbone), inference(backbone, target, precision):
            return inputs.bank(
                embed_images(pretrained, inputs.items, bits, target, batch_size, progress)
            )

    if files is not None:
        pixels = as_tensor(decode_files(inputs.items, own.size, bits, progress)[0], "images")
        rows = np.arange(len(pixels))
    encoder = _encoder(backbone, run, own, pixels)
    with lent_to(target, backbone):
        encoder.to(target).feature_width()  # which explains a size that the backbone cannot read
        feed = ImageFeed(pixels, rows, target, reused=False)
        return inputs.bank(encode_images(encoder, feed, batch_size, precision, progress))


def _image_files(
    data: Data, root: object, rotations: bool | None, own: Preprocessing
) -> Inputs | None:
    """List a folder that is not to be an ImageSet: one with no classes, or one for a processor."""
    if not isinstance(data, str | os.PathLike) or root or rotations or standard_name(data):
        return None
    if not os.path.isdir(data) or (own.processor is None and find_classes(Path(data))):
        return None
    return read_image_folder(Path(data))


def _encoder(backbone: nn.Module, run: Run | None, own: Preprocessing, pixels: Tensor) -> Encoder:
    _, height, width, found = pixels.shape
    channels = run.recipe.channels if run else input_channels(backbone, found)
    return Encoder(
        backbone,
        own.size or (height, width),
        channels,
        None if own.normalize is None else check_normalization(own.normalize, channels),
        channels_last=run is not None and run.recipe.built_in,
        own_pooling=run.recipe.own_pooling if run else is_transformers_model(backbone),
    )


def _classes_as_trained(images: ImageSet, run: Run | None, rotations: bool | None) -> ImageSet:
    """Give the run's own classes the split and the rotations that they had in training."""
    names, usual = images.class_names.tolist(), conventions_of(images).rotations
    if run is not None and same_classes(names, run.split.keys()):
        usual = run.recipe.rotations
        if (split := images.parts()) is None:
            images = images.with_split([run.split.get(name, "test") for name in names])
        elif seen := seen_classes(split, run.split, ("test",)):
            # Unrelated sets can share names, so this is not refused.
            warnings.warn(
                f"the run trained on classes called {first_few(seen, len(seen))}, which these "
                "images hold out for testing; if they are the same, the scores will be too high",
                stacklevel=3,
            )
    return images.with_rotations() if (usual if rotations is None else rotations) else images

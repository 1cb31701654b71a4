"""The size and the normalisation of the images that a user's module reads."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image
from torch import nn

from fastproto.embedding.models.pooling import is_transformers_model
from fastproto.embedding.models.vision import find_processor
from fastproto.embedding.sizes import Size, image_size

Normalization = tuple[tuple[float, ...], tuple[float, ...]]  # each channel's mean, then deviation
Normalize = Literal["imagenet"] | Sequence[float | Sequence[float]]  # as a caller may give it

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Preprocessing(NamedTuple):
    """What was asked for, or else what the module was pretrained with; None where neither says."""

    size: Size | None
    normalize: Normalize | None
    processor: Any = None  # a transformers model's own, unless another size was asked for


def choose_preprocessing(
    module: nn.Module, size: int | Size | None, normalize: Normalize | None
) -> Preprocessing:
    """Complete the options from a pretrained module, and ask for what it does not record."""
    source = getattr(module, "name_or_path", None)  # of a pretrained Hugging Face model
    is_needed = size is None or normalize is None
    processor = find_processor(module) if is_needed and is_transformers_model(module) else None
    own = _of_processor(processor) if processor is not None else _of_module(module)
    if size is None and own.size is None and (source or own.normalize):
        raise ValueError(
            f"the pretrained {source or type(module).__name__} does not record the size of its "
            "images, and reads other sizes badly; pass size=, such as size=224"
        )
    if normalize is None and own.normalize is None and source:
        raise ValueError(
            f"the Hugging Face model {source} does not record how its images were normalised; "
            "pass normalize=(processor.image_mean, processor.image_std)"
        )
    if size is not None:
        own = own._replace(size=image_size(size), processor=None)
    if normalize is not None and processor is not None:
        mean, deviation = check_normalization(normalize, 3)
        processor.image_mean, processor.image_std, processor.do_normalize = mean, deviation, True
    return own if normalize is None else own._replace(normalize=normalize)


def _of_processor(processor: Any) -> Preprocessing:
    # Processors state their size in half a dozen ways, so ask for an image.
    pixels = processor(images=Image.new("RGB", (64, 64)), return_tensors="np")["pixel_values"]
    normalize = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return Preprocessing(image_size(pixels.shape[-2:]), normalize, processor)


def _of_module(module: nn.Module) -> Preprocessing:
    if timm := getattr(module, "pretrained_cfg", None):
        size = image_size(timm["input_size"][-2:]) if "input_size" in timm else None
        fits = len(timm.get("mean", ())) == input_channels(module, 3)
        return Preprocessing(size, (timm["mean"], timm["std"]) if fits else None)
    config = getattr(module, "config", None) if getattr(module, "name_or_path", None) else None
    size = getattr(getattr(config, "vision_config", config), "image_size", None)
    return Preprocessing(size and image_size(size), None)


def input_channels(backbone: nn.Module, default: int) -> int:
    """Return whether a user's network reads grey or RGB, going by its first convolution."""
    first = next((layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d)), None)
    return first.in_channels if first is not None and first.in_channels in (1, 3) else default


def check_normalization(asked: Normalize, channels: int) -> Normalization:
    """Return a mean and a deviation for each channel."""
    try:
        table = np.array(
            IMAGENET if isinstance(asked, str) and asked == "imagenet" else asked, float
        )
        mean, deviation = np.broadcast_to(table.reshape(len(table), -1), (2, channels))
        if len(table) != 2 or not (np.isfinite(table).all() and deviation.min() > 0):
            raise ValueError
    except (ValueError, TypeError):
        raise ValueError(
            f"normalize must be 'imagenet' (for RGB) or (mean, std), each one number or one for "
            f"each of {channels} channels, with std above 0; not {asked!r}"
        ) from None
    return tuple(mean.tolist()), tuple(deviation.tolist())

"""A backbone with what surrounds it: uint8 images in, rows of features out."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastproto.embedding.hardware import evaluating
from fastproto.embedding.models.pooling import image_features
from fastproto.embedding.preprocessing import Normalization
from fastproto.embedding.sizes import Size

# Where the features are in a module's named outputs, best first.
_OUTPUT_FIELDS = ("image_embeds", "pooler_output", "last_hidden_state", "logits")


class Encoder(nn.Module):
    """Maps uint8 images [B, H, W, C] to features [B, D].

    Args:
        augment: applied in training mode to the float images [B, C, H, W].
        channels_last: hand the backbone its images in that layout. A module that calls `view`
            fails on it, so it is for the backbones that are built in.
        own_pooling: the backbone is a transformers model, to be read as `embed` reads it.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        size: Size,
        channels: int,
        normalize: Normalization | None,
        *,
        augment: Callable[[Tensor], Tensor] | None = None,
        channels_last: bool = False,
        own_pooling: bool = False,
    ) -> None:
        super().__init__()
        self.backbone, self.size, self.channels, self.augment = backbone, size, channels, augment
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.normalize, self.own_pooling = normalize is not None, own_pooling
        mean, deviation = torch.from_numpy(np.array(normalize or ((0,), (1,)), np.float32))
        self.register_buffer("mean", mean[:, None, None], persistent=False)
        self.register_buffer("deviation", deviation[:, None, None], persistent=False)
        floats = (weight.dtype for weight in backbone.parameters() if weight.is_floating_point())
        self.dtype = next(floats, torch.float32)

    def forward(self, pixels: Tensor) -> Tensor:
        images = _fit(pixels.permute(0, 3, 1, 2).float() / 255, self.size)
        if self.augment and self.training:
            images = self.augment(images)
        images = grey(images) if self.channels == 1 else images.expand(-1, 3, -1, -1)
        if self.normalize:
            images = (images - self.mean) / self.deviation
        # A copy, because one channel's strides can pass for either layout.
        images = images.to(self.dtype, memory_format=self.layout, copy=True)
        if self.own_pooling:
            return image_features(self.backbone, {"pixel_values": images})
        return _feature_rows(self.backbone(images), len(pixels))

    def feature_width(self) -> int:
        blank = torch.zeros(
            2, *self.size, self.channels, dtype=torch.uint8, device=self.mean.device
        )
        try:
            with evaluating(self):
                return self(blank).shape[1]
        except RuntimeError as error:
            shape = [2, self.channels, *self.size]
            raise ValueError(f"the backbone fails on images of shape {shape}: {error}") from error


def grey(images: Tensor) -> Tensor:
    """Return the luma [B, 1, H, W] of ITU-R BT.601."""
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _fit(images: Tensor, size: Size) -> Tensor:
    """Crop the centre to the proportions of `size`, and scale it to that."""
    height, width = images.shape[2:]
    if (height, width) == size:
        return images
    scale = min(height / size[0], width / size[1])
    rows, columns = (max(1, round(side * scale)) for side in size)
    centre = images.narrow(2, (height - rows) // 2, rows).narrow(3, (width - columns) // 2, columns)
    return F.interpolate(centre, size, mode="bicubic", antialias=True).clamp(0, 1)


def _feature_rows(output: Any, count: int) -> Tensor:
    if isinstance(output, Mapping):
        field = next((name for name in _OUTPUT_FIELDS if output.get(name) is not None), None)
        if field is None:
            raise TypeError(f"the backbone returned {list(output)}, but none of {_OUTPUT_FIELDS}")
        output = output[field]
        if field == "last_hidden_state":  # tokens [B, T, D], or maps [B, D, H, W]
            output = output.mean(1 if output.ndim == 3 else (2, 3))
    if not isinstance(output, Tensor):
        raise TypeError(f"the backbone must return one tensor, not a {type(output).__name__}")
    if output.ndim < 2 or len(output) != count:
        raise ValueError(
            f"the backbone must return [{count}, ...] for {count} images, not {list(output.shape)}"
        )
    return output.flatten(1)

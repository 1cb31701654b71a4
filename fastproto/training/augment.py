"""Chen et al.'s augmentation, for a whole batch at once and with no host sync."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastproto.embedding.encoder import grey

SMALLEST_AREA, WIDEST_RATIO, JITTER = 0.08, 4 / 3, 0.4


def augment(images: Tensor) -> Tensor:
    """Crop, flip and jitter each of `images` [B, C, H, W], whose values run from 0 to 1."""
    return jitter(crop_and_flip(images))


def crop_and_flip(images: Tensor) -> Tensor:
    count, _, height, width = images.shape
    area, ratio, top, left, flip = torch.rand(5, count, 1, device=images.device)
    side = (SMALLEST_AREA + (1 - SMALLEST_AREA) * area).sqrt()
    stretch = ((ratio - 0.5) * math.log(WIDEST_RATIO)).exp()
    rows, columns = _window(side / stretch, top, height), _window(side * stretch, left, width)
    columns = torch.where(flip < 0.5, columns.flip(1), columns)
    grid = torch.stack(torch.broadcast_tensors(columns[:, None], rows[:, :, None]), 3)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _window(extent: Tensor, place: Tensor, pixels: int) -> Tensor:
    """Return where [B, pixels] to sample a part of an axis that runs from -1 to 1."""
    extent = extent.clamp(max=1)
    centres = (2 * torch.arange(pixels, device=extent.device) + 1) / pixels - 1
    return (2 * place - 1) * (1 - extent) + extent * centres


def jitter(images: Tensor) -> Tensor:
    draws = torch.rand(3, len(images), 1, 1, 1, device=images.device)
    brightness, contrast, saturation = 1 + JITTER * (2 * draws - 1)
    images = (images * brightness).clamp(0, 1)
    images = torch.lerp(grey(images).mean((2, 3), keepdim=True), images, contrast).clamp(0, 1)
    return torch.lerp(grey(images), images, saturation).clamp(0, 1)

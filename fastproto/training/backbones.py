"""The papers' networks. Each maps float images [B, C, H, W] to features [B, D]."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from fastproto.embedding.sizes import Size, image_size
from fastproto.training.conv_block import ConvBlock, FirstConvBlock
from fastproto.utils.checks import whole_number


class Residual(nn.Module):
    """`depth` convolutions with batch normalisation, around which the input is added."""

    def __init__(
        self, inputs: int, width: int, *, depth: int = 2, stride: int = 1, leak: float = 0.0
    ) -> None:
        super().__init__()
        self.activation = nn.LeakyReLU(leak, inplace=True) if leak else nn.ReLU(inplace=True)
        self.body = _normalised_conv(inputs, width, 3, stride)
        for _ in range(depth - 1):
            self.body.extend([self.activation, *_normalised_conv(width, width, 3)])
        same_shape = inputs == width and stride == 1
        self.shortcut = nn.Identity() if same_shape else _normalised_conv(inputs, width, 1, stride)

    def forward(self, maps: Tensor) -> Tensor:
        return self.activation(self.body(maps) + self.shortcut(maps))


def _normalised_conv(inputs: int, width: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, width, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(conv, nn.BatchNorm2d(width))


def _conv4(channels: int, size: Size) -> list[nn.Module]:
    return [FirstConvBlock(channels, 64), *(ConvBlock(64, 64) for _ in range(3)), nn.Flatten()]


def _fc60(channels: int, size: Size) -> list[nn.Module]:
    return [*_conv4(channels, size), nn.Linear(64 * (size[0] // 16) * (size[1] // 16), 60)]


def _resnet7(channels: int, size: Size) -> list[nn.Module]:
    layers = [*_normalised_conv(channels, 64, 3), nn.MaxPool2d(2), nn.ReLU()]
    for inputs, width in pairwise([64, 128, 256, 256]):
        layers += [Residual(inputs, width), nn.MaxPool2d(2)]
    return [*layers, nn.Flatten()]


def _resnet12(channels: int, size: Size) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, width in pairwise([channels, 64, 160, 320, 640]):
        layers += [Residual(inputs, width, depth=3, leak=0.1), nn.MaxPool2d(2)]
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()]


def _resnet18(channels: int, size: Size) -> list[nn.Module]:
    if max(size) <= 84:
        layers = [*_normalised_conv(channels, 64, 3), nn.ReLU()]
    else:
        layers = [*_normalised_conv(channels, 64, 7, 2), nn.MaxPool2d(3, 2, padding=1), nn.ReLU()]
    for inputs, width in pairwise([64, 64, 128, 256, 512]):
        layers += [Residual(inputs, width, stride=width // inputs), Residual(width, width)]
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()]


# Stored checkpoints name their weights by position in these lists.
_LAYERS: dict[str, Callable[[int, Size], list[nn.Module]]] = {
    "conv4": _conv4,
    "fc60": _fc60,
    "resnet7": _resnet7,
    "resnet12": _resnet12,
    "resnet18": _resnet18,
}
BACKBONES = tuple(_LAYERS)


def built_in_name(asked: object) -> str:
    """Match "Conv-4" and "ResNet18" too."""
    name = asked.lower().replace("-", "") if isinstance(asked, str) else None
    if name is None or name not in BACKBONES:
        kind = TypeError if name is None else ValueError
        raise kind(f"backbone must be an nn.Module or one of {BACKBONES}, not {asked!r}")
    return name


def build_backbone(name: str, channels: int = 3, size: int | Size = 84) -> nn.Sequential:
    """Return a new network, with channels-last weights, from images [B, C, H, W] to [B, D].

    Args:
        name: "conv4", "fc60", "resnet7", "resnet12" or "resnet18".
        channels, size: of its images; the size is a side or (height, width).

    Raises:
        ValueError: the name is unknown, or the images are too small for the network.

    Example:
        >>> fp.build_backbone("conv4", 1, 28)(torch.rand(8, 1, 28, 28)).shape
        torch.Size([8, 64])
    """
    name, channels, size = built_in_name(name), whole_number("channels", channels), image_size(size)
    if name != "resnet18" and min(size) < 16:
        raise ValueError(
            f"{name} halves its images four times, so they need 16 pixels a side; "
            f"these have {size[0]} x {size[1]}. Give a larger size"
        )
    network = nn.Sequential(*_LAYERS[name](channels, size))
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

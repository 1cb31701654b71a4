"""Conv-4's block, arranged to move less memory while it computes the same function."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The first convolution's output for this many pixels is 4 MB, which stays in the cache.
_PIXELS_AT_ONCE = 2**14


class ConvBlock(nn.Module):
    """A 3×3 convolution, batch normalisation, ReLU and 2×2 max-pooling."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, width, 3, padding=1)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, maps: Tensor) -> Tensor:
        if self.norm.training or not maps.is_cpu:
            normalised = self.norm(self.conv(maps))
        else:
            folded = self._fold(self.norm.running_mean, self.norm.running_var)
            normalised = F.conv2d(maps, *folded, padding=1)
        # ReLU commutes with the maximum, and after it has a quarter of the values to visit.
        return F.max_pool2d(normalised, 2).relu_()

    def _fold(self, mean: Tensor | None, variance: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of one convolution that also normalises."""
        conv, norm = self.conv, self.norm
        assert conv.bias is not None and mean is not None and variance is not None  # noqa: PT018
        scale = norm.weight * (variance + norm.eps).rsqrt()
        weight = conv.weight * scale[:, None, None, None]
        # `to` also resets the strides of a single channel, which decide the output's layout.
        return weight.to(memory_format=torch.channels_last), norm.bias + (conv.bias - mean) * scale


class FirstConvBlock(ConvBlock):
    """The block that reads the images, whose cost on a CPU is that of storing its activations.

    A convolution is linear, so the batch's mean and variance after it follow from those of the
    images' 3×3 patches. The normalisation then folds into the weights, the images no longer depend
    on each other, and a few at a time can be convolved and pooled in the cache.
    """

    def forward(self, maps: Tensor) -> Tensor:
        if not maps.is_cpu or maps.requires_grad or torch.compiler.is_compiling():
            return super().forward(maps)
        chunks = maps.split(max(1, _PIXELS_AT_ONCE // (maps.shape[2] * maps.shape[3])))
        with torch.autocast("cpu", enabled=False):
            weight, bias = self._folded(chunks)
        pooled = [F.max_pool2d(F.conv2d(chunk, weight, bias, padding=1), 2) for chunk in chunks]
        return torch.cat(pooled).relu_()

    def _folded(self, chunks: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        conv, norm = self.conv, self.norm
        assert conv.bias is not None
        mean, variance = norm.running_mean, norm.running_var
        if norm.training:
            count, patch_mean, covariance = _patch_moments(chunks)
            filters = conv.weight.flatten(1).double()  # [width, 9 C]
            mean = (filters @ patch_mean).to(conv.bias.dtype) + conv.bias
            variance = (filters @ covariance * filters).sum(1).clamp(min=0).to(conv.bias.dtype)
            self._track(mean.detach(), variance.detach() * (count / (count - 1)))
        return self._fold(mean, variance)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        """Update the running statistics as BatchNorm2d does."""
        state = dict(self.norm.named_buffers())
        batches = state["num_batches_tracked"].add_(1)
        momentum = 1 / int(batches) if self.norm.momentum is None else self.norm.momentum
        state["running_mean"].lerp_(mean, momentum)
        state["running_var"].lerp_(variance, momentum)


def _patch_moments(chunks: tuple[Tensor, ...]) -> tuple[int, Tensor, Tensor]:
    """Return the count, float64 mean [9 C] and covariance [9 C, 9 C] of zero-padded patches."""
    dtype = torch.promote_types(chunks[0].dtype, torch.float32)
    shift = chunks[0].mean(dtype=dtype)  # so that the products do not cancel
    count, sums, products = 0, [], []
    for chunk in chunks:
        padded = F.pad(chunk, (1, 1, 1, 1)).to(dtype).contiguous() - shift
        windows = padded.unfold(2, 3, 1).unfold(3, 3, 1).permute(0, 1, 4, 5, 2, 3)
        patches = windows.reshape(len(chunk), 9 * chunk.shape[1], -1)  # [images, 9 C, pixels]
        count += len(patches) * patches.shape[2]
        sums.append(patches.sum(2))
        products.append(patches @ patches.mT)
    mean, second = (
        torch.cat(part).sum(0, dtype=torch.float64) / count for part in (sums, products)
    )
    return count, mean + shift, second - mean.outer(mean)

"""SGD on the linear heads of many episodes, in plain torch: the kernels' specification."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

BATCH = 4


class Descent(NamedTuple):
    """torch.optim.SGD's settings. A `cosine_scale` other than 0 turns on weight normalisation."""

    rate: float
    momentum: float
    dampening: float
    decay: float
    cosine_scale: float


def train_heads(
    features: Tensor, labels: Tensor, weights: Tensor, order: Tensor, descent: Descent
) -> None:
    """Train `weights` [episodes, ways, dim + 1] in place on `features` [episodes, rows, dim].

    Both are contiguous float32, and `labels` [episodes, rows] is contiguous int64. Each epoch takes
    the rows BATCH at a time in its `order` [epochs, rows], int32. Logits are x.w, or with weight
    normalisation cosine_scale * g * x.w / |w|, where g is the last column, otherwise left alone.
    """
    rate, momentum, dampening, decay, cosine_scale = descent
    targets = one_hot(labels, weights.shape[1]).float().mT
    vectors, lengths = weights[..., :-1], weights[..., -1:]
    velocities, pushes, intake = torch.zeros_like(weights), torch.zeros_like(weights), 1.0
    for numbers in order:
        batches = features[:, numbers].split(BATCH, 1), targets[..., numbers].split(BATCH, 2)
        for rows, wanted in zip(*batches, strict=True):
            products = vectors @ rows.mT
            scales = vectors.new_ones(())
            shrink = vectors.new_zeros(())
            if cosine_scale:
                norms = vectors.norm(dim=2, keepdim=True)
                scales = cosine_scale * lengths / norms
            slopes = ((scales * products).softmax(1) - wanted) / rows.shape[1]
            if cosine_scale:
                along = (slopes * products).sum(2, keepdim=True)
                pushes[..., -1:] = cosine_scale * along / norms + decay * lengths
                shrink = scales * along / norms**2
            pushes[..., :-1] = (scales * slopes) @ rows + (decay - shrink) * vectors
            weights.sub_(velocities.mul_(momentum).add_(pushes, alpha=intake), alpha=rate)
            intake = 1 - dampening

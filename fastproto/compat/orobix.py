"""In place of `prototypical_loss.py` from orobix's Prototypical Networks for PyTorch."""

import numpy as np
import torch
from torch import Tensor

from fastproto.compat._means import logits_from
from fastproto.data.labels import ClassIndex
from fastproto.kernels.batch import PADDING
from fastproto.nn import functional
from fastproto.utils.checks import whole_number


def euclidean_dist(x: Tensor, y: Tensor) -> Tensor:
    """Return the squared distances [N, M] between the rows of x [N, D] and y [M, D]."""
    return -logits_from(y, x, "sqeuclidean")


def prototypical_loss(input: Tensor, target: Tensor, n_support: int) -> tuple[Tensor, Tensor]:
    """Return the loss and the accuracy. The first `n_support` rows of a label are its support."""
    if target.shape != input.shape[:1]:
        raise ValueError(f"target must have shape [{len(input)}], not {list(target.shape)}")
    index = ClassIndex.from_labels(target)
    if index.sizes.min() <= whole_number("n_support", n_support):
        name, size = index.name(int(index.sizes.argmin())), index.sizes.min()
        raise ValueError(f"n_support={n_support} leaves no query in class {name} of {size} rows")
    rows, slots = index.rows(), index.names.argsort().argsort().repeat(index.sizes)
    is_query = (
        np.arange(len(rows)) >= (index.sizes.cumsum() - index.sizes).repeat(index.sizes) + n_support
    )
    # Every row serves in one role and is padding in the other, so no features are copied.
    labels = np.full((2, len(rows)), PADDING)
    labels[is_query.astype(int), rows] = slots
    support_labels, query_labels = torch.from_numpy(labels).to(input.device)
    return functional.prototypical_loss(
        input, support_labels, input, query_labels, ways=len(index), return_accuracy=True
    )


class PrototypicalLoss(torch.nn.Module):
    def __init__(self, n_support: int) -> None:
        super().__init__()
        self.n_support = n_support

    def forward(self, input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return prototypical_loss(input, target, self.n_support)

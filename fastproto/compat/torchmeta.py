"""In place of `torchmeta.utils.prototype`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fastproto.compat._means import logits_from, own_labels
from fastproto.kernels.batch import PADDING
from fastproto.nn import functional


def get_num_samples(targets: Tensor, num_classes: int, dtype: torch.dtype | None = None) -> Tensor:
    """Return each class's count [B, num_classes] among targets [B, S], by default in their type."""
    is_counted = targets != PADDING
    counts = targets.new_zeros(len(targets), num_classes, dtype=torch.int64)
    counts.scatter_add_(1, targets.long() * is_counted, is_counted.long())
    return counts.to(dtype or targets.dtype)


def get_prototypes(embeddings: Tensor, targets: Tensor, num_classes: int) -> Tensor:
    """Return the class means [B, num_classes, D]; an absent class gets zeros."""
    return functional.prototypes(embeddings, targets, ways=num_classes)


def prototypical_loss(
    prototypes: Tensor, embeddings: Tensor, targets: Tensor, **kwargs: Any
) -> Tensor:
    """Return the loss on squared distances. `kwargs` are those of `F.cross_entropy`."""
    if kwargs.keys() <= {"reduction"} and not targets.is_floating_point():
        labels, ways = own_labels(prototypes), prototypes.shape[-2]
        return functional.prototypical_loss(
            prototypes, labels, embeddings, targets, ways=ways, **kwargs
        )
    logits = logits_from(prototypes, embeddings, "sqeuclidean")
    return cross_entropy(logits.movedim(-1, 1), targets, **kwargs)

"""For calls that are given prototypes, each of which is then the one support of its class."""

import torch
from torch import Tensor

from fastproto.nn.functional import Distance, prototypical_logits


def own_labels(prototypes: Tensor) -> Tensor:
    labels = torch.arange(prototypes.shape[-2], device=prototypes.device)
    return labels if prototypes.ndim == 2 else labels.expand(prototypes.shape[:-1])


def logits_from(prototypes: Tensor, query: Tensor, distance: Distance) -> Tensor:
    labels, ways = own_labels(prototypes), prototypes.shape[-2]
    return prototypical_logits(
        prototypes, labels, query, ways=ways, distance=distance, temperature=1
    )

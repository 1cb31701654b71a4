"""The labelled rows that a head or a per-episode transform is fitted on."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

State = dict[str, Tensor]  # what fitting gives; each tensor has a leading axis of episodes
_FEW_WAYS = 32  # up to which a product with one-hot labels is the quickest way to sum by class


class Draws(NamedTuple):
    """Where a head takes its random numbers from, so that no episode depends on its batch."""

    key: int
    episodes: Tensor  # [E], their numbers


@dataclass(frozen=True, eq=False)
class Support:
    """The supports of E episodes of one shape, with no padding. Deployment is one episode.

    Attributes:
        features: [E, S, d], float64 unless the head asks for another type.
        labels: int64 [E, S]. Every episode has each of 0..ways - 1, unless S is 0.
        dim: the features' own width, D. It exceeds d where rows come in coordinates of their span.
        class_embeddings: [E, ways, d], if the classes have any.
    """

    features: Tensor
    labels: Tensor
    ways: int
    dim: int = 0  # d, if it is left out
    class_embeddings: Tensor | None = None
    draws: Draws | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", self.dim or self.features.shape[2])

    def with_features(self, features: Tensor, class_embeddings: Tensor | None = None) -> Self:
        """Return the same supports after a map of their rows."""
        dim = self.dim if features.shape[2] == self.features.shape[2] else features.shape[2]
        return replace(self, features=features, dim=dim, class_embeddings=class_embeddings)

    @cached_property
    def one_hot(self) -> Tensor:
        """[E, S, ways]."""
        ways = torch.arange(self.ways, device=self.labels.device)
        return (self.labels[..., None] == ways).to(self.features.dtype)

    @cached_property
    def counts(self) -> Tensor:
        """[E, ways]."""
        counts = self.features.new_zeros(len(self.labels), self.ways)
        return counts.scatter_add_(1, self.labels, counts.new_ones(self.labels.shape))

    @cached_property
    def means(self) -> Tensor:
        """Each class's mean, [E, ways, d]."""
        return self.sum_by_class(self.features) / self.counts[..., None]

    @cached_property
    def centre(self) -> Tensor:
        """The mean of all the supports, [E, 1, d]."""
        return self.features.mean(1, keepdim=True)

    @cached_property
    def gram(self) -> Tensor:
        """[E, S, S]."""
        return self.features @ self.features.mT

    def residuals(self) -> Tensor:
        """Return each support less its class's mean, [E, S, d]."""
        return self.features - self.means.take_along_dim(self.labels[..., None], 1)

    def sum_by_class(self, values: Tensor) -> Tensor:
        """Return [E, ways, n] from `values` [E, S, n]."""
        if self.ways <= _FEW_WAYS:
            return self.one_hot.mT @ values
        episodes, _, width = values.shape
        places = self.labels + self.ways * torch.arange(episodes, device=values.device)[:, None]
        sums = values.new_zeros(episodes * self.ways, width)
        return sums.index_add_(0, places.flatten(), values.flatten(0, 1)).view(episodes, -1, width)

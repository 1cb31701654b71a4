"""The rows of a batch of episodes, and the span of each one's supports.

Every method that is fitted on an episode finds its directions within that span. Working in its
coordinates leaves no D in the solvers.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import embedding

from fastproto.kernels import backend_for


class EpisodeRows(NamedTuple):
    """Rows [episodes, count, D] of a table, gathered only as they are used."""

    table: Tensor
    numbers: Tensor  # [episodes, count], contiguous

    @classmethod
    def holding(cls, rows: Tensor) -> Self:
        numbers = torch.arange(rows.shape[0] * rows.shape[1], device=rows.device)
        return cls(rows.flatten(0, 1).contiguous(), numbers.view(rows.shape[:2]))

    @property
    def dim(self) -> int:
        return self.table.shape[1]

    def map(self, function: Callable[..., Tensor], *per_episode: Tensor) -> Tensor:
        """Return function(rows, *per_episode), taking few enough episodes to stay in cache."""
        budget = 2**18 if self.table.is_cpu else 2**26
        step = max(1, budget // (self.numbers.shape[1] * self.dim))
        parts = zip(*(x.split(step) for x in (self.numbers, *per_episode)), strict=True)
        return torch.cat([function(embedding(part[0], self.table), *part[1:]) for part in parts])

    def project(self, directions: Tensor) -> Tensor:
        """Return the products [episodes, count, c] with `directions` [episodes, c, D]."""
        return backend_for(self.table.device).project(self.table, self.numbers, directions)


class Supports(NamedTuple):
    rows: EpisodeRows
    labels: Tensor  # [episodes, count], contiguous int64; every episode has each of 0..ways - 1
    ways: int

    def targets(self) -> Tensor:
        """Return the labels one-hot, as float64 [episodes, ways, count]."""
        ways = torch.arange(self.ways, device=self.labels.device)[:, None]
        return (self.labels[:, None] == ways).double()


class Span:
    """An orthonormal basis for each episode's supports, or with `centred` for their differences.

    Attributes:
        coordinates: float64 [episodes, supports, min(supports, D)].
    """

    def __init__(self, support: EpisodeRows, centred: bool) -> None:
        self._support, self._centred = support, centred
        self.is_whole_space = support.numbers.shape[1] >= support.dim
        if self.is_whole_space:
            self.coordinates = support.map(self._widen)
            return
        gram = support.map(lambda rows: (wide := self._widen(rows)) @ wide.mT)
        # This gives each support a tiny direction of its own, so that repeated rows factorise.
        diagonal = gram.diagonal(dim1=1, dim2=2)
        diagonal += 1e-13 * diagonal.sum(1, keepdim=True) + 1e-280
        self.coordinates = torch.linalg.cholesky_ex(gram).L

    def _widen(self, rows: Tensor) -> Tensor:
        wide = rows.double()
        return wide - wide[:, :1] if self._centred else wide

    def lift(self, vectors: Tensor) -> Tensor:
        """Return the directions [episodes, c, D] whose coordinates are `vectors`."""
        if self.is_whole_space:
            return vectors
        mixes = torch.linalg.solve_triangular(self.coordinates, vectors, upper=False, left=False)
        return self._support.map(lambda rows, mix: mix @ self._widen(rows), mixes)

    def lower(self, directions: Tensor) -> Tensor:
        """Return the coordinates of the part of `directions` [episodes, c, D] within the span."""
        if self.is_whole_space:
            return directions
        products = self._support.map(lambda rows, given: self._widen(rows) @ given.mT, directions)
        return torch.linalg.solve_triangular(self.coordinates, products, upper=False).mT

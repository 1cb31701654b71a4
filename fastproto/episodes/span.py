"""The rows of a batch of episodes, and the span of each one's supports.

Every method that is fitted on an episode finds its directions within that span. Working in its
coordinates leaves no D in the solvers.
"""

from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fastproto.kernels import Gathered, backend_for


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

    def lengths(self) -> Tensor:
        """Return [episodes, count, 1]."""
        used, places = self.numbers.unique(return_inverse=True)
        once = Gathered(self.table, used[:, None])
        return once.map(lambda rows: rows.norm(dim=2))[places]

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
    """An orthonormal basis for each episode's supports, or with `centred` for their differences."""

    def __init__(self, support: EpisodeRows, centred: bool) -> None:
        self._support = Gathered(*support, centred)
        self._backend = backend_for(support.table.device)
        self.is_whole_space = support.numbers.shape[1] >= support.dim

    def gram(self) -> Tensor:
        return self._backend.multiply_supports(self._support, None)

    def mix(self, mixes: Tensor) -> Tensor:
        """Return `mixes` [episodes, c, supports] times the supports."""
        return self._backend.mix_supports(self._support, mixes)

    @cached_property
    def coordinates(self) -> Tensor:
        """float64 [episodes, supports, min(supports, D)]."""
        if self.is_whole_space:
            return self._support.map(lambda rows: rows)
        # This gives each support a tiny direction of its own, so that repeated rows factorise.
        diagonal = (gram := self.gram()).diagonal(dim1=1, dim2=2)
        diagonal += 1e-13 * diagonal.sum(1, keepdim=True) + 1e-280
        return torch.linalg.cholesky_ex(gram).L

    def lift(self, vectors: Tensor) -> Tensor:
        """Return the directions [episodes, c, D] whose coordinates are `vectors`."""
        if self.is_whole_space:
            return vectors
        mixes = torch.linalg.solve_triangular(self.coordinates, vectors, upper=False, left=False)
        return self.mix(mixes)

    def lower(self, directions: Tensor) -> Tensor:
        """Return the coordinates of the part of `directions` [episodes, c, D] within the span."""
        if self.is_whole_space:
            return directions
        products = self._backend.multiply_supports(self._support, directions)
        return torch.linalg.solve_triangular(self.coordinates, products, upper=False).mT

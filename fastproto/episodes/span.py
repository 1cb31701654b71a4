"""Coordinates in the span of an episode's rows, which leave no D in a solver."""

from functools import cached_property

import torch
from torch import Tensor


def gram_coordinates(gram: Tensor) -> Tensor:
    """Return lower-triangular rows [E, n, n] with the products `gram`, which is overwritten."""
    # Each row gets a tiny direction of its own, so that repeated rows factorise.
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += 1e-13 * diagonal.sum(1, keepdim=True) + 1e-280
    return torch.linalg.cholesky_ex(gram).L


class Span:
    """An orthonormal basis for each episode's `rows` [E, n, d], of float64."""

    def __init__(self, rows: Tensor) -> None:
        self._rows, self._is_whole_space = rows, rows.shape[1] + 1 >= rows.shape[2]

    @cached_property
    def coordinates(self) -> Tensor:
        """The rows' own, [E, n, about min(n, d)]."""
        return self._rows if self._is_whole_space else gram_coordinates(self._rows @ self._rows.mT)

    def lift(self, vectors: Tensor) -> Tensor:
        """Return the directions [E, c, d] whose coordinates are `vectors`."""
        if self._is_whole_space:
            return vectors
        mixes = torch.linalg.solve_triangular(self.coordinates, vectors, upper=False, left=False)
        return mixes @ self._rows

    def lower(self, directions: Tensor) -> Tensor:
        """Return the coordinates of the part of `directions` [E, c, d] within the span."""
        if self._is_whole_space:
            return directions
        products = directions @ self._rows.mT
        return torch.linalg.solve_triangular(self.coordinates.mT, products, upper=True, left=False)

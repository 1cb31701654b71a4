"""Coordinates in the span of an episode's rows, which leave no D in a solver."""

from functools import cached_property

import torch
from torch import Tensor

from fastproto.kernels import backend_for

NARROW = 32  # features up to this wide always reach a head in their own columns


def gram_coordinates(gram: Tensor) -> Tensor:
    """Return lower-triangular rows [E, n, n] with the products `gram`, which is overwritten."""
    # Each row gets a tiny direction of its own, so that repeated rows factorise.
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += 1e-13 * diagonal.sum(1, keepdim=True) + 1e-280
    return torch.linalg.cholesky_ex(gram).L


class Span:
    """An orthonormal basis for each episode's `rows` [E, n, d]. All that it returns is float64."""

    def __init__(self, rows: Tensor) -> None:
        self._rows, self._is_whole_space = rows, rows.shape[1] + 1 >= rows.shape[2]
        self._backend = backend_for(rows.device)

    @cached_property
    def coordinates(self) -> Tensor:
        """The rows' own, [E, n, about min(n, d)]."""
        if self._is_whole_space:
            return self._rows.double()
        return gram_coordinates(self._backend.multiply_supports(self._rows, None))

    def lift(self, vectors: Tensor) -> Tensor:
        """Return the directions [E, c, d] whose coordinates are `vectors`."""
        if self._is_whole_space:
            return vectors
        mixes = torch.linalg.solve_triangular(self.coordinates, vectors, upper=False, left=False)
        return self._backend.mix_supports(self._rows, mixes)

    def lower(self, directions: Tensor) -> Tensor:
        """Return the coordinates of the part of `directions` [E, c, d] within the span."""
        if self._is_whole_space:
            return directions
        products = self._backend.multiply_supports(self._rows, directions).mT
        return torch.linalg.solve_triangular(self.coordinates.mT, products, upper=True, left=False)

"""Unit rows: their radial kernel, and their clusters."""

import torch
from torch import Tensor

from fastproto.utils.memory import chunk_length

ALPHA = 0.05  # the ridge of kernel regression
SPREAD = 0.3  # of the kernel's exponent, over pairs of rows


def unit(rows: Tensor) -> Tensor:
    """Return the rows at length 1, however short they were. A row of zeros stays so."""
    lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return rows / lengths.clamp(min=torch.finfo(rows.dtype).tiny)


def bandwidth(cosines: Tensor) -> Tensor:
    """Return gamma [E, 1, 1] for the cosines [E, n, n] between unit rows."""
    count, own = cosines.shape[1], cosines.diagonal(dim1=1, dim2=2)
    squares = torch.linalg.matrix_norm(cosines).square() - own.square().sum(1)
    usual = (squares.clamp(min=0) / max(1, count * (count - 1))).sqrt()
    return (SPREAD / usual).clamp(1, 4)[:, None, None]


def rbf(cosines: Tensor, gamma: Tensor) -> Tensor:
    """Return exp(-gamma |a - b|^2 / 2) for unit rows with these cosines."""
    return torch.addcmul(-gamma, cosines, gamma).exp_()


def nearest(rows: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Return the largest cosine [n] of each unit row with the centres, and that centre's place."""
    step = chunk_length(len(centres) * rows.itemsize, rows.device)
    cosines, places = zip(*((part @ centres.T).max(1) for part in rows.split(step)), strict=True)
    return torch.cat(cosines), torch.cat(places)


def cluster(
    rows: Tensor,
    centres: Tensor,
    steps: int,
    weights: Tensor | None = None,
    covered: Tensor | None = None,
) -> Tensor:
    """Return `centres` [m, d] after steps of spherical k-means on unit rows [n, d].

    `covered` [n] is each row's cosine to the nearest of some other centres, which do not move.
    """
    weighted = rows if weights is None else rows * weights[:, None]
    for _ in range(steps):
        cosines, owners = nearest(rows, centres)
        if covered is not None:
            owners = owners.where(cosines > covered, len(centres))
        sums = centres.new_zeros(len(centres) + 1, rows.shape[1])
        sums = sums.index_add_(0, owners, weighted)[:-1]
        centres = unit(sums).where(sums.any(1, keepdim=True), centres)
    return centres

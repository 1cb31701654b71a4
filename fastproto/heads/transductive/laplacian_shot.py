"""Ziko et al. 2020, "Laplacian Regularized Few-Shot Learning"."""

import math

import torch
from torch import Tensor

from fastproto.heads.transductive.base import TransductiveHead, distances, unit
from fastproto.heads.transductive.bd_cspn import rectified, shifted
from fastproto.utils.checks import real_number, whole_number
from fastproto.utils.memory import chunk_length


class LaplacianShot(TransductiveHead):
    """BD-CSPN's prototypes, with a pull on each query towards the classes of its neighbours.

    Rows are first normalised. The paper's figures also centre them: `center+laplacian-shot`.

    Args:
        lam: the weight of the neighbours.
        neighbours: how many each query has. The paper's k = 3 counts the query itself.
        steps: the most updates. An episode stops sooner once its energy settles.
        tau: as in `BDCSPN`.

    Example:
        >>> fp.evaluate(features, labels, head=fp.heads.LaplacianShot(lam=0.5))
    """

    kind = "laplacian-shot"

    def __init__(
        self, lam: float = 0.7, neighbours: int = 2, steps: int = 20, tau: float = 10.0
    ) -> None:
        self.lam = real_number("lam", lam, zero_ok=True)
        self.neighbours = whole_number("neighbours", neighbours)
        self.steps = whole_number("steps", steps, least=0)
        self.tau = real_number("tau", tau)

    def _solve(self, support: Tensor, y: Tensor, query: Tensor) -> Tensor:
        support = unit(support)
        query = shifted(unit(query), support)
        d = distances(rectified(support, y, query, self.tau), query)
        neighbours = _nearest_others(query, self.neighbours)
        places = neighbours.flatten(1)[:, None].expand(-1, d.shape[1], -1)

        def proposal(u: Tensor) -> Tensor:
            """Return λAu - d, where A joins each query to its neighbours."""
            return self.lam * u.gather(2, places).unflatten(2, neighbours.shape[1:]).sum(2) - d

        logits, last = -d, torch.zeros_like(d[:, :1, :1])
        proposed, is_moving = proposal(logits.softmax(1)), torch.ones_like(last, dtype=torch.bool)
        for step in range(self.steps):
            logits = proposed.where(is_moving, logits)
            log_u = logits.log_softmax(1)
            proposed = proposal(u := log_u.exp())
            energy = (u * (log_u - proposed)).sum((1, 2), keepdim=True)
            if step >= 2:
                is_moving = is_moving & ((energy - last).abs() > 1e-6 * last.abs())
            last = energy
        return logits


def _nearest_others(x: Tensor, count: int) -> Tensor:
    """Return the places [E, count, n] of each row's nearest others, or of all if they are fewer."""
    episodes, rows, _ = x.shape
    step, found = chunk_length(24 * episodes * rows, x.device), []
    for first in range(0, max(rows, 1), step):
        d = distances(x[:, first : first + step], x)
        d.diagonal(first, 1, 2).fill_(math.inf)
        found.append(d.topk(min(count, max(rows - 1, 0)), largest=False).indices)
    return torch.cat(found, 1).mT

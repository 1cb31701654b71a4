"""What the transductive heads share.

Rows x are [E, n, d] and centroids w are [E, ways, d]. Labels y, responsibilities u and logits are
[E, ways, n], because a softmax over a few classes is slow along the last axis.
"""

import torch
from torch import Tensor

from fastproto.episodes.rows import State, Support
from fastproto.heads.base import Head


class TransductiveHead(Head):
    """A head whose preprocessing depends on the queries, so fitting only keeps the supports."""

    transductive = True
    rotation_invariant = True

    def fit(self, support: Support) -> State:
        return {"features": support.features, "one_hot": support.one_hot.mT}

    def logits(self, state: State, query: Tensor) -> Tensor:
        return self._solve(state["features"], state["one_hot"], query).mT

    def _solve(self, support: Tensor, y: Tensor, query: Tensor) -> Tensor:
        """Return the queries' logits [E, ways, Q]."""
        raise NotImplementedError


def unit(x: Tensor) -> Tensor:
    """L2 normalisation, which leaves a row of zeros as it is."""
    return torch.nn.functional.normalize(x, dim=2, eps=torch.finfo(x.dtype).tiny)


def centred_units(support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    """Subtract the mean of all the episode's rows, and then apply L2."""
    x = torch.cat([support, query], 1)
    x = unit(x - x.mean(1, keepdim=True))
    return x[:, : support.shape[1]], x[:, support.shape[1] :]


def closeness(w: Tensor, x: Tensor, scale: float) -> Tensor:
    """Return -scale |x - w|², less the term in x alone, which a softmax over classes ignores."""
    return torch.baddbmm(w.square().sum(2, keepdim=True), w, x.mT, beta=-scale, alpha=2 * scale)


def distances(w: Tensor, x: Tensor) -> Tensor:
    """Return |x - w|²."""
    return x.square().sum(2)[:, None] - closeness(w, x, 1)


class Classes:
    """The supports' sums by class, from which centroids start and to which queries are added."""

    def __init__(self, support: Tensor, y: Tensor) -> None:
        self._sums, self._shots = y @ support, y.sum(2, keepdim=True)

    def means(self) -> Tensor:
        return self._sums / self._shots

    def pool(self, u: Tensor, query: Tensor) -> Tensor:
        """Return each class's mean over its supports, and the queries as weighted by u."""
        return torch.baddbmm(self._sums, u, query) / (self._shots + u.sum(2, keepdim=True))

"""Liu, Song and Qin 2020, "Prototype Rectification for Few-Shot Learning", in the form that
Veilleux et al. 2021 run.
"""

import torch
from torch import Tensor

from fastproto.heads.transductive.base import Classes, TransductiveHead, distances, unit
from fastproto.utils.checks import real_number


class BDCSPN(TransductiveHead):
    """Prototypes that are remade once, from the supports and queries nearest to each.

    Rows are first normalised. The paper's figures also centre them: `center+bd-cspn`.

    Args:
        tau: multiplies the cosines in the softmax that weighs each row.

    Example:
        >>> fp.evaluate(features, labels, head=fp.heads.BDCSPN())
    """

    kind = "bd-cspn"

    def __init__(self, tau: float = 10.0) -> None:
        self.tau = real_number("tau", tau)

    def _solve(self, support: Tensor, y: Tensor, query: Tensor) -> Tensor:
        support, query = unit(support), unit(query)
        w = rectified(support, y, shifted(query, support), self.tau)
        return -distances(w, query)


def shifted(query: Tensor, support: Tensor) -> Tensor:
    """Return the queries, moved so that their mean is the supports'."""
    return query + (support.mean(1, keepdim=True) - query.mean(1, keepdim=True))


def rectified(support: Tensor, y: Tensor, query: Tensor, tau: float) -> Tensor:
    """Return the weighted mean of the rows that each class wins, or else its own mean."""
    w, x = Classes(support, y).means(), torch.cat([support, query], 1)
    cosines = unit(w) @ unit(x).mT
    wins = torch.zeros_like(cosines).scatter_(1, cosines.max(1, keepdim=True).indices, 1)
    won = wins.sum(2, keepdim=True)
    return torch.where(won > 0, (wins * (tau * cosines).softmax(1)) @ x / won.clamp(min=1), w)

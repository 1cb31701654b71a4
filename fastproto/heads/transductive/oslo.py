"""Boudiaf et al. 2023, "Open-Set Likelihood Maximization for Few-Shot Learning"."""

from torch import Tensor

from fastproto.episodes.rows import State
from fastproto.heads.transductive.base import Classes, TransductiveHead, centred_units, unit
from fastproto.utils.checks import real_number, whole_number


class OSLO(TransductiveHead):
    """Soft k-means in which a query counts as far as it seems an inlier, by its inlierness ξ.

    Rows are first centred on the episode's mean and normalised. The logits are cosines, and the
    novelty is 1 - ξ.

    Args:
        lam_xi: the weight of the entropy of ξ. A smaller one makes ξ nearer to 0 or 1.
        lam_z: likewise, of the assignments to classes.
        steps: how many times ξ, the assignments and the centroids are updated.

    Example:
        >>> fp.evaluate(features, labels, head=fp.heads.OSLO(), outliers=5).auroc
    """

    kind = "oslo"
    shift_invariant = True

    def __init__(self, lam_xi: float = 0.05, lam_z: float = 0.1, steps: int = 2) -> None:
        self.lam_xi = real_number("lam_xi", lam_xi)
        self.lam_z = real_number("lam_z", lam_z)
        self.steps = whole_number("steps", steps)

    def novelty(self, state: State, query: Tensor) -> Tensor:
        _, log_odds = self._ascend(state["features"], state["one_hot"], query)
        return (-log_odds[:, 0]).sigmoid()

    def _solve(self, support: Tensor, y: Tensor, query: Tensor) -> Tensor:
        return self._ascend(support, y, query)[0]

    def _ascend(self, support: Tensor, y: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines [E, ways, Q] to the last centroids, and ξ as log-odds [E, 1, Q]."""
        support, query = centred_units(support, query)
        classes = Classes(support, y)
        cosines = unit(classes.means()) @ query.mT
        u = cosines.new_full((), 1 / y.shape[1])
        for _ in range(self.steps):
            log_odds = (u * cosines).sum(1, keepdim=True) / self.lam_xi
            xi = log_odds.sigmoid()
            u = (xi / self.lam_z * cosines).softmax(1)
            cosines = unit(classes.pool(xi * u, query)) @ query.mT
        return cosines, log_odds

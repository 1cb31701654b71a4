"""Bendou et al. 2022, "EASY: Ensemble Augmented-Shot Y-shaped Learning"."""

from torch import Tensor

from fastproto.heads.transductive.base import (
    Classes,
    TransductiveHead,
    centred_units,
    closeness,
    distances,
)
from fastproto.utils.checks import real_number, whole_number


class SoftKMeans(TransductiveHead):
    """Soft k-means from the class means, with the supports held in their classes.

    Rows are first centred on the episode's mean and normalised.

    Args:
        tau: multiplies the squared distances in the softmax.
        steps: how many times the centroids are updated.

    Example:
        >>> fp.evaluate(features, labels, head=fp.heads.SoftKMeans(tau=10))
    """

    kind = "soft-kmeans"
    shift_invariant = True

    def __init__(self, tau: float = 5.0, steps: int = 29) -> None:
        self.tau = real_number("tau", tau)
        self.steps = whole_number("steps", steps, least=0)

    def _solve(self, support: Tensor, y: Tensor, query: Tensor) -> Tensor:
        support, query = centred_units(support, query)
        classes = Classes(support, y)
        w = classes.means()
        for _ in range(self.steps):
            w = classes.pool(closeness(w, query, self.tau).softmax(1), query)
        return -self.tau * distances(w, query)

"""Veilleux et al. 2021, "Realistic Evaluation of Transductive Few-Shot Learning"."""

import math

import torch
from torch import Tensor

from fastproto.heads.transductive.base import Classes, TransductiveHead, closeness, distances, unit
from fastproto.utils.checks import real_number, whole_number


class AlphaTIM(TransductiveHead):
    """TIM with the α-entropy H(p) = (1 - Σ p^α) / (α - 1), which tolerates unbalanced classes.

    Rows are first normalised. Adam then moves the centroids to lower the supports' cross-entropy
    - H(the queries' mean prediction) + their mean H(prediction).

    Args:
        alpha: above 1. None is 2 at one support a class, 5 at two to four, and then 7.
        tau: the logits are -tau/2 times the squared distances.
        rate: Adam's learning rate.
        steps: of Adam.

    Example:
        >>> fp.evaluate(features, labels, head=fp.heads.AlphaTIM(alpha=3), dirichlet=2)
    """

    kind = "alpha-tim"
    rotation_invariant = False  # Adam scales each channel by itself

    def __init__(
        self, alpha: float | None = None, tau: float = 15.0, rate: float = 1e-4, steps: int = 1000
    ) -> None:
        self.alpha = None if alpha is None else real_number("alpha", alpha)
        if self.alpha is not None and self.alpha <= 1:
            raise ValueError(f"alpha must be above 1, not {alpha}; the tim head is its limit at 1")
        self.tau = real_number("tau", tau)
        self.rate = real_number("rate", rate)
        self.steps = whole_number("steps", steps, least=0)

    def _solve(self, support: Tensor, y: Tensor, query: Tensor) -> Tensor:
        ways, supports = y.shape[1:]
        alpha = self.alpha or (2 if supports < 2 * ways else 5 if supports < 5 * ways else 7)
        x = unit(torch.cat([support, query], 1))
        w = Classes(x[:, :supports], y).means()
        mean = square = torch.zeros_like(w)  # Adam's moments
        for step in range(1, self.steps + 1):
            g = self.tau * _logit_gradients(closeness(w, x, self.tau / 2).softmax(1), y, alpha)
            g = torch.baddbmm(g.sum(2, keepdim=True) * w, g, x, beta=-1)  # Σ g (x - w)
            mean, square = mean.lerp(g, 0.1), square.lerp(g.square(), 0.001)
            root = math.sqrt(1 - 0.999**step)
            rate = self.rate * root / (1 - 0.9**step)
            w = w.addcdiv(mean, square.sqrt() + 1e-8 * root, value=-rate)
        return -self.tau / 2 * distances(w, x[:, supports:])


def _logit_gradients(p: Tensor, y: Tensor, alpha: float) -> Tensor:
    """Return the loss's gradient in the logits of the supports and then of the queries."""
    supports = y.shape[2]
    p, q = p[..., :supports], p[..., supports:]
    weighted = q * (q.mean(2, keepdim=True) ** (alpha - 1) - q ** (alpha - 1))
    of_queries = weighted.addcmul(q, weighted.sum(1, keepdim=True), value=-1)
    return torch.cat(
        [(p - y) / supports, of_queries * (alpha / (alpha - 1) / max(q.shape[2], 1))], 2
    )

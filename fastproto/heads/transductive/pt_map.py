"""Hu, Gripon and Pateux 2021, "Leveraging the Feature Distribution in Transfer-based Few-Shot
Learning".
"""

import torch
from torch import Tensor

from fastproto.heads.transductive.base import Classes, TransductiveHead, closeness, unit
from fastproto.utils.checks import real_number, whole_number


class PTMAP(TransductiveHead):
    """A power transform, and then centroids to which optimal transport deals the queries equally.

    The logits are the logarithm of the last transport plan. Since every class gets the same share,
    it loses to prototypes where the queries' classes are unbalanced, and cannot classify one query.

    Args:
        beta: the power. It keeps a negative feature's sign, where the authors' code gives NaN.
        lam: multiplies the squared distances, which are the costs of transport.
        rate: the part of the way that a centroid moves in a step, up to 1.
        steps: how many times the centroids move.
        sweeps: of Sinkhorn's algorithm in each step. They carry on from the step before, so few
            are needed to reach the plan that the authors' code takes up to 1000 for.

    Example:
        >>> fp.evaluate(features, labels, head=fp.heads.PTMAP(rate=0.4))
    """

    kind = "pt-map"
    rotation_invariant = False  # the power acts on each channel

    def __init__(
        self,
        beta: float = 0.5,
        lam: float = 10.0,
        rate: float = 0.2,
        steps: int = 20,
        sweeps: int = 50,
    ) -> None:
        self.beta, self.rate = real_number("beta", beta), real_number("rate", rate)
        if max(self.beta, self.rate) > 1:
            raise ValueError(f"beta and rate must be at most 1, not {beta} and {rate}")
        self.lam = real_number("lam", lam)
        self.steps = whole_number("steps", steps, least=0)
        self.sweeps = whole_number("sweeps", sweeps)

    def _solve(self, support: Tensor, y: Tensor, query: Tensor) -> Tensor:
        classes, query = Classes(self._transformed(support), y), self._transformed(query)
        w = classes.means()
        log_plan, bias = self._transport(w, query, torch.zeros_like(w[..., :1]))
        for _ in range(self.steps):
            w = w.lerp(classes.pool(log_plan.exp(), query), self.rate)
            log_plan, bias = self._transport(w, query, bias)
        return log_plan

    def _transformed(self, x: Tensor) -> Tensor:
        """The supports and the queries are each centred on their own mean."""
        x = x + 1e-6
        x = unit((x.abs() ** self.beta).copysign(x))
        return unit(x - x.mean(1, keepdim=True))

    def _transport(self, w: Tensor, query: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log of the plan that gives each query a mass of 1 and each class Q / ways.

        `bias` [E, ways, 1] is the log of the classes' scales so far, and is returned updated.
        """
        # The floor keeps a class that no query is near from dividing by zero.
        log_kernel = (closeness(w, query, self.lam) + bias).log_softmax(1).clamp(min=-60)
        kernel, c = log_kernel.exp(), torch.ones_like(bias)
        per_quota = kernel * (w.shape[1] / max(query.shape[1], 1))
        for _ in range(self.sweeps):
            r = torch.bmm(c.mT, kernel).reciprocal()
            c = torch.bmm(per_quota, r.mT).reciprocal()
        return log_kernel + r.log() + c.log(), bias + c.log()

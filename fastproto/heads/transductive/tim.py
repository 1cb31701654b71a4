"""Boudiaf et al. 2020, "Transductive Information Maximization for Few-Shot Learning": TIM-ADM."""

import torch
from torch import Tensor

from fastproto.heads.transductive.base import Classes, TransductiveHead, closeness, distances, unit
from fastproto.utils.checks import real_number, whole_number


class TIM(TransductiveHead):
    """Centroids that fit the supports, and make the queries' classes confident and equally common.

    Rows are first normalised. It loses to prototypes where the queries' classes are unbalanced.

    Args:
        tau: the logits are -tau/2 times the squared distances.
        cross_entropy: the weight of the supports' cross-entropy.
        marginal: of the entropy of the queries' mean prediction, which is maximised.
        conditional: of the mean entropy of their predictions, which is minimised.
        steps: of the alternating updates.

    Example:
        >>> fp.evaluate(features, labels, head=fp.heads.TIM(steps=50))
    """

    kind = "tim"

    def __init__(
        self,
        tau: float = 15.0,
        cross_entropy: float = 0.1,
        marginal: float = 1.0,
        conditional: float = 0.1,
        steps: int = 150,
    ) -> None:
        self.tau = real_number("tau", tau)
        self.cross_entropy = real_number("cross_entropy", cross_entropy)
        self.marginal = real_number("marginal", marginal, zero_ok=True)
        self.conditional = real_number("conditional", conditional, zero_ok=True)
        self.steps = whole_number("steps", steps, least=0)

    def _solve(self, support: Tensor, y: Tensor, query: Tensor) -> Tensor:
        supports, queries = support.shape[1], query.shape[1]
        x = unit(torch.cat([support, query], 1))
        w = Classes(x[:, :supports], y).means()
        r = x.new_full((supports + queries,), supports / max(queries, 1))  # each row's weight
        r[:supports].fill_(self.cross_entropy / (1 + self.conditional))
        for _ in range(self.steps):
            log_p = closeness(w, x, self.tau / 2).log_softmax(1)
            # t ∝ p^(1+c) / (Σ_q p^(1+c))^(b/(1+b)), in logarithms so that no class underflows.
            sharp = (1 + self.conditional) * log_p[..., supports:]
            log_t = sharp.lerp(sharp.log_softmax(2), self.marginal / (1 + self.marginal))
            target = r * torch.cat([y, log_t.softmax(1)], 2)
            pull = target.addcmul(r, log_p.exp(), value=-1) / target.sum(2, keepdim=True)
            w = torch.baddbmm(w.addcmul(pull.sum(2, keepdim=True), w, value=-1), pull, x)
        return -self.tau / 2 * distances(w, x[:, supports:])

"""Heads that compare a query with each support."""

import torch
from torch import Tensor

from fastproto.episodes.rows import State, Support
from fastproto.heads.base import Head, squared_distances
from fastproto.utils.checks import real_number, whole_number


class KNN(Head):
    """A vote of the `k` nearest supports. Logits are the votes, and a tie goes to the first way."""

    kind, rotation_invariant, shift_invariant = "knn", True, True

    def __init__(self, k: int = 1) -> None:
        self.k = whole_number("k", k)

    def fit(self, support: Support) -> State:
        if self.k > (count := support.labels.shape[1]):
            raise ValueError(f"{self.name} needs {self.k} supports, and there are only {count}")
        rows = support.features - support.centre
        state = {"centre": support.centre, "rows": rows, "labels": support.labels}
        return state | {"counts": support.counts}

    def logits(self, state: State, query: Tensor) -> Tensor:
        labels = state["labels"][:, None].expand(-1, query.shape[1], -1)
        voters = labels.gather(2, self._nearest(state, query)[1])
        ways = torch.arange(state["counts"].shape[1], device=query.device)
        return (voters[..., None] == ways).to(query.dtype).sum(2)

    def novelty(self, state: State, query: Tensor) -> Tensor:
        """Return the mean distance to the `k` nearest supports."""
        return self._nearest(state, query)[0].clamp(min=0).sqrt().mean(2)

    def _nearest(self, state: State, query: Tensor) -> tuple[Tensor, Tensor]:
        distances = squared_distances(query - state["centre"], state["rows"])
        if self.k == 1:  # unlike topk, this gives a tie to the first support
            return distances.min(2, keepdim=True)
        return distances.topk(self.k, largest=False)


class Matching(Head):
    """Vinyals et al., "Matching Networks for One Shot Learning" (2016), without its LSTMs.

    A query attends to the supports by softmax(scale q.s / |s|), and a logit is the log of the
    attention that a class gets.
    """

    kind, rotation_invariant = "matching", True

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = real_number("scale", scale)

    def fit(self, support: Support) -> State:
        rows = self.scale * torch.nn.functional.normalize(support.features, dim=2)
        return {"rows": rows, "labels": support.labels, "counts": support.counts}

    def logits(self, state: State, query: Tensor) -> Tensor:
        scores = query @ state["rows"].mT
        labels = state["labels"][:, None].expand_as(scores)
        zeros = scores.new_zeros(*scores.shape[:2], state["counts"].shape[1])
        # A log-sum-exp for each class, so that one with little attention keeps a finite logit.
        peaks = (zeros - torch.inf).scatter_reduce(2, labels, scores, "amax")
        masses = zeros.scatter_add(2, labels, (scores - peaks.gather(2, labels)).exp())
        return (peaks + masses.log()).log_softmax(2)

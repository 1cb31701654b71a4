"""In place of `learn2learn.nn.PrototypicalClassifier`."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastproto.compat._means import logits_from
from fastproto.nn import functional


class PrototypicalClassifier(torch.nn.Module):
    """Logits for the sorted labels: minus the squared "euclidean" distance, the "cosine"
    similarity, or minus `distance(prototypes, queries)`. `normalize` applies after averaging.
    """

    def __init__(
        self,
        support: Tensor | None = None,
        labels: Tensor | None = None,
        distance: str | Callable[[Tensor, Tensor], Tensor] = "euclidean",
        normalize: bool = False,
    ) -> None:
        super().__init__()
        if not callable(distance) and distance not in ("euclidean", "cosine"):
            raise ValueError(
                f"distance must be 'euclidean', 'cosine' or callable, not {distance!r}"
            )
        self.distance, self.normalize = distance, normalize
        self.prototypes: Tensor | None = None
        if support is not None and labels is not None:
            self.fit_(support, labels)

    def fit_(self, support: Tensor, labels: Tensor) -> Tensor:
        self.prototypes = self._normalized(functional.prototypes(support, labels))
        return self.prototypes

    def forward(self, x: Tensor) -> Tensor:
        if self.prototypes is None:
            raise ValueError("there are no prototypes yet; call fit_(support, labels) first")
        if callable(self.distance):
            return -self.distance(self.prototypes, self._normalized(x))
        if self.distance == "cosine":
            return logits_from(self.prototypes, x, "cosine") + 1
        return logits_from(self.prototypes, self._normalized(x), "sqeuclidean")

    def _normalized(self, rows: Tensor) -> Tensor:
        return rows / (rows.norm(dim=-1, keepdim=True) + 1e-8) if self.normalize else rows

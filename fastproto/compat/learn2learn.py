"""In place of `learn2learn.nn.protonet`."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastproto.compat._means import logits_from
from fastproto.nn import functional

EPS = 1e-8


def compute_prototypes(support: Tensor, labels: Tensor) -> Tensor:
    """Return the mean [C, ...] of the support [n, ...] for each of the sorted labels."""
    means = functional.prototypes(support.reshape(len(support), -1), labels)
    return means.view(-1, *support.shape[1:])


def _unit_rows(x: Tensor, epsilon: float = EPS) -> Tensor:
    return x / (torch.linalg.vector_norm(x, dim=1, keepdim=True) + epsilon)


class PrototypicalClassifier(torch.nn.Module):
    """Logits for the sorted labels: minus the squared "euclidean" distance, the "cosine"
    similarity, or minus `distance(prototypes, queries)`.

    `normalize` applies after averaging, and "cosine" implies it.
    """

    # As in learn2learn: on the class, the function; on an instance, whether to apply it.
    normalize: Callable[..., Tensor] | bool = staticmethod(_unit_rows)

    def __init__(
        self,
        support: Tensor | None = None,
        labels: Tensor | None = None,
        distance: str | Callable[[Tensor, Tensor], Tensor] = "euclidean",
        normalize: bool = False,
    ) -> None:
        super().__init__()
        named = {"euclidean": self.euclidean_distance, "cosine": self.cosine_distance}
        if not callable(distance) and distance not in named:
            raise ValueError(
                f"distance must be 'euclidean', 'cosine' or callable, not {distance!r}"
            )
        self.distance = distance if callable(distance) else named[distance]
        self.normalize = normalize or distance == "cosine"
        self._compute_prototypes = compute_prototypes  # learn2learn's subclasses call it
        self.prototypes: Tensor | None = None
        if support is not None and labels is not None:
            self.fit_(support, labels)

    @staticmethod
    def euclidean_distance(prototypes: Tensor, queries: Tensor) -> Tensor:
        """Return the squared distances [Q, C]."""
        return -logits_from(prototypes, queries, "sqeuclidean")

    @staticmethod
    def cosine_distance(prototypes: Tensor, queries: Tensor) -> Tensor:
        """Return minus the similarities [Q, C] of rows that already have unit length."""
        return -(queries @ prototypes.mT)

    def fit_(self, support: Tensor, labels: Tensor) -> Tensor:
        """Keep the support's prototypes [C, D], and return them."""
        self.prototypes = self._prepared(self._compute_prototypes(support, labels))
        return self.prototypes

    def forward(self, x: Tensor) -> Tensor:
        if self.prototypes is None:
            raise ValueError("there are no prototypes yet; call fit_(support, labels) first")
        if self.distance is PrototypicalClassifier.euclidean_distance:  # spares two negations
            return logits_from(self.prototypes, self._prepared(x), "sqeuclidean")
        return -self.distance(self.prototypes, self._prepared(x))

    def _prepared(self, rows: Tensor) -> Tensor:
        return _unit_rows(rows) if self.normalize else rows

"""The prototypical loss and network as modules."""

from typing import Any

import torch
from torch import Tensor

from fastproto.nn.functional import (
    Distance,
    Reduction,
    Temperature,
    prototypical_logits,
    prototypical_loss,
)


class _Metric(torch.nn.Module):
    def __init__(self, ways: int | None, distance: Distance, temperature: Temperature) -> None:
        super().__init__()
        self.ways, self.distance = ways, distance
        if isinstance(temperature, Tensor) and not temperature.requires_grad:
            self.register_buffer("temperature", temperature)
        else:
            self.temperature = temperature

    def _options(self) -> dict[str, Any]:
        return {"ways": self.ways, "distance": self.distance, "temperature": self.temperature}

    def extra_repr(self) -> str:
        return f"ways={self.ways}, distance={self.distance!r}"


class PrototypicalLoss(_Metric):
    """`prototypical_loss` with its options fixed. Pass an nn.Parameter to learn the temperature.

    Example:
        >>> criterion = fp.nn.PrototypicalLoss(distance="cosine")
        >>> criterion(net(support), support_labels, net(query), query_labels).backward()
    """

    def __init__(
        self,
        *,
        ways: int | None = None,
        distance: Distance = "sqeuclidean",
        temperature: Temperature = None,
        reduction: Reduction = "mean",
        return_accuracy: bool = False,
    ) -> None:
        super().__init__(ways, distance, temperature)
        self.reduction, self.return_accuracy = reduction, return_accuracy

    def forward(
        self, support: Tensor, support_labels: Tensor, query: Tensor, query_labels: Tensor
    ) -> Tensor | tuple[Tensor, Tensor]:
        options = self._options()
        options.update(reduction=self.reduction, return_accuracy=self.return_accuracy)
        return prototypical_loss(support, support_labels, query, query_labels, **options)


class ProtoNet(_Metric):
    """A backbone followed by `prototypical_logits`. The backbone's output is flattened.

    Supports and queries pass through the backbone as one batch. Call `.eval()` before testing:
    in training mode, BatchNorm lets each query's logits depend on the other queries.

    Example:
        >>> logits = fp.nn.ProtoNet(net).eval()(support_images, support_labels, query_images)
    """

    def __init__(
        self,
        backbone: torch.nn.Module,
        *,
        ways: int | None = None,
        distance: Distance = "sqeuclidean",
        temperature: Temperature = None,
    ) -> None:
        super().__init__(ways, distance, temperature)
        self.backbone = backbone

    def forward(
        self, support_inputs: Tensor, support_labels: Tensor, query_inputs: Tensor
    ) -> Tensor:
        """Return logits [Q, ways] for inputs [S, ...] and [Q, ...]; a batch adds a first axis."""
        axis = support_labels.ndim - 1
        ours, theirs = list(support_inputs.shape), list(query_inputs.shape)
        if support_inputs.shape[: axis + 1] != support_labels.shape:
            raise ValueError(
                f"support_labels {list(support_labels.shape)} must hold one label for each of "
                f"support_inputs {ours}"
            )
        if ours[:axis] + ours[axis + 1 :] != theirs[:axis] + theirs[axis + 1 :]:
            raise ValueError(f"support_inputs {ours} and query_inputs {theirs} differ in shape")
        inputs = torch.cat([support_inputs, query_inputs], axis)
        features = self.backbone(inputs.flatten(0, axis)).reshape(*inputs.shape[: axis + 1], -1)
        support, query = features.split([ours[axis], theirs[axis]], axis)
        return prototypical_logits(support, support_labels, query, **self._options())

"""The differentiable op in plain torch.

It specifies the kernels, and serves other devices, torch.func and second-order gradients.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fastproto.kernels.batch import (
    COSINE,
    EUCLIDEAN,
    LOSSES,
    MEAN,
    PADDING,
    SMALLEST_NORM,
    Batch,
)
from fastproto.kernels.linalg import without_autocast

_ONE_CLASS = "support_labels holds one class, and a loss needs two"


def forward(batch: Batch) -> tuple[Tensor, Tensor | None]:
    """Return the output and, for a loss, the accuracy."""
    with without_autocast(batch.support.device):
        return _forward(batch)


def renumber(labels: Tensor, query_labels: Tensor | None) -> tuple[Tensor, Tensor | None, int]:
    """Replace each episode's labels by their places among its sorted classes; return the most."""
    ordered = labels.sort().values
    is_class = ordered != PADDING
    is_class[..., 1:] &= ordered[..., 1:] != ordered[..., :-1]
    classes = is_class.cumsum(-1)
    places = torch.where(ordered == PADDING, PADDING, classes - 1)
    renumbered = places.gather(-1, torch.searchsorted(ordered, labels))
    if query_labels is None:
        return renumbered, None, max(1, int(classes.max()))

    at = torch.searchsorted(ordered, query_labels).clamp(max=labels.shape[-1] - 1)
    is_padding = query_labels == PADDING
    unknown = (ordered.gather(-1, at) != query_labels) & ~is_padding
    slots = places.gather(-1, at).masked_fill(is_padding, PADDING)
    if torch.compiler.is_compiling():
        # Classes with no support change no loss, so a bound on their number keeps the graph whole.
        return renumbered, slots.masked_fill(unknown, -1), labels.shape[-1]
    if unknown.any():
        raise ValueError(
            f"query_labels holds {int(query_labels[unknown][0])}, which no support has"
        )
    if ((classes[..., -1:] < 2) & ~is_padding).any():
        raise ValueError(_ONE_CLASS)
    return renumbered, slots, max(1, int(classes.max()))


def check_labels(batch: Batch) -> None:
    labels, query_labels = batch.support_labels, batch.query_labels
    member = _membership(labels, batch.ways)
    require(member.any(-2) | (labels == PADDING), "support_labels holds a label outside 0..ways-1")
    if query_labels is not None:
        present = member.any(-1, keepdim=True)
        known = (_membership(query_labels, batch.ways) & present).any(-2)
        require(
            known | (query_labels == PADDING), "query_labels holds a label which no support has"
        )
        enough = (present.sum(-2) > 1) | (query_labels == PADDING)
        require(enough, _ONE_CLASS)
    if batch.learned_temperature is not None:
        require(batch.learned_temperature > 0, "temperature must be positive")


def require(condition: Tensor, message: str) -> None:
    """Raise ValueError on the CPU. Elsewhere assert on the device, which needs no sync."""
    if torch.compiler.is_compiling():
        torch._assert_async(condition.all(), message)
        return
    holds = torch.func.debug_unwrap(condition).all()  # under vmap, for every element at once
    if not holds.is_cpu:
        torch._assert_async(holds, message)
    elif not holds:
        raise ValueError(message)


def _membership(labels: Tensor, ways: int) -> Tensor:
    return labels[..., None, :] == torch.arange(ways, device=labels.device)[:, None]


def _forward(batch: Batch) -> tuple[Tensor, Tensor | None]:
    # A root would magnify what the expanded distance loses near zero.
    roots = batch.metric == EUCLIDEAN and not batch.support.is_mps
    dtype = torch.float64 if roots else batch.real_dtype
    member = _membership(batch.support_labels, batch.ways).to(dtype)  # [ways, S]
    counts = member.sum(-1, keepdim=True)
    averaging = member / counts.clamp(min=1)
    support = _without_padding(batch.support, batch.support_labels).to(dtype)
    if batch.query is None:
        return (averaging @ support).to(batch.support.dtype), None

    query, labels = _without_padding(batch.query, batch.query_labels).to(dtype), batch.query_labels
    if batch.metric == COSINE:
        distances = 1 - _unit(query) @ _unit(averaging @ support).mT
    else:
        weights = member.sum(-2, keepdim=True)
        centre = weights @ support.detach() / weights.sum(-1, keepdim=True).clamp(min=1)
        means, query = averaging @ (support - centre), query - centre
        distances = means.square().sum(-1).unsqueeze(-2) - 2 * query @ means.mT
        if batch.metric == EUCLIDEAN or labels is None:  # a softmax does not see |q|^2
            lengths = query.square().sum(-1, keepdim=True)
            distances = (distances + lengths).clamp(min=0)
        if batch.metric == EUCLIDEAN:
            touching = distances <= 16 * torch.finfo(dtype).eps * lengths
            distances = distances.masked_fill(touching, 1).sqrt().masked_fill(touching, 0)
    learned = batch.learned_temperature
    logits = distances.to(batch.real_dtype) / -(batch.temperature if learned is None else learned)
    absent = counts.mT == 0
    if labels is None:
        return logits.masked_fill(absent, -math.inf), None

    real = labels != PADDING
    logits = logits.masked_fill(absent & real[..., None], -math.inf)
    losses = cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none")
    counted = real.sum().clamp(min=1)
    accuracy = (logits.argmax(-1) == labels).sum().to(logits.dtype) / counted
    if batch.mode == LOSSES:
        return losses.view(labels.shape), accuracy
    return losses.sum() / counted if batch.mode == MEAN else losses.sum(), accuracy


def _unit(rows: Tensor) -> Tensor:
    # torch's own norm has a NaN second derivative at zero, where padding lies.
    return rows * rows.square().sum(-1, keepdim=True).clamp(min=SMALLEST_NORM**2).rsqrt()


def _without_padding(rows: Tensor, labels: Tensor | None) -> Tensor:
    return rows if labels is None else rows.masked_fill((labels == PADDING)[..., None], 0)

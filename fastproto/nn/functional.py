"""Differentiable prototypes, logits and loss, for one episode or a batch of them."""

from typing import Literal, overload

import torch
from torch import Tensor

from fastproto.data.arrays import FLOAT_DTYPES
from fastproto.kernels import autograd
from fastproto.kernels import batch as op
from fastproto.kernels.batch import Batch
from fastproto.utils.checks import whole_number

Distance = Literal["sqeuclidean", "euclidean", "cosine"]
Reduction = Literal["mean", "sum", "none"]
Temperature = float | Tensor | None

_METRICS = {"sqeuclidean": op.SQEUCLIDEAN, "euclidean": op.EUCLIDEAN, "cosine": op.COSINE}
_REDUCTIONS = {"mean": op.MEAN, "sum": op.SUM, "none": op.LOSSES}


@overload
def prototypical_loss(
    support: Tensor, support_labels: Tensor, query: Tensor, query_labels: Tensor, *,
    ways: int | None = ..., distance: Distance = ..., temperature: Temperature = ...,
    reduction: Reduction = ..., return_accuracy: Literal[False] = ...,
) -> Tensor: ...  # fmt: skip
@overload
def prototypical_loss(
    support: Tensor, support_labels: Tensor, query: Tensor, query_labels: Tensor, *,
    ways: int | None = ..., distance: Distance = ..., temperature: Temperature = ...,
    reduction: Reduction = ..., return_accuracy: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def prototypical_loss(
    support: Tensor,
    support_labels: Tensor,
    query: Tensor,
    query_labels: Tensor,
    *,
    ways: int | None = None,
    distance: Distance = "sqeuclidean",
    temperature: Temperature = None,
    reduction: Reduction = "mean",
    return_accuracy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return the cross-entropy of each query's softmax over the class means of the support.

    Args:
        support: [S, D], or [B, S, D] for a batch of episodes.
        support_labels: [S] or [B, S] integers in any order; -100 marks padding.
        query: [Q, D] or [B, Q, D].
        query_labels: [Q] or [B, Q], likewise.
        ways: promises that labels are 0..ways - 1, which spares a sync with the host.
        distance: "sqeuclidean", "euclidean" or "cosine" (1 - cos).
        temperature: divides the distances; a number, or a tensor to learn. The default is 1,
            or 0.1 for the cosine.
        reduction: "mean" or "sum" over the queries that are not padding, or "none".
        return_accuracy: also return the share of those queries that are classified correctly.

    Returns:
        The loss, in float32 or for float64 features float64; with `return_accuracy`, a pair.

    Raises:
        ValueError: if the shapes or devices differ, a query's label has no support, or an episode
            has one class. On a GPU with `ways`, a bad label is a device-side assertion.
        TypeError: if the features are not floating point, or the labels not integers.

    Example:
        >>> loss = fp.prototypical_loss(net(support), support_labels, net(query), query_labels)
        >>> loss.backward()
    """
    mode = _option("reduction", reduction, _REDUCTIONS)
    batch = _batch(mode, support, support_labels, query, query_labels, ways, distance, temperature)
    loss, accuracy = autograd.run(batch, return_accuracy)
    return (loss, accuracy) if return_accuracy and accuracy is not None else loss


def prototypical_logits(
    support: Tensor,
    support_labels: Tensor,
    query: Tensor,
    *,
    ways: int | None = None,
    distance: Distance = "sqeuclidean",
    temperature: Temperature = None,
) -> Tensor:
    """Return -distance / temperature from each query to each class mean, [Q, ways] or [B, Q, ways].

    Columns follow each episode's sorted labels, and a class with no support gets -inf.
    The arguments and the errors are those of `prototypical_loss`.

    Example:
        >>> predictions = fp.prototypical_logits(support, support_labels, query).argmax(-1)
    """
    batch = _batch(op.LOGITS, support, support_labels, query, None, ways, distance, temperature)
    return autograd.run(batch)[0]


def prototypes(support: Tensor, support_labels: Tensor, *, ways: int | None = None) -> Tensor:
    """Return the class means, [ways, D] or [B, ways, D], in the type of `support`.

    Rows follow each episode's sorted labels, and a class with no support gets zeros.
    The arguments and the errors are those of `prototypical_loss`.

    Example:
        >>> fp.prototypes(torch.tensor([[0.0], [2.0], [7.0]]), torch.tensor([4, 4, 9]))
        tensor([[1.],
                [7.]])
    """
    batch = _batch(op.PROTOTYPES, support, support_labels, None, None, ways, "sqeuclidean", None)
    return autograd.run(batch)[0]


def _batch(
    mode: int,
    support: Tensor,
    support_labels: Tensor,
    query: Tensor | None,
    query_labels: Tensor | None,
    ways: int | None,
    distance: str,
    temperature: Temperature,
) -> Batch:
    """Check everything that can be checked without reading the tensors."""
    support = _rows("support", support)
    support_labels = _labels("support", support_labels, support)
    if mode != op.PROTOTYPES:
        support, query = _matched(support, _rows("query", query))
        if mode != op.LOGITS:
            query_labels = _labels("query", query_labels, query)
    if ways is None:
        support_labels, query_labels, ways = autograd.renumber(support_labels, query_labels)
    elif type(ways) is not int or ways < 1:
        ways = ways if isinstance(ways, torch.SymInt) else whole_number("ways", ways)

    metric, learned, fixed = _option("distance", distance, _METRICS), None, 1.0
    if temperature is None:
        fixed = 0.1 if metric == op.COSINE else 1.0
    elif isinstance(temperature, Tensor):
        if temperature.numel() != 1:
            raise ValueError(f"temperature must be one number, not {list(temperature.shape)}")
        dtype = torch.promote_types(support.dtype, torch.float32)
        learned = (temperature.view(()) if temperature.ndim else temperature).to(
            support.device, dtype
        )
    elif isinstance(temperature, str):
        raise TypeError(f"temperature must be a number or a tensor, not {temperature!r}")
    else:
        fixed = op.checked_temperature(float(temperature))
    return op.make_batch(
        support, query, learned, support_labels, query_labels, ways, mode, metric, fixed
    )


def _option(name: str, value: str, codes: dict[str, int]) -> int:
    if value not in codes:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, codes))}, not {value!r}")
    return codes[value]


def _rows(name: str, rows: Tensor | None) -> Tensor:
    if not isinstance(rows, Tensor) or rows.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be a floating-point tensor, not {_kind(rows)}")
    if not 2 <= rows.ndim <= 3 or rows.numel() == 0:
        raise ValueError(
            f"{name} must have shape [rows, D] or [episodes, rows, D] and not be empty; "
            f"got {list(rows.shape)}"
        )
    return rows if rows.stride(-1) == 1 else rows.contiguous()


def _matched(support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    ours, theirs = support.shape, query.shape
    if (
        len(ours) != len(theirs)
        or ours[-1] != theirs[-1]
        or (len(ours) == 3 and ours[0] != theirs[0])
    ):
        raise ValueError(
            f"support {list(ours)} and query {list(theirs)} must have the same episodes and D"
        )
    if support.device != query.device:
        raise ValueError(f"support is on {support.device}, but query is on {query.device}")
    if support.dtype == query.dtype:
        return support, query
    dtype = torch.promote_types(support.dtype, query.dtype)
    return support.to(dtype), query.to(dtype)


def _labels(owner: str, labels: Tensor | None, rows: Tensor) -> Tensor:
    if not isinstance(labels, Tensor) or labels.dtype.is_floating_point or labels.dtype.is_complex:
        raise TypeError(f"{owner}_labels must be a tensor of integers, not {_kind(labels)}")
    if labels.shape != rows.shape[:-1]:
        raise ValueError(
            f"{owner}_labels must have shape {list(rows.shape[:-1])}, one label for each row of "
            f"{owner}; got {list(labels.shape)}"
        )
    if labels.device != rows.device:
        raise ValueError(f"{owner}_labels is on {labels.device}, but {owner} is on {rows.device}")
    return labels.long().contiguous()


def _kind(value: object) -> str:
    return str(value.dtype) if isinstance(value, Tensor) else type(value).__name__

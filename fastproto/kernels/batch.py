"""The arguments and the saved state of the differentiable op. csrc/core/batch.h mirrors them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

PADDING = -100
PROTOTYPES, LOGITS, LOSSES, SUM, MEAN = range(5)  # what the op returns
SQEUCLIDEAN, EUCLIDEAN, COSINE = range(3)
SMALLEST_NORM = 1e-8  # the cosine's divisor


class Layout(NamedTuple):
    """Where each part of the saved state begins, in one flat tensor of `real_dtype`.

    It opens with each episode's centre [B, width], which is zero for the cosine.
    """

    width: int  # D, padded with zeros
    means: int  # [B, ways, width], less the centre
    classes: int  # [B, 2, ways]: the supports in each class, and its mean's squared length
    queries: int  # [B, 3, Q]: squared length, least value, and the softmax's sum relative to that
    values: int  # [B, Q, ways], with room to pad: distances, less a constant in a loss, or -cos
    partials: int  # [3, B * Q]: room for sums of losses, correct queries and counted queries
    totals: int  # [2]: the counted queries, and the GPU's count of finished programs

    @property
    def size(self) -> int:
        return self.totals + 2


class Batch(NamedTuple):
    """One episode, or with a leading axis several. Nothing is empty, and channels are adjacent."""

    support: Tensor  # [S, D]
    query: Tensor | None  # [Q, D] of the same type; None for PROTOTYPES
    learned_temperature: Tensor | None  # [] of `real_dtype`, in place of `temperature`
    support_labels: Tensor  # [S] contiguous int64: 0..ways - 1, or PADDING
    query_labels: Tensor | None  # [Q] likewise; None for PROTOTYPES and LOGITS
    ways: int
    mode: int
    metric: int
    temperature: float
    sizes: tuple[int, int, int, int]  # episodes, each one's supports and queries, and D
    layout: Layout

    @property
    def real_dtype(self) -> torch.dtype:
        return torch.float64 if self.support.dtype == torch.float64 else torch.float32

    def new_output(self) -> Tensor:
        if self.query is None:
            return self.support.new_empty((*self.support.shape[:-2], self.ways, self.sizes[3]))
        shape = [] if self.mode > LOSSES else [*self.query.shape[:-1]]
        if self.mode == LOGITS:
            shape.append(self.ways)
        return self.support.new_empty(shape, dtype=self.real_dtype)


ARGUMENTS = 9  # the fields of a Batch that `make_batch` takes; the rest follow from them


def make_batch(
    support: Tensor,
    query: Tensor | None,
    learned_temperature: Tensor | None,
    support_labels: Tensor,
    query_labels: Tensor | None,
    ways: int,
    mode: int,
    metric: int,
    temperature: float,
) -> Batch:
    shape = support.shape
    episodes, dim = shape[0] if len(shape) == 3 else 1, shape[-1]
    queries = 0 if query is None else query.shape[-2]
    width = (dim + 15) // 16 * 16
    means = episodes * width
    classes = means * (1 + ways)
    per_query = classes + episodes * 2 * ways
    values = per_query + episodes * 3 * queries
    partials = values + episodes * queries * ((ways + 15) // 16 * 16)
    totals = partials + 3 * episodes * queries
    layout = Layout(width, means, classes, per_query, values, partials, totals)
    return Batch(
        support, query, learned_temperature, support_labels, query_labels, ways, mode, metric,
        temperature, (episodes, shape[-2], queries, dim), layout,
    )  # fmt: skip


def checked_temperature(value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"temperature must be positive and finite, not {value}")
    return value

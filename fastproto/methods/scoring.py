"""Scoring episodes by a method that is fitted on each one's supports."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fastproto.data.inputs import Banks
from fastproto.episodes.source import EMPTY
from fastproto.episodes.span import EpisodeRows, Supports
from fastproto.heads.base import Draws
from fastproto.kernels import Table, backend_for
from fastproto.methods.method import Method
from fastproto.transforms import L2


class Scores(NamedTuple):
    """At one shot."""

    correct: Tensor  # [episodes]
    loss: Tensor  # [episodes], summed over the queries
    predictions: Tensor  # [episodes, ways, queries]


class _Squeezed(NamedTuple):
    """Row numbers [episodes, ways, slots] as [episodes, count], the empty slots last or dropped."""

    numbers: Tensor
    places: Tensor  # where each stood among [ways, slots]
    is_held: Tensor
    shape: torch.Size

    @classmethod
    def of(cls, slots: Tensor, is_padded: bool) -> Self:
        numbers = slots.flatten(1).contiguous()
        is_held = numbers != EMPTY
        if not is_padded:
            places = torch.arange(numbers.shape[1], device=slots.device).expand_as(numbers)
            return cls(numbers, places, is_held, slots.shape)
        places = is_held.argsort(dim=1, descending=True, stable=True)[
            :, : int(is_held.sum(1).max())
        ]
        is_held, numbers = is_held.gather(1, places), numbers.gather(1, places)
        return cls(numbers.where(is_held, numbers[:, :1]), places, is_held, slots.shape)

    @property
    def labels(self) -> Tensor:
        return (self.places // self.shape[2]).contiguous()

    def spread(self, values: Tensor) -> Tensor:
        """Return `values` [episodes, count] in their slots."""
        slots = values.new_full((len(values), self.shape[1] * self.shape[2]), EMPTY)
        return slots.scatter_(1, self.places, values.where(self.is_held, EMPTY)).view(self.shape)


def fit_and_score(
    banks: Banks, support: Tensor, query: Tensor, is_padded: bool, method: Method, draws: Draws
) -> Scores:
    if not is_padded:
        return _score_alike(banks, support, query, False, method, draws)
    # The solvers take episodes with equally many supports, however their classes share them.
    sizes = (support != EMPTY).sum((1, 2))
    order = sizes.argsort(stable=True)
    parts = [
        _score_alike(
            banks, support[some], query[some], True, method, Draws(draws.key, draws.episodes[some])
        )
        for some in order.split(sizes.unique(return_counts=True)[1].tolist())
    ]
    return Scores(*(torch.cat(field)[order.argsort()] for field in zip(*parts, strict=True)))


def _score_alike(
    banks: Banks, support: Tensor, query: Tensor, is_padded: bool, method: Method, draws: Draws
) -> Scores:
    held, asked = _Squeezed.of(support, is_padded), _Squeezed.of(query, is_padded)
    given = Supports(
        EpisodeRows(banks.support.table.rows, held.numbers), held.labels, support.shape[1]
    )
    tested = EpisodeRows(banks.query.table.rows, asked.numbers)
    if method.projection is not None:
        directions = method.projection.directions(given)
        projected = (rows.project(directions) for rows in (given.rows, tested))
        rows, tested = (EpisodeRows.holding(L2()(x) if method.then_l2 else x) for x in projected)
        given = given._replace(rows=rows)
    if method.head is None:
        backend = backend_for(query.device)
        table, pool = (
            Table(x.table, backend.peak_magnitude(x.table)) for x in (given.rows, tested)
        )
        predictions = torch.empty((*query.shape, 1), dtype=torch.int32, device=query.device)
        numbers = held.spread(given.rows.numbers), asked.spread(tested.numbers)
        correct, loss = backend.score_episodes(
            table, pool, *numbers, (support.shape[2],), predictions
        )
        return Scores(correct[0], loss[0], predictions[..., 0])
    logits, labels = method.head.logits(given, tested, draws).mT.contiguous(), asked.labels
    losses, nearest = cross_entropy(logits, labels, reduction="none"), logits.max(1).indices
    correct = ((nearest == labels) & asked.is_held).sum(1)
    return Scores(correct, losses.where(asked.is_held, 0).sum(1), asked.spread(nearest.int()))

"""From a head's logits to a batch's scores."""

import torch
from torch import Tensor

from fastproto.episodes.batch import EpisodeBatch, Scores
from fastproto.methods.gather import Packed

Some = Tensor | slice  # episodes of a batch


class Tally:
    """A batch's decisions and losses, with its queries in their packed order."""

    def __init__(self, batch: EpisodeBatch, query: Packed, shots: int, predict: bool) -> None:
        self._batch, self._query, self._predict = batch, query, predict
        _, ways, queries = batch.query.shape
        self._is_known = query.is_filled & (query.slots < ways * queries)
        slots = query.slots.where(self._is_known, 0)
        self._truth = (
            slots // queries
            if batch.truth is None
            else batch.truth.flatten(1).gather(1, slots).long().where(self._is_known, 0)
        )
        shape = *query.slots.shape, shots
        self._chosen = query.slots.new_zeros(shape)
        self._losses = query.slots.new_zeros(shape, dtype=torch.float64)
        self.novelty = None if batch.outliers is None else torch.zeros_like(self._losses)

    def add(self, shot: int, some: Some, part: slice, logits: Tensor) -> None:
        best, self._chosen[some, part, shot] = logits.max(2)
        margins = logits - best[..., None]
        own = margins.gather(2, self._truth[some, part, None])[..., 0]
        self._losses[some, part, shot] = margins.exp_().sum(2).log_() - own

    def scores(self) -> Scores:
        known, (episodes, ways, queries) = self._is_known[..., None], self._batch.query.shape
        correct = ((self._chosen == self._truth[..., None]) & known).sum(1).T
        predictions = None
        if self._predict:
            in_slots = self._in_slots(self._chosen.int())[:, : ways * queries]
            predictions = in_slots.reshape(episodes, ways, queries, -1)
        novelty = None if self.novelty is None else self._in_slots(self.novelty)
        return Scores(correct, self._losses.where(known, 0).sum(1).T, predictions, novelty)

    def _in_slots(self, values: Tensor) -> Tensor:
        outliers = 0 if self._batch.outliers is None else self._batch.outliers.shape[1]
        slots = values.new_zeros(
            len(values), self._batch.query[0].numel() + outliers, values.shape[2]
        )
        return slots.scatter_(1, self._query.slots[..., None].expand_as(values), values)

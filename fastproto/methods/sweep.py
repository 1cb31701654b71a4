"""Scoring episodes at every shot by any head, through its `fit` and `logits`."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastproto.data.inputs import Banks
from fastproto.episodes.batch import EpisodeBatch, Scores
from fastproto.episodes.rows import Draws, State, Support
from fastproto.episodes.span import NARROW
from fastproto.heads import Head, LinearHead
from fastproto.kernels import LinearHeads, Workload, backend_for
from fastproto.kernels.splitmix import random_word
from fastproto.methods.gather import Packed, Rows, gather, in_span, in_support_span
from fastproto.methods.tally import Some, Tally
from fastproto.utils.memory import chunk_length


class Names(NamedTuple):
    """Class embeddings [classes, D], and the class of each row of the features."""

    embeddings: Tensor
    class_of_rows: Tensor


class Sweep:
    """Runs a head over batches of episodes, grouped by shape so that it sees no padding.

    A built-in inductive head is known to take each query alone. It is spared the shuffle and the
    grouping by the number of queries, which keep any other from reading labels off the layout.
    """

    def __init__(
        self,
        head: Head,
        is_trusted: bool,
        banks: Banks,
        work: Workload,
        key: int,
        names: Names | None,
    ) -> None:
        self._head, self._work, self._key, self._names = head, work, key, names
        self._is_trusted, self._is_blind = is_trusted, is_trusted and not head.transductive
        self._table, self._pool = banks.support.table.rows, banks.query.table.rows
        self._dtype = head.dtype or torch.promote_types(self._table.dtype, torch.float32)
        self.is_padded = work.is_padded
        self._is_linear = is_trusted and isinstance(head, LinearHead)

    def episode_bytes(self, supports: int, queries: int) -> int:
        """Return about how much memory one episode takes, with its queries all at once."""
        ways, width = self._work.ways, self._width(supports, queries)
        if (
            self._is_linear
            and self._table.is_cpu
            and not self._work.outliers
            and width == self._table.shape[1]
        ):
            queries = 0  # the kernel reads them in place
        fitting = 4 * supports * (width + ways) + 3 * min(supports, 4096) ** 2
        states = len(self._work.shots) * ways * width
        across = supports + queries * self._head.transductive
        unreduced = 2 * (supports + queries) * (self._table.shape[1] - width)
        return 8 * (fitting + states + unreduced + queries * (2 * width + 3 * ways + 3 * across))

    def _width(self, supports: int, queries: int) -> int:
        """Return the width of the rows that the head will get."""
        dim, head = self._table.shape[1], self._head
        spanned = supports + self._work.ways * (self._names is not None)
        spanned += queries if head.transductive else 1
        # Coordinates cost a product with every support, which a linear head's queries are spared.
        pays = max(2 * spanned, NARROW + 1) <= dim and queries <= 4 * dim and supports > 0
        return spanned if pays and head.rotation_invariant and head.dtype == torch.float64 else dim

    def __call__(self, batch: EpisodeBatch) -> Scores:
        is_padded, shots = self._work.is_padded, self._work.shots
        support = Packed.of(batch.support[..., : shots[-1]].flatten(1), is_padded and shots[-1] > 0)
        asked = batch.query.flatten(1)
        if batch.outliers is not None:
            asked = torch.cat([asked, batch.outliers], 1)
        fused = self._is_linear and batch.outliers is None and self._table.is_cpu
        if fused and self._width(support.indices.shape[1], asked.shape[1]) == self._table.shape[1]:
            return self._score_linear(batch, support)
        # A rank that follows from the row alone gives an order that padding cannot change.
        keys = None if self._is_blind else random_word(self._key + 1, batch.episodes[:, None])
        query = Packed.of(asked, is_padded, None if keys is None else random_word(keys, asked))
        rows = self._gather(batch, support, query)
        tally = Tally(batch, query, len(shots), self._work.predict)
        sizes = None if self._is_blind or not is_padded else query.is_filled.sum(1)
        for shot, some, state in self._fit(batch, support, rows, sizes):
            count = query.indices.shape[1] if sizes is None else int(sizes[some][0])
            for part in self._chunks(query.indices[some, :count], support.indices.shape[1]):
                if rows.query is None:
                    tested = gather(self._pool, query.indices[some, part], self._dtype)
                else:
                    tested = rows.query[some, part]
                tally.add(shot, some, part, self._logits(state, tested))
                if tally.novelty is not None:
                    tally.novelty[some, part, shot] = (
                        self._head.novelty(state, tested).detach().double()
                    )
        return tally.scores()

    def _gather(self, batch: EpisodeBatch, support: Packed, query: Packed | None) -> Rows:
        (episodes, supports), dim = support.indices.shape, self._table.shape[1]
        queries = 0 if query is None else query.indices.shape[1]
        is_reduced = query is not None and self._width(supports, queries) < dim
        if is_reduced and query is not None and self._names is None and not self._head.transductive:
            operands = self._table, self._pool, support.indices, query.indices
            backend, is_centred = backend_for(self._table.device), self._head.shift_invariant
            supported, tested = in_support_span(*backend.episode_products(*operands, is_centred))
            return Rows(supported, None, tested)
        is_narrow = query is None and getattr(self._head, "widens_supports", False)
        dtype = torch.promote_types(self._table.dtype, torch.float32) if is_narrow else self._dtype
        supported, names = gather(self._table, support.indices, dtype), None
        if self._names is not None:
            classes = self._names.class_of_rows[batch.support[..., 0]]
            names = gather(self._names.embeddings, classes, self._dtype)
        fits = episodes * queries <= chunk_length(8 * dim, self._table.device)
        if query is None or not (fits or is_reduced):
            return Rows(supported, names, None)
        rows = Rows(supported, names, gather(self._pool, query.indices, self._dtype))
        return in_span(rows, self._head.transductive) if is_reduced else rows

    def _fit(
        self, batch: EpisodeBatch, support: Packed, rows: Rows, query_sizes: Tensor | None
    ) -> Iterator[tuple[int, Some, State]]:
        """Yield each shot's place, some episodes of one shape, and their fitted state."""
        shots, ways, earlier = self._work.shots, self._work.ways, None
        slots = max(1, shots[-1])
        labels, positions = support.slots // slots, support.slots % slots
        for place, k in enumerate(shots):
            is_used = support.is_filled & (positions < k)
            groups: list[tuple[Some, int]] = [(slice(None), ways * k)]
            if self._work.is_padded:
                groups = _by_shape(is_used.sum(1), query_sizes)
            for some, count in groups:
                features, own = rows.support[some], labels[some]
                if count < own.shape[1]:
                    used = is_used[some].argsort(dim=1, descending=True, stable=True)[:, :count]
                    features, own = _take(features, used), own.gather(1, used)
                names = None if rows.class_embeddings is None else rows.class_embeddings[some]
                draws = Draws(self._key, batch.episodes[some])
                given = Support(features, own, ways, self._table.shape[1], names, draws)
                is_whole = isinstance(some, slice)
                state = (
                    self._head.refit(given, earlier)
                    if earlier and is_whole
                    else self._head.fit(given)
                )
                earlier = state if is_whole else None
                yield place, some, state

    def _chunks(self, indices: Tensor, supports: int) -> list[slice]:
        episodes, count = indices.shape
        each = 8 * episodes * (2 * self._width(supports, count) + 3 * (self._work.ways + supports))
        step = count if self._head.transductive else chunk_length(each, indices.device)
        return [slice(first, min(first + step, count)) for first in range(0, count, step)]

    def _logits(self, state: State, query: Tensor) -> Tensor:
        logits, shape = self._head.logits(state, query), (*query.shape[:2], self._work.ways)
        if self._is_trusted:
            return logits
        if not isinstance(logits, Tensor) or logits.shape != shape:
            got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(
                f"the head {self._head.name} must return a tensor of logits [episodes, queries, "
                f"ways], here {list(shape)}, not {got}"
            )
        logits = logits.detach().to(query.device, torch.float64)
        if not logits.amax(2).isfinite().all():
            raise ValueError(
                f"the head {self._head.name} returned NaN, +inf, or -inf for every class"
            )
        return logits

    def _score_linear(self, batch: EpisodeBatch, support: Packed) -> Scores:
        """Fit every shot, and then score them all in one pass over the queries."""
        rows, (ways, shots) = self._gather(batch, support, None), self._work[1:3]
        offset = getattr(self._head, "length_offset", 0)
        centre = rows.support[:, 0].double() * (not offset)
        weight = centre.new_empty(len(batch.query), len(shots), ways, self._table.shape[1])
        bias = weight.new_empty(weight.shape[:3])
        for shot, some, state in self._fit(batch, support, rows, None):
            weight[some, shot] = state["weight"]
            bias[some, shot] = self._head.logits(state, centre[some, None])[:, 0]
        predictions = batch.new_predictions(len(shots)) if self._work.predict else None
        backend, heads = backend_for(weight.device), LinearHeads(weight, bias, centre, offset)
        totals = backend.score_linear(self._pool, batch.query, heads, predictions, batch.truth)
        return Scores(*totals, predictions)


def _take(rows: Tensor, places: Tensor) -> Tensor:
    """Return rows[e, places[e]], by whole rows."""
    firsts = rows.shape[1] * torch.arange(len(rows), device=rows.device)
    return torch.embedding(rows.flatten(0, 1), places + firsts[:, None])


def _by_shape(supports: Tensor, queries: Tensor | None) -> list[tuple[Some, int]]:
    """Return the episodes that share their numbers of supports and queries, and the former."""
    shapes = supports if queries is None else supports + (queries << 32)
    kinds, counts = (x.tolist() for x in shapes.unique(return_counts=True))
    groups = [slice(None)] if len(kinds) == 1 else shapes.argsort(stable=True).split(counts)
    return [(some, kind % 2**32) for some, kind in zip(groups, kinds, strict=True)]

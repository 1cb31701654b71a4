"""Counting the mistakes of which `ByClass` is made, a batch at a time."""

import numpy as np
import torch
from torch import Tensor

from fastproto.episodes.batch import EpisodeBatch
from fastproto.episodes.protocol import Protocol
from fastproto.episodes.source import EMPTY
from fastproto.results.confusion import ByClass, Mistakes
from fastproto.utils.distributed import gather_from_ranks
from fastproto.utils.memory import chunk_length


class ConfusionTally:
    """Counts mistakes by their key, which is a place in the flattened [shots, C, C]."""

    def __init__(self, protocol: Protocol, device: torch.device) -> None:
        self._protocol, side = protocol, protocol.population.support
        of_rows = side.class_of_rows()
        order = side.classes.sorted_order()
        order = order[np.isin(order, of_rows[protocol.source.rows_used()[0]])]
        places = np.zeros(len(side.classes), np.int64)
        places[order] = np.arange(len(order))
        self._names, self._shape = (
            side.classes.names[order],
            (len(protocol.shots), len(order), len(order)),
        )
        self._of_rows = torch.from_numpy(places[of_rows]).to(device)
        self._shot_keys = torch.from_numpy(np.argsort(protocol.slots) * len(order) ** 2).to(device)
        self._queries = self._of_rows.new_zeros(len(order))
        # Few classes have a counter for every key. Many have lists of (keys, times).
        entries = len(protocol.shots) * len(order) ** 2
        is_dense = entries <= chunk_length(8, device, cached=True)
        self._dense = self._of_rows.new_zeros(entries) if is_dense else None
        self._lists = [(np.zeros(0, np.int64), np.zeros(0, np.int64))]

    def add(self, batch: EpisodeBatch, predictions: Tensor) -> None:
        """`predictions` [E, ways, queries, shots] have the shots in ascending order."""
        step = chunk_length(16 * predictions[0].numel(), predictions.device, cached=True)
        for first in range(0, len(predictions), step):
            some = slice(first, first + step)
            self._add(batch.part(some), predictions[some])

    def _add(self, batch: EpisodeBatch, predictions: Tensor) -> None:
        (episodes, ways, queries, shots), count = predictions.shape, len(self._names)
        classes, is_asked = self._of_rows[batch.support[..., 0]], (batch.query != EMPTY).long()
        true = classes[..., None].expand_as(is_asked)
        if batch.truth is not None:
            true = classes.gather(1, batch.truth.flatten(1).long()).view_as(is_asked)
        self._queries.index_add_(0, true.flatten(), is_asked.flatten())
        # An empty slot holds anything, and adds 0.
        predictions = predictions.clamp(0, ways - 1).long()
        times = is_asked[..., None].expand_as(predictions)
        # Whichever is smaller is counted: each episode's own matrix, or its predictions.
        if batch.truth is None and ways < queries:
            times = times.new_zeros(episodes, ways, ways, shots).scatter_add_(2, predictions, times)
            true, predicted = classes[:, :, None], classes[:, None, :, None]
        else:
            predicted = classes.gather(1, predictions.flatten(1)).view_as(predictions)
        keys = true[..., None] * count + self._shot_keys + predicted
        if self._dense is not None:
            self._dense.index_add_(0, keys.flatten(), times.flatten())
            return
        made = ((times > 0) & (predicted != true[..., None])).flatten().nonzero()[:, 0]
        self._lists.append((keys.take(made).cpu().numpy(), times.take(made).cpu().numpy()))
        if sum(len(keys) for keys, _ in self._lists) > 2 * len(self._lists[0][0]) + 2**22:
            self._lists = [_merged(self._lists)]

    def finish(self) -> ByClass:
        if self._dense is not None:
            times = self._dense.cpu().numpy()
            times.reshape(len(self._shot_keys), -1)[:, :: len(self._names) + 1] = 0
            self._lists = [(np.flatnonzero(times), times[times > 0])]
        by_rank = gather_from_ranks((self._queries.cpu().numpy(), self._lists))
        keys, times = _merged([pair for _, lists in by_rank for pair in lists])
        shot, true, predicted = np.unravel_index(keys, self._shape)
        queries = np.sum([queries for queries, _ in by_rank], 0)
        return ByClass(self._protocol, self._names, queries, Mistakes(shot, true, predicted, times))


def _merged(lists: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct keys in ascending order, and the sum of each one's times."""
    keys, times = (np.concatenate(field) for field in zip(*lists, strict=True))
    order = np.argsort(keys)
    keys, times = keys[order], times[order]
    firsts = np.flatnonzero(np.diff(keys, prepend=-1))
    return keys[firsts], np.add.reduceat(times, firsts)

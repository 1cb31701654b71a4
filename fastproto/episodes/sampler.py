"""Episodes for a training loop."""

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fastproto.data.arrays import Labels
from fastproto.data.labels import ClassIndex
from fastproto.episodes.design import Design, choose_ways, shot_counts
from fastproto.episodes.population import Population
from fastproto.episodes.sampled import SampledEpisodes, random_key
from fastproto.episodes.shapes import draw_ways
from fastproto.episodes.sizes import check_room
from fastproto.episodes.source import CPU
from fastproto.utils.checks import whole_number
from fastproto.utils.distributed import rank_and_world_size
from fastproto.utils.memory import chunk_length


class EpisodeSampler(torch.utils.data.Sampler[list[int]]):
    """A DataLoader `batch_sampler` whose batches are episodes: supports, then queries.

    Each pass over the sampler is a new epoch with fresh episodes; `set_epoch` chooses which.

    Args:
        labels: the label of each item of the data set, integers or strings.
        ways: classes an episode, or "all". Given a range, each episode draws one count from it.
        shots: supports a class. Given several counts, each episode draws one of them.
        queries: queries a class.
        episodes: an epoch's length on each rank.
        seed: in one process, epoch 0 has the episodes that `evaluate` draws with this seed.
        rank, world_size: ranks take turns along one stream. The default is torch.distributed's.

    Raises:
        ValueError: if there are too few classes, or a class has too few items.

    Example:
        >>> sampler = EpisodeSampler([0, 1, 2] * 4, ways=2, shots=1, queries=3, episodes=10)
        >>> support, support_labels, query, query_labels = sampler.split(sampler.episode(0))
        >>> query_labels.tolist()
        [0, 0, 0, 1, 1, 1]
    """

    def __init__(
        self,
        labels: Labels,
        *,
        ways: int | Iterable[int] | Literal["all"],
        shots: int | Iterable[int],
        queries: int,
        episodes: int,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        index = ClassIndex.from_labels(labels)
        self._way_counts, self.shots = choose_ways(index, ways), shot_counts(shots)
        self.ways = self._way_counts[-1]  # the most
        self.queries = whole_number("queries", queries)
        self.episodes = whole_number("episodes", episodes)
        self.seed, self.epoch = whole_number("seed", seed, 0), 0
        check_room(index, max(self.shots), self.queries)
        own_rank, own_size = rank_and_world_size()
        self.rank = whole_number("rank", own_rank if rank is None else rank, 0)
        self.world_size = whole_number("world_size", own_size if world_size is None else world_size)
        if self.rank >= self.world_size:
            raise ValueError(f"rank={self.rank} must be below world_size={self.world_size}")
        # An episode of fewer ways is the start of one with the most.
        design = Design((self.ways,), max(self.shots), self.queries)
        population = Population.of_classes(index)
        self._source = SampledEpisodes.of(design, population, random_key(self.seed), self.episodes)
        (self._part,) = self._source.parts(0, 1)

    def __len__(self) -> int:
        return self.episodes

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, because a DataLoader with workers makes an iterator that it never starts.
        first = self.epoch * self.episodes
        self.epoch += 1
        items_each = self.ways * (max(self.shots) + self.queries) * self.world_size
        step = chunk_length(64 * items_each, CPU, cached=True)
        for number in range(first, first + self.episodes, step):
            for items in self._draw(number, min(step, first + self.episodes - number)):
                yield items.tolist()

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`."""
        self.epoch = whole_number("epoch", epoch, 0)

    def episode(self, number: int) -> Tensor:
        """Return the item numbers of this rank's episode `number`, counted across epochs."""
        return torch.from_numpy(next(self._draw(whole_number("number", number, 0), 1)))

    def _draw(self, first: int, count: int) -> Iterator[np.ndarray]:
        """Yield `count` episodes from `first` on, which costs less than asking for each."""
        steps = np.arange(first, first + count)
        part = self._part._replace(numbers=steps * self.world_size + self.rank)
        supports, queries = self._source.draw(part, CPU)
        # The ranks of one step share their shape, so that none waits for a larger episode.
        way_counts = draw_ways(self._way_counts, self._source.key, steps).tolist()
        drawn = zip(supports.numpy(), queries.numpy(), way_counts, strict=True)
        for number, (support, query, ways) in enumerate(drawn, first):
            shot = self.shots[random_key(self.seed, number) % len(self.shots)]
            yield np.concatenate([support[:ways, :shot], query[:ways]], axis=None)

    def split(
        self, batch: Tensor, labels: Labels | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return a batch's support, support labels, query and query labels (0..ways - 1).

        Where both ways and shots vary, the batch's length may not tell its shape; its `labels` do.

        Raises:
            ValueError: if the batch is not one of this sampler's, or `labels` are needed.
        """
        ways, shot = self._shape_of(len(batch), labels)
        support, query = batch.split_with_sizes([ways * shot, ways * self.queries])
        device = batch.device
        return support, _labels(ways, shot, device), query, _labels(ways, self.queries, device)

    def _shape_of(self, rows: int, labels: Labels | None) -> tuple[int, int]:
        sizes = {(n, k): n * (k + self.queries) for n in self._way_counts for k in self.shots}
        is_ambiguous = len(set(sizes.values())) < len(sizes)
        if is_ambiguous and labels is None:
            raise ValueError(
                "batches of different ways and shots have the same length here, so their labels "
                "must tell them apart: call split(batch, labels)"
            )
        counts = [len(ClassIndex.from_labels(labels))] if is_ambiguous else self._way_counts
        for shape, size in sizes.items():
            if size == rows and shape[0] in counts:
                return shape
        lengths = sorted(size for (ways, _), size in sizes.items() if ways in counts)
        raise ValueError(f"batch has {rows} rows, but this sampler's have one of {lengths}")


def _labels(ways: int, rows: int, device: torch.device) -> Tensor:
    return torch.arange(ways * rows, device=device) // rows

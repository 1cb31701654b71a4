"""Episodes for a training loop."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fastproto.data.labels import ClassIndex
from fastproto.episodes.population import Population
from fastproto.episodes.protocol import choose_ways
from fastproto.episodes.sampled import SampledEpisodes, random_key
from fastproto.episodes.sizes import check_room
from fastproto.episodes.source import CPU
from fastproto.utils.checks import shot_counts, whole_number
from fastproto.utils.distributed import rank_and_world_size


class EpisodeSampler(torch.utils.data.Sampler[list[int]]):
    """A DataLoader `batch_sampler` whose batches are episodes: supports, then queries.

    Each pass over the sampler is a new epoch with fresh episodes; `set_epoch` chooses which.

    Args:
        labels: the label of each item of the data set, integers or strings.
        ways: classes an episode, or "all".
        shots: supports a class. Given several counts, each episode draws one of them.
        queries: queries a class.
        episodes: an epoch's length on each rank.
        seed: in one process, epoch 0 has the episodes that `evaluate` draws with this seed.
        rank, world_size: ranks take turns along one stream. The default is torch.distributed's.
    """

    def __init__(
        self,
        labels: Any,
        *,
        ways: int | Literal["all"],
        shots: int | Iterable[int],
        queries: int,
        episodes: int,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        index = ClassIndex.from_labels(labels)
        self.ways, self.shots = choose_ways(index, ways), shot_counts(shots)
        self.queries = whole_number("queries", queries)
        self.episodes = whole_number("episodes", episodes)
        self.seed, self.epoch = whole_number("seed", seed, 0), 0
        check_room(index, max(self.shots), self.queries)
        own_rank, own_size = rank_and_world_size()
        self.rank = whole_number("rank", own_rank if rank is None else rank, 0)
        self.world_size = whole_number("world_size", own_size if world_size is None else world_size)
        if self.rank >= self.world_size:
            raise ValueError(f"rank={self.rank} must be below world_size={self.world_size}")
        self._source = SampledEpisodes(
            self.episodes,
            self.ways,
            max(self.shots),
            self.queries,
            Population.of_classes(index),
            random_key(self.seed),
        )

    def __len__(self) -> int:
        return self.episodes

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, because a DataLoader with workers makes an iterator that it never starts.
        first = self.epoch * self.episodes
        self.epoch += 1
        step = max(1, 2**14 // (self.ways * (max(self.shots) + self.queries) * self.world_size))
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
        start = first * self.world_size + self.rank
        drawn = self._source.fetch(start, start + (count - 1) * self.world_size + 1, CPU)
        supports, queries = (rows.numpy()[:: self.world_size] for rows in drawn)
        for number, (support, query) in enumerate(zip(supports, queries, strict=True), first):
            # The ranks of one step share their shot, so that none waits for a larger episode.
            shot = self.shots[random_key(self.seed, number) % len(self.shots)]
            yield np.concatenate([support[:, :shot], query], axis=None)

    def split(self, batch: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return a batch's support, support labels, query and query labels (0..ways - 1)."""
        shot, rest = divmod(len(batch) - self.ways * self.queries, self.ways)
        if rest or shot not in self.shots:
            sizes = [self.ways * (k + self.queries) for k in self.shots]
            raise ValueError(f"batch has {len(batch)} rows, but this sampler's have one of {sizes}")
        support, query = batch.split_with_sizes([self.ways * shot, self.ways * self.queries])
        device = batch.device
        return support, self._slots(shot, device), query, self._slots(self.queries, device)

    def _slots(self, rows: int, device: torch.device) -> Tensor:
        return torch.arange(self.ways * rows, device=device) // rows

"""Class means that grow with their rows, and the distances to them."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fastproto.episodes.source import EMPTY
from fastproto.kernels import Table, backend_for
from fastproto.nn.functional import prototypical_logits


class Centroids(NamedTuple):
    """A class with no rows yet is infinitely far from everything."""

    sums: Tensor  # float64 [C, D]
    counts: Tensor  # int64 [C]

    @classmethod
    def empty(cls, classes: int, dim: int, device: torch.device) -> Self:
        sums = torch.zeros(classes, dim, dtype=torch.float64, device=device)
        return cls(sums, torch.zeros(classes, dtype=torch.int64, device=device))

    @property
    def means(self) -> Tensor:
        return self.sums / self.counts[:, None]

    def ready_for(self, rows: Tensor) -> "Prototypes":
        seen = self.counts.nonzero()[:, 0]
        means = self.means[seen].to(rows)
        table = Table(means, backend_for(rows.device).peak_magnitude(means))
        return Prototypes(table, seen.to(rows.device), len(self.counts))


class Prototypes(NamedTuple):
    """The means of the classes that have rows, in the type and on the device of the queries."""

    table: Table
    classes: Tensor  # [prototypes], their places among all the classes
    columns: int  # all the classes

    def nearest(self, queries: Table) -> Tensor:
        """Return each row's class, by the kernel that scores episodes. A tie goes to the first."""
        rows, ways, device = len(queries.rows), len(self.classes), self.classes.device
        if ways == 1:
            return self.classes.expand(rows)
        # Each episode has the prototypes as its supports, and a share of the rows as its queries.
        shares = 4 * torch.get_num_threads() if device.type == "cpu" else 1
        per_way = math.ceil(min(rows, max(rows / shares, 512)) / ways)
        episodes = math.ceil(rows / (ways * per_way))
        query = torch.arange(episodes * ways * per_way, device=device)
        query[rows:] = EMPTY
        support = torch.arange(ways, device=device).repeat(episodes).view(episodes, ways, 1)
        predictions = torch.empty_like(query, dtype=torch.int32)
        backend_for(device).score_episodes(
            self.table, queries, support, query.view(episodes, ways, -1), (1,),
            predictions.view(episodes, ways, -1, 1),
        )  # fmt: skip
        return self.classes[predictions[:rows]]

    def distances(self, rows: Tensor, unit: float = 1.0) -> Tensor:
        """Return the squared distances [n, columns], in multiples of `unit`."""
        means, ways = self.table.rows, len(self.classes)
        squares_fit = all(1e-10 < size < 1e10 for size in (self.table.peak, unit**0.5))
        if not squares_fit:
            means, rows = means.double(), rows.double()
        labels = torch.arange(ways, device=rows.device)
        found = prototypical_logits(means, labels, rows, ways=ways, temperature=unit).neg_()
        if ways == self.columns:
            return found
        return found.new_full((len(rows), self.columns), math.inf).index_copy_(
            1, self.classes, found
        )

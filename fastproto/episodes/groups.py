"""Dealing episodes in which no group holds both a support and a query."""

import copy

import numpy as np
import torch
from torch import Tensor

from fastproto.episodes.population import Population
from fastproto.episodes.source import CPU
from fastproto.kernels.cpp.sampling import GroupTensors, Selection, sample_apart
from fastproto.utils.checks import first_few

# Tries at dividing an episode's groups. What passes the short trial is all but sure in the long.
_TRIAL_ATTEMPTS, _ATTEMPTS = 20, 2000


class TooFewGroupsError(ValueError):
    pass


class GroupSampler:
    """Holds a population's cells: the rows of one class in one group. csrc/sampling/ deals."""

    def __init__(self, population: Population) -> None:
        self._population, classes = population, len(population.support.classes)
        self._attempts = _ATTEMPTS
        rows, keys, groups = [], [], []
        for index, _, of_rows in population:
            assert of_rows is not None
            rows.append(index.rows())
            keys.append(of_rows[rows[-1]] * classes + np.repeat(np.arange(classes), index.sizes))
            groups.append(of_rows)
        order = np.argsort(keys[1], kind="stable")
        in_order = np.sort(keys[0]) if population.has_pool else keys[0][order], keys[1][order]
        cells = np.union1d(*(x[np.diff(x, prepend=-1) != 0] for x in in_order))
        supports, queries = (np.diff(np.searchsorted(x, cells), append=len(x)) for x in in_order)
        cell_groups, self._cell_classes = np.divmod(cells, classes)
        self._cell_sizes = supports if not population.has_pool else supports + queries
        first_cells = np.searchsorted(cell_groups, np.arange(max(x.max() for x in groups) + 2))
        table = np.stack([self._cell_classes, supports, queries.cumsum() - queries, queries], 1)
        # Only between two banks can it be that no group has rows on both sides.
        in_both = [np.bincount(cell_groups, counts) > 0 for counts in (supports, queries)]
        self.shared_groups = int((in_both[0] & in_both[1]).sum())
        parts = (*groups, first_cells, table, rows[1][order])
        self._tensors = GroupTensors(
            population.query.classes.on(CPU),
            *(torch.tensor(x, dtype=torch.int64, device=CPU) for x in parts),
        )

    def check_two_groups_a_class(self) -> None:
        index = self._population.support.classes
        lonely = np.flatnonzero(np.bincount(self._cell_classes, minlength=len(index)) < 2)
        if len(lonely):
            raise ValueError(
                "each class needs two groups or more, one for its supports and one for its "
                "queries, but these have only one: "
                f"{first_few(map(index.name, lonely), len(lonely))}"
            )

    def allows(self, supports: int, queries: int) -> bool:
        """Return whether a short search divides the groups to suit all the classes at once."""
        ways = len(self._population.support.classes)
        rows = (torch.empty(1, ways, n, dtype=torch.int64, device=CPU) for n in (supports, queries))
        return self.hasty()._deal(0, next(rows), next(rows), Selection(), supports) is None

    def hasty(self) -> "GroupSampler":
        """Return a sampler that gives up soon. Where it succeeds, this one deals the same rows."""
        hasty = copy.copy(self)
        hasty._attempts = _TRIAL_ATTEMPTS
        return hasty

    def deal(
        self, key: int, support: Tensor, query: Tensor, selection: Selection, shots: int
    ) -> None:
        """Fill the slots. Each way gets at least `shots` supports, and more while it has rows."""
        stuck = self._deal(key, support, query, selection, shots)
        if stuck is not None:
            sizes = np.sort(self._cell_sizes[self._cell_classes == stuck])[::-1]
            most = "up to " * (selection.query_counts is not None)
            raise TooFewGroupsError(
                f"class {self._population.support.classes.name(stuck)} has too few groups: its "
                f"{len(sizes)}, of {first_few(sizes, len(sizes))} rows, could not be divided into "
                f"{shots} supports and {most}{query.shape[2]} queries in a way that also "
                "suits the episode's other classes. Ask for fewer shots or queries"
            )

    def _deal(
        self, key: int, support: Tensor, query: Tensor, selection: Selection, shots: int
    ) -> int | None:
        operands = self._population.support.classes.on(CPU), self._tensors, key, support, query
        return sample_apart(*operands, selection, shots, self._attempts)

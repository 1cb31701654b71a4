"""Calls into the episode samplers of csrc/sampling/."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastproto.kernels.cpp import _sampling
from fastproto.kernels.cpp.memory import address, classes_of
from fastproto.kernels.operands import ClassTensors


class Selection(NamedTuple):
    """Episodes in any order, and how many rows their ways want: the options of `SampleJob`.

    All are contiguous int64 on the CPU, and no count is above the slots there are.
    """

    numbers: Tensor | None = None  # [E], in place of first, first + 1, ...
    support_counts: Tensor | None = None  # [E, ways]
    query_counts: Tensor | None = None  # [E, ways]


_CONSECUTIVE = Selection()


def sample_episodes(
    classes: ClassTensors,
    key: int,
    first: int,
    support: Tensor,
    query: Tensor,
    stream: int = 0,
    selection: Selection = _CONSECUTIVE,
) -> None:
    """`Backend.sample_episodes`. A way with fewer rows than slots leaves -1 in the rest."""
    job = _sample_job(classes, key, first, support, query, selection)
    _sampling.sample_episodes(job, stream, torch.get_num_threads())


class GroupTensors(NamedTuple):
    """The fields of `Groups` in csrc/sampling/sampler.h. All are contiguous int64 on the CPU."""

    pool: ClassTensors
    of_supports: Tensor
    of_queries: Tensor
    first_cells: Tensor
    cells: Tensor
    by_cell: Tensor


def sample_apart(
    classes: ClassTensors,
    groups: GroupTensors,
    key: int,
    support: Tensor,
    query: Tensor,
    selection: Selection,
    least_shots: int,
    attempts: int,
) -> int | None:
    """Fill `support` and `query` so that they share no group, or return a class that prevents it.

    Each choice of a group depends on those before it, so the CPU deals these for every device.
    """
    pool, of_supports, of_queries, first_cells, cells, by_cell = groups
    described = _sampling.Groups(
        classes_of(pool), address(of_supports), address(of_queries), address(first_cells),
        address(cells), address(by_cell), len(first_cells) - 1,
    )  # fmt: skip
    job = _sample_job(classes, key, 0, support, query, selection)
    stuck = _sampling.sample_apart(job, described, least_shots, attempts, torch.get_num_threads())
    return None if stuck < 0 else stuck


def _sample_job(
    classes: ClassTensors,
    key: int,
    first: int,
    support: Tensor,
    query: Tensor,
    selection: Selection,
) -> _sampling.SampleJob:
    episodes, ways, shots = support.shape
    arrays = map(address, (support, query, *selection))
    return _sampling.SampleJob(
        classes_of(classes), key, first, episodes, ways, shots, query.shape[2], *arrays
    )

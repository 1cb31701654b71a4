"""Calls into the episode samplers of csrc/sampling/."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastproto.kernels.cpp import _sampling
from fastproto.kernels.cpp.memory import address, classes_of
from fastproto.kernels.operands import ClassTensors


def sample_episodes(
    classes: ClassTensors, key: int, first: int, support: Tensor, query: Tensor, stream: int
) -> None:
    job = _sample_job(classes, key, first, support, query)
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
    first: int,
    support: Tensor,
    query: Tensor,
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
    job = _sample_job(classes, key, first, support, query)
    stuck = _sampling.sample_apart(job, described, attempts, torch.get_num_threads())
    return None if stuck < 0 else stuck


def _sample_job(
    classes: ClassTensors, key: int, first: int, support: Tensor, query: Tensor
) -> _sampling.SampleJob:
    episodes, ways, shots = support.shape
    sizes = episodes, ways, shots, query.shape[2]
    return _sampling.SampleJob(
        classes_of(classes), key, first, *sizes, address(support), address(query)
    )

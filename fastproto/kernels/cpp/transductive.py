"""Calls into the kernel of csrc/transductive/."""

import functools
from collections.abc import Callable

import torch

from fastproto.kernels.cpp import _transductive
from fastproto.kernels.cpp.memory import score_method
from fastproto.kernels.operands import Plan, Step, Workload

_KERNELS = {kernels.name: kernels for kernels in _transductive.instruction_sets()}
_HEADS: dict[str, Callable[..., "_transductive.Head"]] = {
    "soft-kmeans": _transductive.SoftKMeans,
    "bd-cspn": _transductive.BDCSPN,
    "laplacian-shot": _transductive.LaplacianShot,
    "tim": _transductive.TIM,
    "alpha-tim": _transductive.AlphaTIM,
    "pt-map": _transductive.PTMAP,
    "oslo": _transductive.OSLO,
}
# A thread holds a whole episode. Past this, torch spreads each one over all the threads.
_MOST_BYTES = 2**28


def plan(instruction_set: str, steps: tuple[Step, ...], work: Workload, dim: int) -> Plan | None:
    """`Backend.plan_method`, for a transductive head with nothing fitted before it."""
    if len(steps) != 1 or steps[0].kind not in _HEADS:
        return None
    kind, arguments = steps[0]
    rows = work.ways * (work.queries + work.shots[-1]) + work.outliers
    # The kernel takes a Gram matrix only where that is cheaper than two passes over the rows.
    across = rows if kind == "laplacian-shot" else min(rows, 2 * dim)
    if 4 * rows * (2 * dim + across + 9 * work.ways) > _MOST_BYTES:
        return None
    passes = work.ways * len(work.shots) * (arguments.get("steps", 0) + 3)
    multiply_adds = rows * (
        across * dim / 2 + passes * (2 * dim if kind == "alpha-tim" else across)
    )
    # Each thread gets about a tenth of a second's work, or a megabyte of indices.
    each = max(1, int(min(2**32 / multiply_adds, 2**20 / work.bytes_each)))
    score = functools.partial(
        score_method, _KERNELS[instruction_set].score_episodes, _HEADS[kind](**arguments)
    )
    return Plan(score, torch.get_num_threads() * each, gives_novelty=True)

"""Calls into csrc/heads/: per-episode transforms and a head, on each episode's Gram matrix."""

import torch
from torch import Tensor

from fastproto.kernels.cpp import _heads
from fastproto.kernels.cpp.memory import score_job
from fastproto.kernels.operands import Plan, Step, Table, Workload

_KERNELS = {kernels.name: kernels for kernels in _heads.instruction_sets()}
# In the order of `Kind` in csrc/heads/kernels.h, with the arguments that each takes.
_ARGUMENTS = {
    "l2": (),
    "episode-whiten": ("shrinkage",),
    "episode-lda": ("shrinkage",),
    "episode-est": ("rho",),
    "prototype": (),
    "ridge": ("alpha",),
    "kernel": ("gamma", "alpha"),
    "knn": ("k",),
    "matching": ("scale",),
    "logistic": ("C",),
    "auto-whiten": ("between", "least", "factor"),
    "auto-head": ("spread", "alpha", "pull"),
}
_LINEAR = {"episode-lda", "episode-est", "ridge", "logistic"}  # they need only a few directions


def plan(instruction_set: str, steps: tuple[Step, ...], work: Workload, dim: int) -> Plan | None:
    """`Backend.plan_method`, for the methods that this family runs."""
    if steps[-1].kind == "auto":
        parts = "l2", "auto-whiten", "l2", "auto-head"
        steps = *steps[:-1], *(Step(kind, steps[-1].arguments) for kind in parts)
    if work.ways * work.shots[-1] > 256 or not all(_can_run(step, work, dim) for step in steps):
        return None
    kinds = list(_ARGUMENTS)
    coded = [(kinds.index(kind), [given[x] for x in _ARGUMENTS[kind]]) for kind, given in steps]
    method = _heads.Method(coded, _may_centre(steps), _defers_queries(steps[0], work))

    def score(
        table: Table,
        pool: Table,
        support: Tensor,
        query: Tensor,
        shots: tuple[int, ...],
        predictions: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        job, totals = score_job(table, pool, support, query, shots, predictions)
        _KERNELS[instruction_set].score_method(job, method, torch.get_num_threads())
        return totals

    return Plan(score, 1000)


def _can_run(step: Step, work: Workload, dim: int) -> bool:
    kind, arguments = step
    if kind == "knn":  # the head itself refuses too few supports
        return arguments["k"] <= work.ways * (1 if work.is_padded else work.shots[0])
    if kind == "episode-lda":  # the transform checks so small a shrinkage for a singular scatter
        return work.ways <= dim + 1 and arguments["shrinkage"] >= 1e-4
    if kind == "episode-est":  # the iteration converges at a rate of about rho
        return work.ways <= dim + 1 and arguments["rho"] <= 0.1
    return kind in _ARGUMENTS


def _may_centre(steps: tuple[Step, ...]) -> bool:
    """Return whether nothing measures from the origin before the rows are centred anyway."""
    deciding = (kind for kind, _ in steps if kind in ("l2", "matching", "episode-whiten"))
    return next(deciding, "episode-whiten") == "episode-whiten"


def _defers_queries(first: Step, work: Workload) -> bool:
    """Return whether each shot's directions cost less to multiply than all the supports do."""
    queries, packing = work.ways * work.queries, 4  # reading a row costs about four products
    by_direction = sum((work.ways + packing) * queries + work.ways**2 * k for k in work.shots)
    return first.kind in _LINEAR and by_direction < (work.ways * work.shots[-1] + packing) * queries

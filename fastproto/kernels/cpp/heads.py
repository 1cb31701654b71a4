"""Calls into csrc/heads/: per-episode transforms and a head, on each episode's Gram matrix.

Its limits are where it met the torch path on AVX2. They follow from the shapes alone, so that a
call takes the same route everywhere.
"""

import functools

import torch

from fastproto.kernels.cpp import _heads
from fastproto.kernels.cpp.memory import score_method
from fastproto.kernels.operands import Plan, Step, Workload

_KERNELS = {kernels.name: kernels for kernels in _heads.instruction_sets()}
# In the order of `Kind` in csrc/heads/kernels.h, with the arguments that each takes.
_ARGUMENTS = {
    "l2": ("least",),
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
    "whitened-prototype": ("shrinkage",),
}
_ALL, _GRAM, _CROSS = range(3)  # `Needs` in the same file
_LINEAR = {"episode-lda", "episode-est", "prototype", "ridge", "logistic", "whitened-prototype"}
_MOST_WAYS = {"episode-lda": 64, "episode-est": 64}  # past which LAPACK does their algebra faster


def plan(instruction_set: str, steps: tuple[Step, ...], work: Workload, dim: int) -> Plan | None:
    """`Backend.plan_method`, for the methods that this family runs faster than torch does."""
    steps = _in_kernel_terms(steps, work)
    if not all(_can_run(step, work, dim) for step in steps):
        return None
    supports, most = work.ways * work.shots[-1], _most_supports(steps, work, dim)
    # Padded episodes may hold far fewer supports than slots, as Meta-Dataset's do.
    if supports > most * (10 if work.is_padded and work.ways <= 50 else 1):
        return None
    kinds = list(_ARGUMENTS)
    coded = [(kinds.index(kind), [given[x] for x in _ARGUMENTS[kind]]) for kind, given in steps]
    method = _heads.Method(coded, _may_centre(steps), _needs(steps[0], work), most)
    # Each thread gets about a tenth of a second's work, or a megabyte of indices.
    supports, queries = min(supports, most), work.ways * work.queries + work.outliers
    multiply_adds = supports * (supports + queries) * (dim + supports * len(work.shots) + 100)
    each = max(1, min(2**33 // multiply_adds, 2**20 // work.bytes_each))
    score = functools.partial(score_method, _KERNELS[instruction_set].score_method, method)
    return Plan(score, torch.get_num_threads() * each, gives_novelty=True)


def _in_kernel_terms(steps: tuple[Step, ...], work: Workload) -> tuple[Step, ...]:
    steps = tuple(Step("l2", {"least": 1e-12}) if x.kind == "l2" else x for x in steps)
    kinds, last = [kind for kind, _ in steps], steps[-1].arguments
    if work.outliers:  # neither form below has its method's novelty
        return steps
    # After a projection, `auto` may take its few channels for a table's columns.
    if kinds[-1] == "auto" and not {"episode-lda", "episode-est"} & set(kinds):
        unit = Step("l2", {"least": 0})
        return *steps[:-1], unit, Step("auto-whiten", last), unit, Step("auto-head", last)
    if kinds[-2:] == ["episode-whiten", "prototype"]:
        return *steps[:-2], Step("whitened-prototype", steps[-2].arguments)
    return steps


def _can_run(step: Step, work: Workload, dim: int) -> bool:
    kind, arguments = step
    if kind not in _ARGUMENTS or not (
        work.shots[0] and 2 <= work.ways <= _MOST_WAYS.get(kind, 512)
    ):
        return False
    if kind == "knn":  # the head itself refuses too few supports
        return arguments["k"] <= min(64, work.ways * (1 if work.is_padded else work.shots[0]))
    if kind == "episode-lda":  # the transform checks so small a shrinkage for a singular scatter
        return work.ways <= dim + 1 and arguments["shrinkage"] >= 1e-4
    if kind == "episode-est":  # its iteration converges at a rate of some multiple of rho
        return work.ways <= dim + 1 and arguments["rho"] <= 0.1
    return True


def _most_supports(steps: tuple[Step, ...], work: Workload, dim: int) -> int:
    """Return the most supports for which their Gram matrix beats working in the features' space."""
    first = steps[0].kind
    if first in ("knn", "matching", "kernel"):  # these have no other form
        return 1024
    # Novelty takes float64, and every further 1,024 queries take a fit of their own.
    most = 256 if work.outliers else 512
    if first in _LINEAR and work.ways * work.queries > 4096:
        most = 128
    if steps[-1].kind == "logistic":  # csrc/regression/ takes the larger problems
        most = min(most, 12_500 // work.ways)
    return min(most, max(160, 4 * dim))


def _may_centre(steps: tuple[Step, ...]) -> bool:
    """Return whether nothing measures from the origin before the rows are centred anyway."""
    deciding = (kind for kind, _ in steps if kind in ("l2", "matching", "episode-whiten"))
    return next(deciding, "episode-whiten") == "episode-whiten"


def _needs(first: Step, work: Workload) -> int:
    """Return which products to take before the first step."""
    if first.kind in ("knn", "matching"):
        return _CROSS
    # A linear step's directions at each shot may be fewer than the supports.
    queries = work.ways * work.queries + work.outliers
    packing = 4  # reading a row costs about four products
    by_direction = sum((work.ways + packing) * queries + work.ways**2 * k for k in work.shots)
    by_support = (work.ways * work.shots[-1] + packing) * queries
    return _GRAM if first.kind in _LINEAR and by_direction < by_support else _ALL

"""The `ridge` and `kernel` heads at every shot, a program for each episode, in float64.

With the supports in order of shot, each shot's linear system is a leading block of the largest.
Gauss-Jordan elimination solves those in turn, so a sweep costs one solve.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.gpu.products import episode_products
from fastproto.kernels.gpu.tiles import OPTIONS, shots_on, tile_size
from fastproto.kernels.operands import Plan, Step, Table, Workload
from fastproto.utils.memory import chunk_length

_MOST_SUPPORTS, _MOST_WAYS = 64, 31  # whose system and targets stay in registers
_LEAST_EXPONENT = tl.constexpr(-60.0)  # as in heads/kernel.py


def plan(steps: tuple[Step, ...], work: Workload) -> Plan | None:
    """`Backend.plan_method`, for the methods and sizes that this kernel serves."""
    supports = work.ways * work.shots[-1]
    if [step.kind for step in steps] not in (["ridge"], ["kernel"]):
        return None
    if supports > _MOST_SUPPORTS or work.ways > _MOST_WAYS:
        return None
    if work.is_padded or work.is_packed or work.shots[0] == 0:
        return None
    each = 8 * supports * (supports + work.ways * work.queries) + work.bytes_each
    return Plan(functools.partial(_score, steps[0]), chunk_length(each, work.classes.sizes.device))


def _score(
    head: Step,
    table: Table,
    pool: Table,
    support: Tensor,
    query: Tensor,
    shots: tuple[int, ...],
    predictions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    episodes, ways, queries = query.shape
    by_shot = support.mT.contiguous().flatten(1)
    correct = query.new_empty((len(shots), episodes), dtype=torch.int32)
    loss = torch.empty_like(correct, dtype=torch.float64)
    with torch.cuda.device_of(query):
        products, lengths = episode_products(table.rows, pool.rows, by_shot, query.flatten(1), True)
        _regress[(episodes,)](
            products, lengths, correct, loss, predictions, shots_on(shots, query.device),
            head.arguments["alpha"], head.arguments.get("gamma", 0.0),
            ways, len(shots), by_shot.shape[1], queries,
            RBF=head.kind == "kernel", ROWS=tile_size(by_shot.shape[1], 32, _MOST_SUPPORTS),
            WAYS=tile_size(ways + 1, 16, 32), QUERIES=32, num_warps=8, num_stages=1, **OPTIONS,
        )  # fmt: skip
    return correct, loss


@triton.jit(do_not_specialize=["ways", "shots", "supports", "queries"])
def _regress(
    products, lengths,  # from `episode_products`
    correct, loss,  # [shots, episodes]; a loss is NaN where rounding could change a decision
    predictions,  # [episodes, ways, queries, shots], or None
    shot_list, alpha: tl.float64, gamma: tl.float64, ways, shots, supports, queries,
    RBF: tl.constexpr, ROWS: tl.constexpr, WAYS: tl.constexpr, QUERIES: tl.constexpr,
):  # fmt: skip
    episode, slots = tl.program_id(0).to(tl.int64), ways * queries
    row, way, width = tl.arange(0, ROWS), tl.arange(0, WAYS)[None, :], supports + ways * queries
    alpha, gamma = tl.full((), alpha, tl.float64), tl.full((), gamma, tl.float64)
    products += episode * supports * width
    is_support = row < supports
    squares = tl.load(products + row * (width + 1), is_support, 0.0)
    cells = products + row[:, None] * width + row[None, :]
    system = tl.load(cells, is_support[:, None] & is_support[None, :], 0.0)
    targets = (row[:, None] % ways == way).to(tl.float64)
    if RBF:
        system = tl.exp(_exponents(system, squares, squares, gamma))
        targets -= 1.0 / ways.to(tl.float64)
        condition = (1.0 + supports / alpha) * (1.0 + gamma * tl.max(squares))
    else:
        targets = tl.where(way == ways, 1.0, 2.0 * targets)  # the ones are for the intercept
        condition = 1.0 + tl.sum(squares) / alpha
    system += tl.where(row[:, None] == row[None, :], alpha, 0.0)

    solved = 0
    for shot in range(shots):
        count = ways * tl.load(shot_list + shot)
        for pivot in range(solved, count):
            system, targets = _eliminate(system, targets, row == pivot)
        solved, is_used = count, row < count
        weights, bias = tl.where(is_used[:, None], targets, 0.0), 0.0
        if not RBF:
            by_ones = tl.sum(tl.where(way == ways, weights, 0.0), 1, keep_dims=True)
            bias = tl.sum(weights, 0, keep_dims=True) / tl.sum(by_ones)
            weights -= by_ones * bias

        right, losses = tl.zeros((QUERIES,), tl.int32), tl.zeros((QUERIES,), tl.float64)
        for first in range(0, slots, QUERIES):
            slot = first + tl.arange(0, QUERIES)
            present, size = slot < slots, 1.0
            across = products + supports + slot[:, None] + row[None, :] * width
            values = tl.load(across, present[:, None] & is_used[None, :], 0.0)
            if RBF:
                length = tl.load(lengths + episode * slots + slot, present, 0.0)
                values = _exponents(values, length, squares, gamma)
                values = tl.where(is_used[None, :], values, -float("inf"))
                shortfall = tl.minimum(tl.max(values, 1, keep_dims=True) - _LEAST_EXPONENT, 0.0)
                values = tl.exp(values - shortfall)
                size = tl.max(values, 1)
            logits = tl.dot(values, weights, input_precision="ieee", out_dtype=tl.float64) + bias
            label = slot // queries
            best, each = _decide(logits, way, ways, label, 1e-12 * condition * size)
            right += (present & (best == label)).to(tl.int32)
            losses += tl.where(present, each, 0.0)
            if predictions is not None:
                tl.store(predictions + (episode * slots + slot) * shots + shot, best, present)
        cell = episode + tl.num_programs(0).to(tl.int64) * shot
        tl.store(correct + cell, tl.sum(right))
        tl.store(loss + cell, tl.sum(losses))


@triton.jit
def _exponents(products, row_squares, column_squares, gamma):
    distances = row_squares[:, None] + column_squares[None, :] - 2.0 * products
    return -0.5 * gamma * tl.maximum(distances, 0.0)


@triton.jit
def _eliminate(system, targets, is_pivot):
    """Clear the pivot's column above and below it. A positive definite system needs no swaps."""
    column = tl.sum(tl.where(is_pivot[None, :], system, 0.0), 1)
    inverse, in_row = 1.0 / tl.sum(tl.where(is_pivot, column, 0.0)), is_pivot[:, None]
    system_row = tl.sum(tl.where(in_row, system, 0.0), 0, keep_dims=True) * inverse
    target_row = tl.sum(tl.where(in_row, targets, 0.0), 0, keep_dims=True) * inverse
    return (
        tl.where(in_row, system_row, system - column[:, None] * system_row),
        tl.where(in_row, target_row, targets - column[:, None] * target_row),
    )


@triton.jit
def _decide(logits, way, ways, label, error):
    """Return each query's way and loss. The loss is NaN if the next way is within `error`."""
    logits = tl.where(way < ways, logits, -float("inf"))
    top = tl.max(logits, 1, keep_dims=True)
    best = tl.min(tl.where(logits == top, way, ways - 1), 1)
    margins = logits - top
    gap = -tl.max(tl.where(way == best[:, None], -float("inf"), margins), 1)
    own = tl.sum(tl.where(way == label[:, None], margins, 0.0), 1)
    return best, tl.where(gap > error, tl.log(tl.sum(tl.exp(margins), 1)) - own, float("nan"))

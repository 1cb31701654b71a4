"""Direct differences in float64, for the rare groups of queries whose answer is in doubt."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.gpu.tiles import OPTIONS, ceil_div, load_rows, locate_rows

GROUP = tl.constexpr(8)  # adjacent queries that are rescored together
_CELLS = 32


def rescore(
    arrays: tuple[Any, ...],
    outputs: tuple[Any, ...],
    shot_list: Tensor,
    sizes: tuple[int, ...],
    tile_rows: int,
) -> None:
    """Add the groups that a scoring kernel flagged to its outputs. The arguments are its own."""
    cells = outputs[0].numel()
    _rescore[(ceil_div(cells, _CELLS),)](
        *arrays, *outputs, shot_list, cells, *sizes, tile_rows,
        CELLS=_CELLS, DEPTH=256, num_warps=8, **OPTIONS,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["cells", "episodes", "ways", "shots", "supports", "queries", "tile_rows"]
)
def _rescore(
    table, stride, pool, pool_stride, dim, support, query, correct, loss, doubts, predictions,
    shot_list, cells, episodes, ways, shots, supports, queries, tile_rows,
    CELLS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    mine = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    pending = tl.where(tl.load(doubts + mine, mine < cells, 0) != 0, mine, cells)
    tiles = tl.cdiv(ways * queries, tile_rows)
    cell = tl.min(pending)
    while cell < cells:
        episode, bits = cell // tiles % episodes, tl.load(doubts + cell)
        shot = cell // tiles // episodes
        k = tl.load(shot_list + shot)
        right, total = tl.load(correct + cell), tl.load(loss + cell)
        for group in range(tile_rows // GROUP):
            if (bits >> group) & 1 != 0:
                number = cell % tiles * tile_rows + group * GROUP + tl.arange(0, GROUP)
                slot, label = episode * ways * queries + number, number // queries
                rows, present = locate_rows(pool, pool_stride, query + slot, label < ways)
                prediction, losses = _score_exactly(
                    table, stride, dim, rows, present, label,
                    support + episode * ways * supports, ways, supports, k, DEPTH,
                )  # fmt: skip
                if predictions is not None:
                    tl.store(predictions + slot * shots + shot, prediction, present)
                right += tl.sum((present & (prediction == label)).to(tl.int32))
                total += tl.sum(tl.where(present, losses, 0.0))
        tl.debug_barrier()  # every thread has read the cell before one of them writes it
        tl.store(correct + cell, right)
        tl.store(loss + cell, total)
        pending = tl.where(pending == cell, cells, pending)
        cell = tl.min(pending)


@triton.jit
def _score_exactly(
    table, stride, dim, query_rows, present, label, support, ways, supports, k, DEPTH: tl.constexpr
):
    best = tl.full((GROUP,), float("inf"), tl.float64)
    own, mass = tl.zeros((GROUP,), tl.float64), tl.zeros((GROUP,), tl.float64)
    prediction = tl.zeros((GROUP,), tl.int32)
    for way in range(ways):
        indices, count = support + way * supports, tl.zeros((), tl.int32)
        for first in range(0, k, GROUP):
            slot = first + tl.arange(0, GROUP)
            count += tl.sum((tl.load(indices + slot, slot < k, -1) >= 0).to(tl.int32))
        wide_k = count.to(tl.float64)
        distance = tl.zeros((GROUP,), tl.float64)
        for start in range(0, dim, DEPTH):
            channels = start + tl.arange(0, DEPTH)
            sums = tl.zeros((GROUP, DEPTH), tl.float64)
            for first in range(0, k, GROUP):
                slot = first + tl.arange(0, GROUP)
                rows, held = locate_rows(table, stride, indices + slot, slot < k)
                sums += load_rows(rows, held, channels, dim, tl.float64)
            # k * query against the sums keeps exact ties exact, which dividing by k would not.
            scaled = wide_k * load_rows(query_rows, present, channels, dim, tl.float64)
            difference = scaled - tl.sum(sums, 0)[None, :]
            distance += tl.sum(difference * difference, 1)
        distance /= wide_k * wide_k
        prediction = tl.where(distance < best, way, prediction)
        own = tl.where(label == way, distance, own)
        nearest = tl.minimum(best, distance)
        mass = mass * tl.exp(nearest - best) + tl.exp(nearest - distance)
        best = nearest
    return prediction, own - best + tl.log(mass)

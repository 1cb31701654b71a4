"""Direct differences in float64, for the rare groups of queries whose answer is in doubt."""

import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.gpu.tiles import ceil_div, load_rows

GROUP = tl.constexpr(8)  # adjacent queries that are rescored together
_CELLS = 32


def rescore(
    rows: Tensor,
    support: Tensor,
    query: Tensor,
    shot_list: Tensor,
    correct: Tensor,
    loss: Tensor,
    doubts: Tensor,
    tile_rows: int,
) -> None:
    """Add the groups flagged in `doubts` [shots, episodes, tiles] to `correct` and `loss`."""
    episodes, ways, queries = query.shape
    _rescore[(ceil_div(doubts.numel(), _CELLS),)](
        rows,
        rows.stride(0),
        rows.shape[1],
        support,
        query,
        shot_list,
        correct,
        loss,
        doubts,
        doubts.numel(),
        episodes,
        ways,
        support.shape[2],
        queries,
        tile_rows,
        CELLS=_CELLS,
        DEPTH=256,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["cells", "episodes", "ways", "supports", "queries", "tile_rows"])
def _rescore(
    table,
    stride,
    dim,
    support,
    query,
    shot_list,
    correct,
    loss,
    doubts,
    cells,
    episodes,
    ways,
    supports,
    queries,
    tile_rows,
    CELLS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    mine = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    pending = tl.where(tl.load(doubts + mine, mine < cells, 0) != 0, mine, cells)
    tiles = tl.cdiv(ways * queries, tile_rows)
    cell = tl.min(pending)
    while cell < cells:
        episode, bits = cell // tiles % episodes, tl.load(doubts + cell)
        k = tl.load(shot_list + cell // tiles // episodes)
        right, total = tl.load(correct + cell), tl.load(loss + cell)
        for group in range(tile_rows // GROUP):
            if (bits >> group) & 1 != 0:
                number = cell % tiles * tile_rows + group * GROUP + tl.arange(0, GROUP)
                present = number < ways * queries
                rows = tl.load(query + episode * ways * queries + number, present, 0)
                is_right, losses = _score_exactly(
                    table, stride, dim, table + rows * stride, number // queries,
                    support + episode * ways * supports, ways, supports, k, DEPTH,
                )  # fmt: skip
                right += tl.sum((present & is_right).to(tl.int32))
                total += tl.sum(tl.where(present, losses, 0.0))
        tl.debug_barrier()  # every thread has read the cell before one of them writes it
        tl.store(correct + cell, right)
        tl.store(loss + cell, total)
        pending = tl.where(pending == cell, cells, pending)
        cell = tl.min(pending)


@triton.jit
def _score_exactly(
    table, stride, dim, query_rows, label, support, ways, supports, k, DEPTH: tl.constexpr
):
    wide_k = k.to(tl.float64)
    best = tl.full((GROUP,), float("inf"), tl.float64)
    own, mass = tl.zeros((GROUP,), tl.float64), tl.zeros((GROUP,), tl.float64)
    is_right = tl.zeros((GROUP,), tl.int1)
    for way in range(ways):
        distance = tl.zeros((GROUP,), tl.float64)
        for start in range(0, dim, DEPTH):
            channels = start + tl.arange(0, DEPTH)
            sums = tl.zeros((GROUP, DEPTH), tl.float64)
            for first in range(0, k, GROUP):
                slot = first + tl.arange(0, GROUP)
                rows = table + tl.load(support + way * supports + slot, slot < k, 0) * stride
                sums += load_rows(rows, slot < k, channels, dim, tl.float64)
            # k * query against the sums keeps exact ties exact, which dividing by k would not.
            scaled = wide_k * load_rows(query_rows, label < ways, channels, dim, tl.float64)
            difference = scaled - tl.sum(sums, 0)[None, :]
            distance += tl.sum(difference * difference, 1)
        distance /= wide_k * wide_k
        is_right = tl.where(distance < best, label == way, is_right)
        own = tl.where(label == way, distance, own)
        nearest = tl.minimum(best, distance)
        mass = mass * tl.exp(nearest - best) + tl.exp(nearest - distance)
        best = nearest
    return is_right, own - best + tl.log(mass)

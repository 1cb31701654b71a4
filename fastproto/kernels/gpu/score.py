"""Whole episodes: gather, average, distances and softmax. docs/kernels.md has the reasoning.

A program takes one tile of an episode's queries through every class. Rows are centred on the
episode's first support and scaled into float16's range. A tile's columns are [WAYS, SHOTS].
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.gpu.average import average_supports
from fastproto.kernels.gpu.rescore import rescore
from fastproto.kernels.gpu.softmax import add_classes, start_softmax, store_totals
from fastproto.kernels.gpu.tiles import (
    OPTIONS,
    ceil_div,
    leading_bits,
    load_centred,
    load_rows,
    locate_rows,
    partial_squares,
    power_of_two,
    shots_on,
    split_product,
    tile_size,
)
from fastproto.kernels.operands import Table

_SUPPORTS = tl.constexpr(64)  # the most that are multiplied before they are averaged
_PROTOTYPE_BYTES = 2**25  # of averaged prototypes at a time, so that they stay in the L2 cache
_SIZES = ["exponent", "episodes", "ways", "shots", "supports", "queries"]


def score_episodes(
    table: Table,
    pool: Table,
    support: Tensor,
    query: Tensor,
    shots: tuple[int, ...],
    predictions: Tensor | None,
    tensor_cores: bool,
) -> tuple[Tensor, Tensor]:
    episodes, ways, queries = query.shape
    rows, dim = table.rows, table.rows.shape[1]
    tile_rows = tile_size(ways * queries, 64, 128 if tensor_cores else 64)
    tiles = ceil_div(ways * queries, tile_rows)
    shot_list = shots_on(shots, query.device)
    correct = query.new_empty((len(shots), episodes, tiles), dtype=torch.int32)
    doubts, loss = torch.empty_like(correct), torch.empty_like(correct, dtype=torch.float64)
    # Differences of two rows stay below 2^14.
    exponent = 13 - math.frexp(max(table.peak, pool.peak))[1]
    arrays = (rows, rows.stride(0), pool.rows, pool.rows.stride(0), dim, support, query)
    outputs = (correct, loss, doubts, predictions)
    sizes = (exponent, episodes, ways, len(shots), shots[-1], queries)
    # float64 rows, and products without tensor cores, need the room of twice as many channels.
    depth = 32 if tensor_cores and rows.dtype != torch.float64 else 16
    warps = tile_rows // 16 if tensor_cores else 8
    tiling = {"ROWS": tile_rows, "DEPTH": depth, "num_warps": warps, "num_stages": 3, **OPTIONS}

    # The first kernel spends products to save a pass over memory, which pays on tensor cores. It
    # runs out of registers with more ways, or with one channel, where the compiler drops its loop.
    if tensor_cores and ways * shots[-1] <= _SUPPORTS.value and ways <= 16 and dim > 1:
        tile_ways = tile_size(ways, 8, 16)
        tiling["num_warps"] = 8  # the Gram matrix would not fit in the registers of four
        _score_supports[(episodes * tiles,)](
            *arrays, *outputs, shot_list, *sizes, WAYS=tile_ways, SHOTS=32 // tile_ways, **tiling
        )
    else:
        tile_shots = tile_size(len(shots), 1, 16)
        tile_ways = tile_size(ways, 16 // tile_shots, 64 // tile_shots)
        step = min(episodes, max(1, _PROTOTYPE_BYTES // (4 * ways * len(shots) * dim)))
        prototypes = rows.new_empty((step, ways, len(shots), dim), dtype=torch.float32)
        for first in range(0, episodes, step):
            count = min(step, episodes - first)
            average_supports(rows, support, shot_list, prototypes, exponent, first, count)
            _score_prototypes[count * tiles, ceil_div(len(shots), tile_shots)](
                *arrays,
                *outputs,
                prototypes,
                first,
                *sizes,
                WAYS=tile_ways,
                SHOTS=tile_shots,
                TENSOR_CORES=tensor_cores,
                **tiling,
            )
    rescore(arrays, outputs, shot_list, sizes[1:], tile_rows)
    return (correct[..., 0], loss[..., 0]) if tiles == 1 else (correct.sum(2), loss.sum(2))


@triton.jit
def _locate_tile(pool, stride, query, first, episodes, ways, queries, ROWS: tl.constexpr):
    """Return the program's episode and place in the outputs, and its queries' rows and labels."""
    tiles = tl.cdiv(ways * queries, ROWS)
    episode, tile = (tl.program_id(0) // tiles + first).to(tl.int64), tl.program_id(0) % tiles
    number = tile * ROWS + tl.arange(0, ROWS)
    slot = episode * ways * queries + number
    rows, present = locate_rows(pool, stride, query + slot, number < ways * queries)
    place = episode * tiles + tile, episodes.to(tl.int64) * tiles, slot
    return episode, place, rows, present, number // queries


@triton.jit(do_not_specialize=_SIZES)
def _score_supports(
    table, stride, pool, pool_stride, dim,
    support, query,  # [episodes, ways, supports] and [episodes, ways, queries]
    correct, loss, doubts,  # [shots, episodes, tiles]
    predictions,  # [episodes, ways, queries, shots], or None
    shot_list,  # [shots]
    exponent, episodes, ways, shots, supports, queries,
    ROWS: tl.constexpr, WAYS: tl.constexpr, SHOTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Multiply by the supports, then average: products are linear, so one pass serves all shots."""
    episode, place, query_rows, present, label = _locate_tile(
        pool, pool_stride, query, 0, episodes, ways, queries, ROWS
    )
    support += episode * ways * supports
    slot = tl.arange(0, _SUPPORTS)
    support_rows, used = locate_rows(table, stride, support + slot, slot < ways * supports)
    centre, scale = table + tl.load(support) * stride, power_of_two(exponent)

    products = tl.zeros((ROWS, _SUPPORTS), tl.float32)
    gram = tl.zeros((_SUPPORTS, _SUPPORTS), tl.float32)
    squares = tl.zeros((ROWS, DEPTH // 4), tl.float32)
    for start in range(0, dim, DEPTH):
        channels = start + tl.arange(0, DEPTH)
        centred = load_centred(query_rows, present, centre, channels, dim, scale)
        others = load_centred(support_rows, used, centre, channels, dim, scale)
        products += split_product(centred, others)
        gram += split_product(others, others)
        squares += partial_squares(centred)

    length, unit = tl.sum(squares, 1), (1.0 / (scale * scale)).to(tl.float32)
    column = tl.arange(0, WAYS * SHOTS)
    in_way = used[:, None] & ((slot // supports)[:, None] == (column // SHOTS)[None, :])
    for first_shot in tl.range(0, shots, SHOTS, num_stages=1):
        k = tl.load(shot_list + tl.minimum(first_shot + column % SHOTS, shots - 1))
        member = (in_way & ((slot % supports)[:, None] < k[None, :])).to(tl.float32)
        weight = 1.0 / tl.maximum(tl.sum(member, 0, keep_dims=True), 1.0)
        sizes = tl.sum(member * _sum_members(gram, member), 0, keep_dims=True)
        scores = (sizes * weight - 2.0 * _sum_members(products, member)) * weight
        state = start_softmax(ROWS, SHOTS)
        state = add_classes(state, scores, label, 0, ways, unit, predictions is not None)
        shot = first_shot + tl.arange(0, SHOTS)
        totals = correct, loss, doubts
        store_totals(state, length, present, label, unit, totals, predictions, place, shot, shots)


@triton.jit
def _sum_members(values, member):
    """Return values @ member for a matrix of zeros and ones, from two parts that tf32 holds."""
    high = leading_bits(values)
    total = tl.dot(values - high, member, input_precision="tf32")
    return tl.dot(high, member, total, input_precision="tf32")


@triton.jit(do_not_specialize=["first", *_SIZES])
def _score_prototypes(
    table, stride, pool, pool_stride, dim, support, query, correct, loss, doubts, predictions,
    prototypes, first,  # [episodes from `first` on, ways, shots, dim]
    exponent, episodes, ways, shots, supports, queries,
    ROWS: tl.constexpr, WAYS: tl.constexpr, SHOTS: tl.constexpr, DEPTH: tl.constexpr,
    TENSOR_CORES: tl.constexpr,
):  # fmt: skip
    """Multiply by ready prototypes, a tile of classes at a time, with a running softmax."""
    episode, place, query_rows, present, label = _locate_tile(
        pool, pool_stride, query, first, episodes, ways, queries, ROWS
    )
    centre = table + tl.load(support + episode * ways * supports) * stride
    scale = power_of_two(exponent)
    unit = (1.0 / (scale * scale)).to(tl.float32)
    column = tl.arange(0, WAYS * SHOTS)
    column_shot = tl.program_id(1) * SHOTS + column % SHOTS

    state, length = start_softmax(ROWS, SHOTS), tl.zeros((ROWS,), tl.float32)
    # Beside one large class, most tiles hold only empty slots.
    for first_way in range(0, ways * tl.max(present.to(tl.int32)), WAYS):
        way = first_way + column // SHOTS
        rows = prototypes + (((episode - first) * ways + way) * shots + column_shot) * dim
        used = (way < ways) & (column_shot < shots)
        products = tl.zeros((ROWS, WAYS * SHOTS), tl.float32)
        squares = tl.zeros((ROWS, DEPTH // 4), tl.float32)
        sizes = tl.zeros((WAYS * SHOTS, DEPTH // 4), tl.float32)
        for start in range(0, dim, DEPTH):
            channels = start + tl.arange(0, DEPTH)
            centred = load_centred(query_rows, present, centre, channels, dim, scale)
            means = load_rows(rows, used, channels, dim, tl.float32)
            if TENSOR_CORES:
                products += split_product(centred, means)
            else:
                # Triton would turn `+=` into one long sum, whose error grows with the dimension.
                products -= tl.dot(centred, tl.trans(-means), input_precision="ieee")
            squares += partial_squares(centred)
            sizes += partial_squares(means)
        scores = tl.sum(sizes, 1)[None, :] - 2.0 * products
        state = add_classes(state, scores, label, first_way, ways, unit, predictions is not None)
        length = tl.sum(squares, 1)

    shot = tl.program_id(1) * SHOTS + tl.arange(0, SHOTS)
    totals = correct, loss, doubts
    store_totals(state, length, present, label, unit, totals, predictions, place, shot, shots)

"""Whole episodes: gather, average, distances and softmax. docs/kernels.md has the reasoning.

A program takes one tile of an episode's queries through every class. Rows are centred on the
episode's first support and scaled into float16's range. The score of prototype p is |p|^2 - 2 q.p.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.gpu.average import average_supports
from fastproto.kernels.gpu.rescore import GROUP, rescore
from fastproto.kernels.gpu.tiles import (
    ceil_div,
    load_centred,
    partial_squares,
    power_of_two,
    split,
    split_product,
    tile_size,
)
from fastproto.kernels.reference import Table

_SUPPORTS = tl.constexpr(64)  # in one tile, when they are multiplied before they are averaged
_PROTOTYPE_BYTES = 2**25  # of averaged prototypes at a time, so that they stay in the L2 cache


class Tiling(NamedTuple):
    average_first: bool
    rows: int  # queries in a tile
    shots: int
    ways: int
    used_ways: int  # of the `ways` columns; the rest is padding


@functools.cache
def choose_tiling(ways: int, shots: tuple[int, ...], queries: int) -> Tiling:
    rows, tile_shots = tile_size(ways * queries, 64, 128), tile_size(len(shots), 1, 16)
    fitting = min(_SUPPORTS.value // shots[-1], 128 // tile_shots)
    # Multiplying supports, not prototypes, costs more with each tile of classes and of queries.
    average_first = ways > 2 * fitting or ways * queries > 2 * rows or len(shots) > tile_shots
    if average_first:
        fitting = 64 // tile_shots
    used_ways = ceil_div(ways, ceil_div(ways, fitting))
    tile_ways = tile_size(used_ways, 16 // tile_shots, 128)
    return Tiling(average_first, rows, tile_shots, tile_ways, used_ways)


def score_episodes(
    table: Table, support: Tensor, query: Tensor, shots: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    episodes, ways, queries = query.shape
    rows, dim = table.rows, table.rows.shape[1]
    tiling = choose_tiling(ways, shots, queries)
    tiles = ceil_div(ways * queries, tiling.rows)
    shot_list = _on_device(shots, query.device)
    correct = query.new_empty((len(shots), episodes, tiles), dtype=torch.int32)
    doubts, loss = torch.empty_like(correct), torch.empty_like(correct, dtype=torch.float64)
    # Differences of two rows come to less than 2^14.
    exponent = 13 - math.frexp(table.peak)[1]

    step, prototypes = episodes, None
    if tiling.average_first:
        step = min(episodes, max(1, _PROTOTYPE_BYTES // (4 * ways * len(shots) * dim)))
        prototypes = rows.new_empty((step, ways, len(shots), dim), dtype=torch.float32)
    for first in range(0, episodes, step):
        count = min(step, episodes - first)
        if prototypes is not None:
            average_supports(rows, support, shot_list, prototypes, exponent, first, count)
        _score[count * tiles, ceil_div(len(shots), tiling.shots)](
            rows,
            rows.stride(0),
            dim,
            support,
            query,
            shot_list,
            prototypes,
            correct,
            loss,
            doubts,
            exponent,
            first,
            episodes,
            ways,
            tiling.used_ways,
            len(shots),
            shots[-1],
            queries,
            ROWS=tiling.rows,
            WAYS=tiling.ways,
            SHOTS=tiling.shots,
            DEPTH=32 if rows.dtype == torch.float64 else 64,
            num_warps=tiling.rows // 16,
            num_stages=2,
        )
    rescore(rows, support, query, shot_list, correct, loss, doubts, tiling.rows)
    return (correct[..., 0], loss[..., 0]) if tiles == 1 else (correct.sum(2), loss.sum(2))


@functools.lru_cache(maxsize=256)
def _on_device(shots: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(shots, dtype=torch.int32, device=device)


@triton.jit(
    do_not_specialize=[
        "exponent", "first", "episodes", "ways", "used_ways", "shots", "supports", "queries"
    ]
)  # fmt: skip
def _score(
    table,
    stride,
    dim,
    support,  # [episodes, ways, supports]
    query,  # [episodes, ways, queries]
    shot_list,  # [shots]
    prototypes,  # [episodes from `first` on, ways, shots, dim], or None
    correct,  # this and the next two: [shots, episodes, tiles]
    loss,
    doubts,  # a bit for each group of queries that is left to `rescore`
    exponent,
    first,
    episodes,
    ways,
    used_ways,
    shots,
    supports,
    queries,
    ROWS: tl.constexpr,
    WAYS: tl.constexpr,
    SHOTS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    tiles = tl.cdiv(ways * queries, ROWS)
    episode, tile = (tl.program_id(0) // tiles + first).to(tl.int64), tl.program_id(0) % tiles
    number = tile * ROWS + tl.arange(0, ROWS)
    present = number < ways * queries
    query_rows = table + tl.load(query + episode * ways * queries + number, present, 0) * stride
    support += episode * ways * supports
    centre = table + tl.load(support) * stride
    scale = power_of_two(exponent)
    unit = (1.0 / (scale * scale)).to(tl.float32)  # of a score, in the features' own terms

    # A tile's columns are [WAYS, SHOTS], which keeps a softmax within one thread's registers.
    column_way = tl.arange(0, WAYS * SHOTS) // SHOTS
    column_shot = tl.minimum(
        tl.program_id(1) * SHOTS + tl.arange(0, WAYS * SHOTS) % SHOTS, shots - 1
    )
    own = tl.zeros((ROWS, SHOTS), tl.float32)
    rival = tl.full((ROWS, SHOTS), 1e30, tl.float32)  # the nearest other class so far
    mass = tl.zeros((ROWS, SHOTS), tl.float32)  # of the other classes, relative to the rival
    length = tl.zeros((ROWS,), tl.float32)
    for first_way in range(0, ways, used_ways):
        here = tl.minimum(used_ways, ways - first_way)
        if prototypes is None:
            scores, length = _score_supports(
                query_rows, present, table, stride, support + first_way * supports, here, supports,
                column_way, tl.load(shot_list + column_shot), centre, dim, scale, DEPTH,
            )  # fmt: skip
        else:
            place = ((episode - first) * ways + first_way + column_way) * shots + column_shot
            scores, length = _score_prototypes(
                query_rows, present, prototypes + place * dim, column_way < here, centre, dim,
                scale, DEPTH,
            )  # fmt: skip
        scores = tl.reshape(scores, (ROWS, WAYS, SHOTS))
        way = tl.arange(0, WAYS)[None, :, None]
        is_own = (way < here) & (way == (number // queries - first_way)[:, None, None])
        is_other = (way < here) & ~is_own
        own += tl.sum(tl.where(is_own, scores, 0.0), 1)
        nearest = tl.minimum(rival, tl.min(tl.where(is_other, scores, 1e30), 1))
        gaps = tl.where(is_other, (nearest[:, None, :] - scores) * unit, -float("inf"))
        mass = mass * tl.exp((nearest - rival) * unit) + tl.sum(tl.exp(gaps), 1)
        rival = nearest

    odds = (own - rival) * unit + tl.log(mass)
    losses = tl.maximum(odds, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(odds)))
    doubtful = _in_doubt(own, rival, length[:, None], unit) | ~(tl.abs(odds) < 1e35)
    groups = tl.reshape((doubtful & present[:, None]).to(tl.int32), (ROWS // GROUP, GROUP, SHOTS))
    bits = tl.sum(tl.max(groups, 1) << tl.arange(0, ROWS // GROUP)[:, None], 0)
    deferred = (bits[None, :] >> (tl.arange(0, ROWS) // GROUP)[:, None]) & 1
    trusted = present[:, None] & (deferred == 0)

    shot = tl.program_id(1) * SHOTS + tl.arange(0, SHOTS)
    cell = (shot.to(tl.int64) * episodes + episode) * tiles + tile
    tl.store(correct + cell, tl.sum((trusted & (own < rival)).to(tl.int32), 0), shot < shots)
    tl.store(loss + cell, tl.sum(tl.where(trusted, losses, 0.0), 0).to(tl.float64), shot < shots)
    tl.store(doubts + cell, bits, shot < shots)


@triton.jit
def _in_doubt(own, rival, length, unit):
    """Return where the split products cannot vouch for a decision or a loss. `length` is |q|^2."""
    distance = tl.abs(length + tl.maximum(own, rival))
    error = (length + distance) * 2.0**-18
    # Below this size the low parts are subnormal and have lost digits.
    decided = (tl.abs(own - rival) > error) & (length + distance > 2.0**-4)
    matters = (error * unit > 1e-4) & ((rival - own - error) * unit < 20.0)
    return ~decided | ((length > 16.0 * distance) & matters)


@triton.jit
def _score_supports(
    query_rows, present, table, stride, support, ways, supports, column_way, column_k, centre, dim,
    scale, DEPTH: tl.constexpr,
):  # fmt: skip
    """Return scores [queries, columns] and |q|^2, averaging after the product, which is linear."""
    slot = tl.arange(0, _SUPPORTS)
    used = slot < ways * supports
    support_rows = table + tl.load(support + slot, used, 0) * stride
    products = tl.zeros((present.shape[0], _SUPPORTS), tl.float32)
    gram = tl.zeros((_SUPPORTS, _SUPPORTS), tl.float32)
    squares = tl.zeros((present.shape[0], DEPTH // 4), tl.float32)
    for start in range(0, dim, DEPTH):
        channels = start + tl.arange(0, DEPTH)
        queries = load_centred(query_rows, present, centre, channels, dim, scale)
        query_high, query_low = split(queries)
        high, low = split(load_centred(support_rows, used, centre, channels, dim, scale))
        products += split_product(query_high, query_low, high, low)
        gram += split_product(high, low, high, low)
        squares += partial_squares(queries)

    in_way = (slot // supports)[:, None] == column_way[None, :]
    member = (in_way & ((slot % supports)[:, None] < column_k[None, :])).to(tl.float32)
    weight = 1.0 / column_k.to(tl.float32)
    lengths = tl.sum(member * tl.dot(gram, member, input_precision="tf32x3"), 0) * weight * weight
    sums = tl.dot(products, member, input_precision="tf32x3")
    return lengths[None, :] - (2.0 * weight)[None, :] * sums, tl.sum(squares, 1)


@triton.jit
def _score_prototypes(query_rows, present, rows, used, centre, dim, scale, DEPTH: tl.constexpr):
    """Return scores [queries, columns] and |q|^2, from prototypes that are ready."""
    products = tl.zeros((present.shape[0], used.shape[0]), tl.float32)
    query_squares = tl.zeros((present.shape[0], DEPTH // 4), tl.float32)
    squares = tl.zeros((used.shape[0], DEPTH // 4), tl.float32)
    for start in range(0, dim, DEPTH):
        channels = start + tl.arange(0, DEPTH)
        queries = load_centred(query_rows, present, centre, channels, dim, scale)
        inside = used[:, None] & (channels < dim)[None, :]
        prototypes = tl.load(rows[:, None] + channels[None, :], inside, other=0.0)
        query_high, query_low = split(queries)
        high, low = split(prototypes)
        products += split_product(query_high, query_low, high, low)
        query_squares += partial_squares(queries)
        squares += partial_squares(prototypes)
    return tl.sum(squares, 1)[None, :] - 2.0 * products, tl.sum(query_squares, 1)

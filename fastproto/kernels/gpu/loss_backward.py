"""Gradients in one launch, with no atomics. For every metric, with q and p centred,

    dq_i = a_i q_i + sum_j A_ij p_j        dp_j = b_j p_j + sum_i A_ij q_i

A program takes a block of channels, and either a tile of classes or a tile of queries.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.batch import Batch
from fastproto.kernels.gpu.loss_state import (
    COSINE,
    EUCLIDEAN,
    LOGITS,
    LOSSES,
    MEAN,
    OFFSETS,
    PADDING,
    PROTOTYPES,
    SIZES,
    SQEUCLIDEAN,
    inverse_norm,
    invert_temperature,
    load_less_centre,
    product,
    read_labels,
    row_steps,
)
from fastproto.kernels.gpu.tiles import OPTIONS, ceil_div, load_rows, tile_size
from fastproto.kernels.operands import Gradients

_ROWS = 32


def backward(batch: Batch, saved: Tensor, grad: Tensor, gradients: Gradients) -> None:
    episodes, supports, queries, dim = batch.sizes
    tile_ways, depth = tile_size(batch.ways, 16, 32), 256 // saved.itemsize
    class_tiles = 0 if gradients[0] is None else ceil_div(batch.ways, tile_ways)
    query_tiles = 0 if gradients[1] is None and gradients[2] is None else ceil_div(queries, _ROWS)
    _differentiate[(episodes * (class_tiles + query_tiles) * ceil_div(dim, depth),)](
        batch.query, *row_steps(batch.query), batch.support_labels, batch.query_labels,
        batch.learned_temperature, batch.temperature, saved, grad, *gradients, dim, episodes,
        batch.ways, supports, queries, *batch.layout, MODE=batch.mode, METRIC=batch.metric,
        ROWS=_ROWS, WAYS=tile_ways, DEPTH=depth, num_stages=2, **OPTIONS,
    )  # fmt: skip


@triton.jit(do_not_specialize=SIZES + OFFSETS)
def _differentiate(
    query, episode_step, row_step, support_labels, labels, learned, temperature: tl.float64,
    saved, grad, support_grad, query_grad, temperature_grad, dim, episodes, ways, supports, queries,
    width, means_at, classes_at, queries_at, values_at, partials_at, totals_at,
    MODE: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr, WAYS: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    real: tl.constexpr = saved.dtype.element_ty
    blocks = tl.cdiv(dim, DEPTH)
    job, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    # Class tiles are the long jobs, so every episode's come first.
    episode, tile = (job % episodes).to(tl.int64), job // episodes
    class_tiles = 0 if support_grad is None else tl.cdiv(ways, WAYS)
    channels = block * DEPTH + tl.arange(0, DEPTH)
    centre, means = saved + episode * width, saved + means_at + episode * ways * width
    classes = saved + classes_at + episode * 2 * ways
    inverse_temperature = invert_temperature(learned, temperature, real)
    state = (
        saved + queries_at,
        saved + values_at,
        saved + totals_at,
        classes,
        grad,
        inverse_temperature,
    )

    if tile < class_tiles:
        if support_grad is not None:
            way = tile * WAYS + tl.arange(0, WAYS)
            if MODE == PROTOTYPES:
                given = grad + (episode * ways + way) * dim
                by_class = load_rows(given, way < ways, channels, dim, real)
            else:
                by_class, pulls = tl.zeros((WAYS, DEPTH), real), tl.zeros((ROWS, WAYS), real)
                for first in range(0, queries, ROWS):
                    number = first + tl.arange(0, ROWS)
                    label = read_labels(labels, episode, number, queries)
                    couplings, _, on_means, _ = _couplings(
                        state, episode, number, label, way, queries, ways, MODE, METRIC
                    )
                    rows = query + episode * episode_step + number.to(tl.int64) * row_step
                    centred = load_less_centre(rows, label != PADDING, centre, channels, dim)
                    by_class += product(tl.trans(couplings), centred)
                    pulls += on_means
                prototypes = load_rows(means + way * width, way < ways, channels, dim, real)
                by_class += tl.sum(pulls, 0)[:, None] * prototypes
            by_class /= tl.maximum(tl.load(classes + way, way < ways, 1.0), 1.0)[:, None]
            _spread_to_supports(
                by_class, tile, support_labels, support_grad, episode, supports, channels, dim, ROWS
            )
    elif MODE != PROTOTYPES:
        number = (tile - class_tiles) * ROWS + tl.arange(0, ROWS)
        label = read_labels(labels, episode, number, queries)
        by_query = tl.zeros((ROWS, DEPTH), real)
        pull, by_temperature = tl.zeros((ROWS,), real), tl.zeros((ROWS,), real)
        for first in range(0, ways, WAYS):
            way = first + tl.arange(0, WAYS)
            couplings, on_queries, _, on_temperature = _couplings(
                state, episode, number, label, way, queries, ways, MODE, METRIC
            )
            by_query += product(
                couplings, load_rows(means + way * width, way < ways, channels, dim, real)
            )
            pull += tl.sum(on_queries, 1)
            by_temperature += tl.sum(on_temperature, 1)
        place = episode * queries + number
        if temperature_grad is not None:
            tl.store(temperature_grad + place, by_temperature, (number < queries) & (block == 0))
        if query_grad is not None:
            if METRIC != SQEUCLIDEAN or MODE == LOGITS:  # otherwise a is zero, and q is not read
                rows = query + episode * episode_step + number.to(tl.int64) * row_step
                by_query += pull[:, None] * load_less_centre(
                    rows, label != PADDING, centre, channels, dim
                )
            inside = (number < queries)[:, None] & (channels < dim)[None, :]
            tl.store(query_grad + place[:, None] * dim + channels[None, :], by_query, inside)


@triton.jit
def _couplings(
    state, episode, number, label, way, queries, ways, MODE: tl.constexpr, METRIC: tl.constexpr
):
    """Return A, and the terms of a, of b and of the temperature's gradient: [queries, ways]."""
    per_query, all_values, totals, classes, grad, inverse_temperature = state
    per_query += episode * 3 * queries + number
    present = label != PADDING
    inside = present[:, None] & (tl.load(classes + way, way < ways, 0.0) > 0)[None, :]
    cells = (episode * queries + number)[:, None] * ways + way[None, :]
    values = tl.load(all_values + cells, inside, 0.0)
    if MODE == LOGITS:
        gradients = tl.load(grad + cells, inside, 0.0)
        distances = values + 1.0 if METRIC == COSINE else values
    else:
        if MODE == LOSSES:
            upstream = tl.load(grad + episode * queries + number, present, 0.0)[:, None]
        else:
            upstream = tl.load(grad) / tl.load(totals) if MODE == MEAN else tl.load(grad)
        distances = tl.where(
            inside, values - tl.load(per_query + queries, present, 0.0)[:, None], 0.0
        )
        probabilities = (
            tl.exp(-distances * inverse_temperature)
            / tl.load(per_query + 2 * queries, present, 1.0)[:, None]
        )
        is_own = (way[None, :] == label[:, None]).to(values.dtype)
        gradients = tl.where(inside, (probabilities - is_own) * upstream, 0.0)
    gradients *= inverse_temperature

    length = tl.load(per_query, present, 1.0)[:, None]
    if METRIC == COSINE:
        scale = inverse_norm(length)
        mean_scale = inverse_norm(tl.load(classes + ways + way, way < ways, 1.0))[None, :]
        couplings = gradients * scale * mean_scale
        on_queries = gradients * values * scale * scale
        on_means = gradients * values * mean_scale * mean_scale
    else:
        if METRIC == EUCLIDEAN:
            # A distance within rounding of zero has no direction, and gets the subgradient 0.
            rounding: tl.constexpr = 2.0**-50 if values.dtype == tl.float64 else 2.0**-21
            touching = values <= rounding * tl.sqrt(length)
            couplings = tl.where(touching, 0.0, gradients / tl.where(touching, 1.0, values))
        else:
            couplings = 2.0 * gradients
        on_queries, on_means = -couplings, -couplings
    return couplings, on_queries, on_means, gradients * inverse_temperature * distances


@triton.jit
def _spread_to_supports(
    by_class, tile, labels, output, episode, supports, channels, dim, SLOTS: tl.constexpr
):
    """Give each support of this tile's classes its row of `by_class`. Tile 0 zeroes the padding."""
    WAYS: tl.constexpr = by_class.shape[0]
    for first in range(0, supports, SLOTS):
        slot = first + tl.arange(0, SLOTS)
        label = read_labels(labels, episode, slot, supports)
        mine = (label >= tile * WAYS) & (label < tile * WAYS + WAYS)
        row = tl.where(mine, label - tile * WAYS, 0).to(tl.int32)
        rows = tl.gather(by_class, tl.broadcast_to(row[:, None], (SLOTS, by_class.shape[1])), 0)
        wanted = mine | ((label == PADDING) & (slot < supports) & (tile == 0))
        to = output + (episode * supports + slot)[:, None] * dim + channels[None, :]
        tl.store(
            to, tl.where(mine[:, None], rows, 0.0), wanted[:, None] & (channels < dim)[None, :]
        )

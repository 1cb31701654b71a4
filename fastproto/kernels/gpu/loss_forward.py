"""Prototypes, logits and losses in two launches. Labels are compared, never used as addresses."""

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
    SIZES,
    SQEUCLIDEAN,
    inverse_norm,
    invert_temperature,
    load_less_centre,
    product,
    read_labels,
    row_steps,
)
from fastproto.kernels.gpu.tiles import (
    OPTIONS,
    ceil_div,
    leading_bits,
    load_rows,
    partial_squares,
    tile_size,
)

# `debug` keeps device_assert; it would also check every integer operation for overflow.
_ASSERTING = {**OPTIONS, "debug": True, "sanitize_overflow": False}


def forward(batch: Batch, saved: Tensor, output: Tensor, accuracy: Tensor | None) -> None:
    episodes, supports, queries, dim = batch.sizes
    at, ways, query = batch.layout, batch.ways, batch.query
    tile_ways, depth = tile_size(ways, 16, 32), 256 // saved.itemsize
    _average_classes[episodes * ceil_div(ways, tile_ways), ceil_div(dim, depth)](
        batch.support, *row_steps(batch.support), batch.support_labels, saved,
        output if query is None else None, dim, ways, supports, at.width, at.means, at.classes,
        at.totals, CENTRED=query is not None and batch.metric != COSINE.value, WAYS=tile_ways,
        SLOTS=32, DEPTH=depth, num_stages=2, **_ASSERTING,
    )  # fmt: skip
    if query is None:
        return
    # Small tiles give a lone episode more multiprocessors.
    rows = 32 if episodes * queries >= 8192 else 16
    _score_queries[(episodes * ceil_div(queries, rows),)](
        query, *row_steps(query), batch.query_labels, batch.learned_temperature, batch.temperature,
        saved, output, accuracy, dim, episodes, ways, queries, *at, MODE=batch.mode,
        METRIC=batch.metric, ROWS=rows, WAYS=tile_ways, DEPTH=1024 // rows,
        num_stages=3, **_ASSERTING,
    )  # fmt: skip


@triton.jit(do_not_specialize=SIZES + OFFSETS)
def _average_classes(
    support, episode_step, row_step, labels, saved, output, dim, ways, supports,
    width, means_at, classes_at, totals_at,
    CENTRED: tl.constexpr, WAYS: tl.constexpr, SLOTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    real: tl.constexpr = saved.dtype.element_ty
    tiles = tl.cdiv(ways, WAYS)
    episode, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    way = tile * WAYS + tl.arange(0, WAYS)
    channels = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    support += episode * episode_step
    centre = tl.zeros((DEPTH,), real)
    if CENTRED:
        centre = _find_centre(support, row_step, labels, episode, supports, channels, dim, real)

    sums, counts = tl.zeros((WAYS, DEPTH), real), tl.zeros((WAYS, SLOTS), real)
    strays = tl.zeros((SLOTS,), tl.int1)
    for first in range(0, supports, SLOTS):
        slot = first + tl.arange(0, SLOTS)
        label = read_labels(labels, episode, slot, supports)
        strays |= (label != PADDING) & ((label < 0) | (label >= ways))
        mine = (label >= tile * WAYS) & (label < tile * WAYS + WAYS)
        rows = load_rows(support + slot.to(tl.int64) * row_step, mine, channels, dim, real)
        member = (way[:, None] == label[None, :]).to(real)
        sums += _sum_by_class(member, rows - centre[None, :])
        counts += member
    tl.device_assert(tl.sum(strays.to(tl.int32)) == 0, "support_labels is outside 0..ways-1")

    count = tl.sum(counts, 1)
    divisor = tl.broadcast_to(tl.maximum(count, 1.0)[:, None], sums.shape)
    means = sums / divisor if real == tl.float64 else tl.div_rn(sums, divisor)  # `/` is 2 ulp off
    place = (episode * ways + way)[:, None]
    inside = (way < ways)[:, None] & (channels < dim)[None, :]
    if output is None:
        tl.store(saved + means_at + place * width + channels[None, :], means, inside)
        tl.store(saved + episode * width + channels, centre, (channels < dim) & (tile == 0))
    else:
        tl.store(output + place * dim + channels[None, :], means, inside)
    if tl.program_id(1) == 0:
        tl.store(saved + classes_at + episode * 2 * ways + way, count, way < ways)
        tl.store(saved + totals_at + 1, 0.0, tl.program_id(0) == 0)


@triton.jit
def _sum_by_class(member, rows):
    """Return member @ rows from every bit of the rows, so that a lone support is its own mean."""
    if rows.dtype == tl.float64:
        sums = product(member, rows)
    else:
        high = leading_bits(rows)
        middle = leading_bits(rows - high)
        sums = tl.dot(member, rows - high - middle, input_precision="tf32")
        sums = tl.dot(member, middle, sums, input_precision="tf32")
        sums = tl.dot(member, high, sums, input_precision="tf32")
    return sums


@triton.jit
def _find_centre(support, row_step, labels, episode, supports, channels, dim, real: tl.constexpr):
    """Return the median of three means of five supports: near the mean, safe from an outlier."""
    pick, picks = tl.arange(0, 16), tl.minimum(supports, 15)
    slot = tl.where(pick < picks, pick.to(tl.int64) * supports // picks, supports)
    taken = read_labels(labels, episode, slot, supports) != PADDING
    rows = load_rows(support + slot * row_step, taken, channels, dim, real)
    group, count = (tl.cumsum(taken.to(tl.int32), 0) - 1)[:, None] % 3, tl.sum(taken.to(tl.int32))
    a = tl.sum(tl.where(group == 0, rows, 0.0), 0) / tl.maximum((count + 2) // 3, 1)
    b = tl.sum(tl.where(group == 1, rows, 0.0), 0) / tl.maximum((count + 1) // 3, 1)
    c = tl.sum(tl.where(group == 2, rows, 0.0), 0) / tl.maximum(count // 3, 1)
    return tl.where(count < 3, a, tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c)))


@triton.jit(do_not_specialize=SIZES + OFFSETS)
def _score_queries(
    query, episode_step, row_step, labels, learned, temperature: tl.float64, saved, output,
    accuracy, dim, episodes, ways, queries,
    width, means_at, classes_at, queries_at, values_at, partials_at, totals_at,
    MODE: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr, WAYS: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    real: tl.constexpr = saved.dtype.element_ty
    tiles = tl.cdiv(queries, ROWS)
    episode, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    number = tile * ROWS + tl.arange(0, ROWS)
    label = read_labels(labels, episode, number, queries)
    present = label != PADDING
    rows = query + episode * episode_step + number.to(tl.int64) * row_step
    centre, classes = saved + episode * width, saved + classes_at + episode * 2 * ways
    inverse_temperature = invert_temperature(learned, temperature, real)
    tl.device_assert(inverse_temperature > 0, "temperature must be positive")

    length, shift = tl.zeros((ROWS,), real), tl.zeros((ROWS,), real)
    own, mass = tl.zeros((ROWS,), real), tl.zeros((ROWS,), real)
    nearest, prediction = tl.full((ROWS,), float("inf"), real), tl.zeros((ROWS,), tl.int32)
    known, supported = tl.zeros((ROWS,), tl.int32), 0
    for first_way in range(0, ways, WAYS):
        way = first_way + tl.arange(0, WAYS)
        exists = tl.load(classes + way, way < ways, 0.0) > 0
        means = saved + means_at + (episode * ways + first_way) * width
        products, length, sizes = _multiply(rows, present, centre, means, exists, width, dim, DEPTH)
        tl.store(classes + ways + way, sizes, (way < ways) & (tile == 0))
        if METRIC == COSINE:
            values = -products * inverse_norm(length)[:, None] * inverse_norm(sizes)[None, :]
        else:
            scores = sizes[None, :] - 2.0 * products
            # The expanded form loses the digits of a distance that is small beside the lengths.
            close = 32.0 * (length[:, None] + scores) < length[:, None] + sizes[None, :]
            close = (close & present[:, None] & exists[None, :]).to(tl.int32)
            if METRIC == SQEUCLIDEAN and MODE != LOGITS:  # a softmax does not see |q|^2
                shift = tl.where(first_way == 0, tl.where(tl.max(close, 1) > 0, 0.0, length), shift)
            values = scores + (length - shift)[:, None]
            values = _remeasure(values, close, shift, rows, centre, means, width, dim, DEPTH)
            if METRIC == EUCLIDEAN:
                values = tl.sqrt(values)
        values = tl.where(exists[None, :], values, float("inf"))
        cells = (episode * queries + number)[:, None] * ways + way[None, :]
        inside = present[:, None] & (way < ways)[None, :]
        tl.store(saved + values_at + cells, values, inside)
        if MODE == LOGITS:
            tl.store(
                output + cells,
                -(values + 1.0 if METRIC == COSINE else values) * inverse_temperature,
                inside,
            )
        else:
            is_own = (way[None, :] == label[:, None]) & exists[None, :]
            own += tl.sum(tl.where(is_own, values, 0.0), 1)
            known += tl.sum(is_own.to(tl.int32), 1)
            supported += tl.sum(exists.to(tl.int32))
            least = tl.min(values, 1)
            first_least = tl.min(tl.where(values == least[:, None], way[None, :], ways), 1)
            prediction = tl.where(least < nearest, first_least, prediction)
            least = tl.minimum(least, nearest)
            weights = tl.where(
                exists[None, :], tl.exp((least[:, None] - values) * inverse_temperature), 0.0
            )
            mass *= tl.where(least == nearest, 1.0, tl.exp((least - nearest) * inverse_temperature))
            mass += tl.sum(weights, 1)
            nearest = least

    per_query = saved + queries_at + episode * 3 * queries + number
    tl.store(per_query, length, present)
    if MODE != LOGITS:
        counted = tl.sum(present.to(tl.int32))
        tl.device_assert(
            tl.sum(known) == counted, "query_labels holds a label which no support has"
        )
        tl.device_assert((supported > 1) | (counted == 0), "support_labels holds one class")
        tl.store(per_query + queries, nearest, present)
        tl.store(per_query + 2 * queries, mass, present)
        losses = tl.where(present, (own - nearest) * inverse_temperature + tl.log(mass), 0.0)
        if MODE == LOSSES:
            tl.store(output + episode * queries + number, losses, number < queries)
        correct = tl.sum((prediction == label).to(tl.int32))
        _reduce(
            saved + partials_at,
            saved + totals_at,
            tl.sum(losses),
            correct,
            counted,
            output,
            accuracy,
            MODE,
        )


@triton.jit
def _multiply(rows, present, centre, means, exists, width, dim, DEPTH: tl.constexpr):
    """Return q.p [queries, ways], |q|^2 and |p|^2."""
    real: tl.constexpr = means.dtype.element_ty
    ROWS: tl.constexpr = present.shape[0]
    WAYS: tl.constexpr = exists.shape[0]
    products = tl.zeros((ROWS, WAYS), real)
    lengths, sizes = tl.zeros((ROWS, DEPTH // 4), real), tl.zeros((WAYS, DEPTH // 4), real)
    for start in range(0, dim, DEPTH):
        channels = start + tl.arange(0, DEPTH)
        centred = load_less_centre(rows, present, centre, channels, dim)
        prototypes = load_rows(means + tl.arange(0, WAYS) * width, exists, channels, dim, real)
        products += product(centred, tl.trans(prototypes))
        lengths += partial_squares(centred)
        sizes += partial_squares(prototypes)
    return products, tl.sum(lengths, 1), tl.sum(sizes, 1)


@triton.jit
def _remeasure(values, close, shift, rows, centre, means, width, dim, DEPTH: tl.constexpr):
    """Replace the `close` values by direct differences, one class of each query at a time."""
    WAYS: tl.constexpr = values.shape[1]
    column = tl.arange(0, WAYS)[None, :]
    while tl.max(close) > 0:
        way = tl.min(tl.where(close > 0, column, WAYS), 1)
        squares = tl.zeros((values.shape[0], DEPTH // 4), values.dtype)
        for start in range(0, dim, DEPTH):
            channels = start + tl.arange(0, DEPTH)
            centred = load_less_centre(rows, way < WAYS, centre, channels, dim)
            mean = load_rows(means + way * width, way < WAYS, channels, dim, values.dtype)
            squares += partial_squares(centred - mean)
        values = tl.where(column == way[:, None], (tl.sum(squares, 1) - shift)[:, None], values)
        close = tl.where(column == way[:, None], 0, close)
    return values


@triton.jit
def _reduce(partials, totals, loss, correct, counted, output, accuracy, MODE: tl.constexpr):
    """Have the last program to finish add up every program's sums, in a fixed order."""
    programs = tl.num_programs(0)
    mine = partials + tl.program_id(0)
    tl.store(mine, loss)
    tl.store(mine + programs, correct)
    tl.store(mine + 2 * programs, counted)
    tl.debug_barrier()
    ticket = (totals + 1).to(tl.pointer_type(tl.int32), bitcast=True)
    if tl.atomic_add(ticket, 1, sem="acq_rel") == programs - 1:
        sums = tl.zeros((4, 256), tl.float64)
        part = tl.arange(0, 4)
        for first in range(0, programs, 256):
            at = first + tl.arange(0, 256)[None, :]
            cells = partials + part[:, None] * programs + at
            inside = (part < 3)[:, None] & (at < programs)
            sums += tl.load(cells, inside, 0.0, cache_modifier=".cg").to(tl.float64)
        total = tl.sum(sums, 1)
        divisor = tl.maximum(tl.sum(tl.where(part == 2, total, 0.0)), 1.0)
        tl.store(totals, divisor)
        if MODE != LOSSES:
            summed = tl.sum(tl.where(part == 0, total, 0.0))
            tl.store(output, summed / divisor if MODE == MEAN else summed)
        if accuracy is not None:
            tl.store(accuracy, tl.sum(tl.where(part == 1, total, 0.0)) / divisor)

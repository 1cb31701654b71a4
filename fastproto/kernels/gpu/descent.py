"""SGD on linear heads, a program for each episode. `reference_descent` is the specification.

Small heads stay in registers for the whole run. Larger ones pass through the cache in tiles.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels import reference_descent
from fastproto.kernels.gpu.tiles import OPTIONS, tile_size
from fastproto.kernels.reference_descent import Descent

_BATCH = tl.constexpr(reference_descent.BATCH)
_REGISTER_WEIGHTS = 4096  # the most that stay in registers
_TILE_WEIGHTS = 2048


def train_heads(
    features: Tensor, labels: Tensor, weights: Tensor, order: Tensor, descent: Descent
) -> None:
    episodes, rows, dim = features.shape
    ways = weights.shape[1]
    tile_ways, depth = tile_size(ways, 8, 2**30), tile_size(dim, 32, 2**30)
    options = {"COSINE": descent.cosine_scale != 0, "WAYS": tile_ways, **OPTIONS}
    if tile_ways * depth <= _REGISTER_WEIGHTS:
        _train_in_registers[(episodes,)](
            features, labels, weights, order, len(order), rows, dim, ways, *descent,
            DEPTH=depth, num_warps=tile_size(tile_ways * depth // 256, 1, 16), **options,
        )  # fmt: skip
        return
    by_channel = weights.mT.contiguous()  # a tile is then a few whole rows
    velocities = torch.zeros_like(by_channel)
    # At many ways an epoch takes a good part of a second, and Ctrl-C waits for a launch to end.
    for epoch in range(len(order)):
        _train_in_tiles[(episodes,)](
            features, labels, by_channel, velocities, order, epoch, rows, dim, ways, *descent,
            DEPTH=max(1, _TILE_WEIGHTS // tile_ways), num_warps=16, num_stages=1, **options,
        )  # fmt: skip
    weights.copy_(by_channel.mT)


@triton.jit
def _logit_gradients(logits, way, ways, label, count):
    """Return the gradient of the mean cross-entropy of `count` rows. Axis 0 is the ways."""
    logits = tl.where(way < ways, logits, -float("inf"))
    odds = tl.exp(logits - tl.max(logits, 0, keep_dims=True))
    return (odds / tl.sum(odds, 0, keep_dims=True) - (way == label).to(tl.float32)) / count


@triton.jit
def _step(values, velocities, gradients, is_first, sgd):
    """Return the values and velocities after a step of torch.optim.SGD."""
    rate, momentum, dampening, decay = sgd
    intake = tl.where(is_first, 1.0, 1.0 - dampening)
    velocities = momentum * velocities + intake * (gradients + decay * values)
    return values - rate * velocities, velocities


@triton.jit(do_not_specialize=["epochs", "rows", "dim", "ways"])
def _train_in_registers(
    features, labels, weights, order, epochs, rows, dim, ways, rate, momentum, dampening, decay,
    cosine_scale, COSINE: tl.constexpr, WAYS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    episode, sgd = tl.program_id(0).to(tl.int64), (rate, momentum, dampening, decay)
    way, channel = tl.arange(0, WAYS)[:, None], tl.arange(0, DEPTH)[None, :]
    features += episode * rows * dim
    weights += (episode * ways + way) * (dim + 1)
    inside = (way < ways) & (channel < dim)
    vectors = tl.load(weights + channel, inside, 0.0)
    lengths = tl.load(weights + dim, way < ways, 0.0)
    velocities, length_velocities = tl.zeros_like(vectors), tl.zeros_like(lengths)
    steps = tl.cdiv(rows, _BATCH)

    for step in range(epochs * steps):
        first = step % steps * _BATCH
        count = tl.minimum(_BATCH, rows - first)
        scales = 1.0
        if COSINE:
            norms = tl.where(way < ways, tl.sqrt(tl.sum(vectors * vectors, 1, keep_dims=True)), 1.0)
            scales = cosine_scale * lengths / norms
        gradients, along = tl.zeros_like(vectors), tl.zeros_like(lengths)
        for i in range(count):
            index = tl.load(order + step // steps * rows + first + i)
            row = tl.load(features + index * dim + channel, channel < dim, 0.0)
            label = tl.load(labels + episode * rows + index)
            products = tl.sum(vectors * row, 1, keep_dims=True)
            by_logit = _logit_gradients(scales * products, way, ways, label, count)
            gradients += scales * by_logit * row
            along += by_logit * products
        if COSINE:
            gradients -= scales * along / (norms * norms) * vectors
            lengths, length_velocities = _step(
                lengths, length_velocities, cosine_scale * along / norms, step == 0, sgd
            )
        vectors, velocities = _step(vectors, velocities, gradients, step == 0, sgd)

    tl.store(weights + channel, vectors, inside)
    tl.store(weights + dim, lengths, way < ways)


@triton.jit(do_not_specialize=["epoch", "rows", "dim", "ways"])
def _train_in_tiles(
    features, labels,
    weights, velocities,  # [episodes, dim + 1, ways]
    order, epoch, rows, dim, ways, rate, momentum, dampening, decay, cosine_scale,
    COSINE: tl.constexpr, WAYS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Train for one epoch. Blocks are [ways, channels, rows of the batch]."""
    episode, sgd = tl.program_id(0).to(tl.int64), (rate, momentum, dampening, decay)
    way, channel = tl.arange(0, WAYS)[:, None, None], tl.arange(0, DEPTH)[None, :, None]
    slot = tl.arange(0, _BATCH)[None, None, :]
    weights += episode * (dim + 1) * ways + way
    velocities += episode * (dim + 1) * ways + way

    for first in range(0, rows, _BATCH):
        count, is_first = tl.minimum(_BATCH, rows - first), (epoch == 0) & (first == 0)
        index = episode * rows + tl.load(order + epoch * rows + first + slot, slot < count, 0)
        batch = features + index * dim

        partials = tl.zeros((WAYS, DEPTH, _BATCH), tl.float32)
        squares = tl.zeros((WAYS, DEPTH, 1), tl.float32)
        for start in range(0, dim, DEPTH):
            at = start + channel
            vectors = tl.load(weights + at * ways, (way < ways) & (at < dim), 0.0)
            partials += vectors * tl.load(batch + at, at < dim, 0.0)
            squares += vectors * vectors
        products = tl.sum(partials, 1, keep_dims=True)

        scales, shrink = 1.0, 0.0
        if COSINE:
            lengths = tl.load(weights + dim * ways, way < ways, 0.0)
            length_velocities = tl.load(velocities + dim * ways, way < ways, 0.0)
            norms = tl.where(way < ways, tl.sqrt(tl.sum(squares, 1, keep_dims=True)), 1.0)
            scales = cosine_scale * lengths / norms
        by_logit = _logit_gradients(scales * products, way, ways, tl.load(labels + index), count)
        by_logit = tl.where(slot < count, by_logit, 0.0)
        tl.debug_barrier()  # every thread has read the weights before any writes them
        if COSINE:
            along = tl.sum(by_logit * products, 2, keep_dims=True)
            shrink = scales * along / (norms * norms)
            lengths, length_velocities = _step(
                lengths, length_velocities, cosine_scale * along / norms, is_first, sgd
            )
            tl.store(weights + dim * ways, lengths, way < ways)
            tl.store(velocities + dim * ways, length_velocities, way < ways)

        for start in range(0, dim, DEPTH):
            at = start + channel
            inside = (way < ways) & (at < dim)
            vectors = tl.load(weights + at * ways, inside, 0.0)
            terms = scales * by_logit * tl.load(batch + at, at < dim, 0.0)
            gradients = tl.sum(terms, 2, keep_dims=True) - shrink * vectors
            vectors, moving = _step(
                vectors, tl.load(velocities + at * ways, inside, 0.0), gradients, is_first, sgd
            )
            tl.store(weights + at * ways, vectors, inside)
            tl.store(velocities + at * ways, moving, inside)
        tl.debug_barrier()  # and has written them before the next step reads

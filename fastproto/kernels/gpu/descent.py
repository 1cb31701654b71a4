"""SGD on linear heads: a program keeps one episode's weights in registers for the whole run."""

import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels import reference_descent
from fastproto.kernels.gpu.tiles import tile_size
from fastproto.kernels.reference_descent import Descent

_BATCH = tl.constexpr(reference_descent.BATCH)
_MOST_WEIGHTS = 4096


def train_heads(
    features: Tensor, labels: Tensor, weights: Tensor, order: Tensor, descent: Descent
) -> None:
    episodes, rows, dim = features.shape
    ways = weights.shape[1]
    tile_ways, depth = tile_size(ways, 8, 2**30), tile_size(dim, 32, 2**30)
    if tile_ways * depth > _MOST_WEIGHTS:
        # Too many for registers, and then a batched product has enough work to cover its launch.
        reference_descent.train_heads(features, labels, weights, order, descent)
        return
    _train[(episodes,)](
        features, labels, weights, order, len(order), rows, dim, ways, *descent,
        COSINE=descent.cosine_scale != 0, WAYS=tile_ways, DEPTH=depth,
        num_warps=tile_size(tile_ways * depth // 256, 1, 16),
    )  # fmt: skip


@triton.jit(do_not_specialize=["epochs", "rows", "dim", "ways"])
def _train(
    features, labels, weights, order, epochs, rows, dim, ways, rate, momentum, dampening, decay,
    cosine_scale, COSINE: tl.constexpr, WAYS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    episode = tl.program_id(0).to(tl.int64)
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
        pushes, along = decay * vectors, tl.zeros_like(lengths)
        for i in range(count):
            number = tl.load(order + step // steps * rows + first + i)
            row = tl.load(features + number * dim + channel, channel < dim, 0.0)
            products = tl.sum(vectors * row, 1, keep_dims=True)
            logits = tl.where(way < ways, scales * products, -float("inf"))
            shares = tl.exp(logits - tl.max(logits, 0, keep_dims=True))
            shares /= tl.sum(shares, 0, keep_dims=True)
            is_own = (way == tl.load(labels + episode * rows + number)).to(tl.float32)
            slopes = (shares - is_own) / count
            pushes += scales * slopes * row
            along += slopes * products
        intake = tl.where(step == 0, 1.0, 1.0 - dampening)
        if COSINE:
            pushes -= scales * along / (norms * norms) * vectors
            length_pushes = cosine_scale * along / norms + decay * lengths
            length_velocities = momentum * length_velocities + intake * length_pushes
            lengths -= rate * length_velocities
        velocities = momentum * velocities + intake * pushes
        vectors -= rate * velocities

    tl.store(weights + channel, vectors, inside)
    tl.store(weights + dim, lengths, way < ways)

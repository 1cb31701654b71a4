"""Prototypes for episodes with too many supports to multiply one by one."""

import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.gpu.tiles import (
    OPTIONS,
    ceil_div,
    load_centred,
    locate_rows,
    power_of_two,
    tile_size,
)


def average_supports(
    rows: Tensor,
    support: Tensor,
    shot_list: Tensor,
    prototypes: Tensor,
    exponent: int,
    first: int,
    count: int,
) -> None:
    """Fill `prototypes` [count, ways, shots, D], centred and scaled, for episodes from `first`."""
    _, ways, shots, dim = prototypes.shape
    depth = tile_size(dim, 64, 256)
    _average[count * ways, ceil_div(dim, depth)](
        rows,
        rows.stride(0),
        dim,
        support,
        shot_list,
        prototypes,
        exponent,
        first,
        ways,
        shots,
        support.shape[2],
        SLOTS=4,
        DEPTH=depth,
        num_warps=max(1, depth // 128),
        **OPTIONS,
    )


@triton.jit(do_not_specialize=["exponent", "first", "ways", "shots", "supports"])
def _average(
    table,
    stride,
    dim,
    support,
    shot_list,
    prototypes,
    exponent,
    first,
    ways,
    shots,
    supports,
    SLOTS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    stream = tl.program_id(0).to(tl.int64)  # one way of one episode
    support += first.to(tl.int64) * ways * supports
    centre = table + tl.load(support + stream // ways * ways * supports) * stride
    channels = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    scale = power_of_two(exponent)
    total = tl.zeros((DEPTH,), tl.float32)
    summed, count = 0, 0
    for shot in range(shots):
        k = tl.load(shot_list + shot)
        for start in range(summed, k, SLOTS):
            slot = start + tl.arange(0, SLOTS)
            rows, held = locate_rows(table, stride, support + stream * supports + slot, slot < k)
            centred = load_centred(rows, held, centre, channels, dim, scale)
            total += tl.sum(tl.where(held[:, None], centred, 0.0), 0)
            count += tl.sum(held.to(tl.int32))
        prototype = prototypes + (stream * shots + shot) * dim
        tl.store(prototype + channels, total / count, channels < dim)
        summed = k

"""A hash of each row, in one pass over it. `Backend.hash_rows` is the specification."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.gpu.sample import random_word
from fastproto.kernels.gpu.tiles import OPTIONS, ceil_div, load_rows

_ROWS = 16


def hash_rows(rows: Tensor) -> Tensor:
    count, dim = rows.shape
    hashes = rows.new_empty(count, dtype=torch.int64)
    if count:
        rows = rows if rows.stride(1) == 1 else rows.contiguous()
        _hash_rows[(ceil_div(count, _ROWS),)](
            rows, rows.stride(0), dim, hashes, count, ROWS=_ROWS, DEPTH=128, **OPTIONS
        )
    return hashes


@triton.jit(do_not_specialize=["count"])
def _hash_rows(table, stride, dim, hashes, count, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    sums = tl.zeros((ROWS, DEPTH), tl.uint64)
    for start in range(0, dim, DEPTH):
        channels = start + tl.arange(0, DEPTH)
        values = load_rows(table + row * stride, row < count, channels, dim, tl.float32)
        bits = values.to(tl.uint32, bitcast=True).to(tl.uint64)
        sums += bits * (random_word(0, channels) >> 33)[None, :]
    tl.store(hashes + row, random_word(0, tl.sum(sums, 1)).to(tl.int64, bitcast=True), row < count)

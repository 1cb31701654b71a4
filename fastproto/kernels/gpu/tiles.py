"""What the kernels share: tile sizes, loading centred rows, and products with float32's digits."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

# Every launch passes these. The kernels count on fused multiply-adds, which Triton 3.10 turns off.
OPTIONS = {"enable_fp_fusion": True}


def ceil_div(count: int, step: int) -> int:
    # triton.cdiv goes through the constexpr machinery, which costs microseconds a call.
    return -(-count // step)


def tile_size(count: int, smallest: int, largest: int) -> int:
    """Return the power of two that holds `count`, kept within the given powers of two."""
    return min(max(1 << (count - 1).bit_length(), smallest), largest)


@functools.lru_cache(maxsize=256)
def shots_on(shots: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(shots, dtype=torch.int32, device=device)


@triton.jit
def power_of_two(exponent):
    return ((exponent.to(tl.int64) + 1023) << 52).to(tl.float64, bitcast=True)


@triton.jit
def locate_rows(table, stride, indices, wanted):
    """Return a pointer to each row whose index is at `indices`, and which of them are there."""
    index = tl.load(indices, wanted, -1)
    return table + tl.maximum(index, 0) * stride, index >= 0


@triton.jit
def load_rows(rows, present, channels, dim, dtype: tl.constexpr):
    """Return [rows, channels] from a pointer to each row, with zeros for what is not there."""
    inside = present[:, None] & (channels < dim)[None, :]
    values = tl.load(rows[:, None] + channels[None, :], inside, other=0.0)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values.to(dtype)


@triton.jit
def load_centred(rows, present, centre, channels, dim, scale):
    """Return (rows - centre) * scale as float32 [rows, channels]. Absent rows read as zeros."""
    wide: tl.constexpr = tl.float64 if centre.dtype.element_ty == tl.float64 else tl.float32
    origin = tl.load(centre + channels, channels < dim, other=0.0).to(wide) * scale.to(wide)
    # The scale is a power of two, so this is one multiply-add with one rounding.
    values = load_rows(rows, present, channels, dim, wide) * scale.to(wide) - origin[None, :]
    return values.to(tl.float32)


@triton.jit
def split(values):
    """Return float16 parts whose sum has 22 of the 24 bits of `values`, which are below 2^15."""
    high = values.to(tl.float16)
    return high, (values - high.to(tl.float32)).to(tl.float16)


@triton.jit
def split_product(a, b):
    """Return a @ b.T with float32's digits, from three products of float16 parts.

    Tensor cores truncate as they accumulate. So the small terms come first, and the caller adds
    each result to its own total, where the error would otherwise grow with the dimension.
    """
    a_high, a_low = split(a)
    b_high, b_low = split(b)
    total = tl.dot(a_low, tl.trans(b_high))
    total = tl.dot(a_high, tl.trans(b_low), total)
    return tl.dot(a_high, tl.trans(b_high), total)


@triton.jit
def leading_bits(values):
    """Return the first 11 bits of float32 `values`, which a tf32 product takes without rounding."""
    return (values.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)


@triton.jit
def partial_squares(values):
    """Return sums of four adjacent squares, which stay within a thread until the loop ends."""
    return tl.sum(tl.reshape(values * values, (values.shape[0], values.shape[1] // 4, 4)), 2)

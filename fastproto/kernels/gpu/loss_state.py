"""What the loss's forward and backward kernels share. `batch.Layout` describes the saved state."""

import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels import batch
from fastproto.kernels.gpu.tiles import load_rows

PADDING = tl.constexpr(batch.PADDING)
PROTOTYPES, LOGITS = tl.constexpr(batch.PROTOTYPES), tl.constexpr(batch.LOGITS)
LOSSES, MEAN = tl.constexpr(batch.LOSSES), tl.constexpr(batch.MEAN)
SQEUCLIDEAN, EUCLIDEAN = tl.constexpr(batch.SQEUCLIDEAN), tl.constexpr(batch.EUCLIDEAN)
COSINE, _SMALLEST_NORM = tl.constexpr(batch.COSINE), tl.constexpr(batch.SMALLEST_NORM)
# Sizes that change from batch to batch, and must not cost a compilation.
SIZES = ["episodes", "ways", "supports", "queries"]
OFFSETS = ["classes_at", "queries_at", "values_at", "partials_at", "totals_at"]


def row_steps(rows: Tensor | None) -> tuple[int, int]:
    """Return the elements between episodes and between rows."""
    if rows is None:
        return 0, 0
    strides = rows.stride()
    return strides[0] if len(strides) == 3 else 0, strides[-2]


@triton.jit
def product(a, b):
    """Return a @ b with all the digits of its type; three tf32 products make up float32's."""
    if a.dtype == tl.float64:
        result = tl.dot(a, b, input_precision="ieee", out_dtype=tl.float64)
    else:
        result = tl.dot(a, b, input_precision="tf32x3")
    return result


@triton.jit
def inverse_norm(squared):
    return 1.0 / tl.maximum(tl.sqrt(squared), _SMALLEST_NORM)


@triton.jit
def invert_temperature(learned, temperature, real: tl.constexpr):
    """Return 1 / temperature."""
    given = tl.full((), temperature, tl.float64) if learned is None else tl.load(learned)
    return (1.0 / given.to(tl.float64)).to(real)


@triton.jit
def read_labels(labels, episode, number, count):
    """Return the labels of rows `number` of `count`: padding past the end, and 0 if none."""
    if labels is None:
        label = tl.where(number < count, 0, PADDING)
    else:
        label = tl.load(labels + episode * count + number, number < count, PADDING)
    return label


@triton.jit
def load_less_centre(rows, present, centre, channels, dim):
    origin = tl.load(centre + channels, channels < dim, other=0.0)
    values = load_rows(rows, present, channels, dim, origin.dtype)
    return tl.where(present[:, None], values - origin[None, :], 0.0)

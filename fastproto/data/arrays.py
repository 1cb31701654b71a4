"""Users' arrays, from any library, as tensors that the kernels can read."""

import functools
import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fastproto.kernels import Table, backend_for
from fastproto.utils.checks import first_few, require_memory
from fastproto.utils.memory import chunk_length


class SupportsArray(Protocol):
    """An array of NumPy, torch, CuPy or JAX, or a table or column of pandas, polars or Arrow."""

    @property
    def shape(self) -> tuple[int, ...]: ...


Array = SupportsArray | Sequence[Any]  # numbers, in an array or in nested lists
Labels = SupportsArray | Sequence[Hashable]  # an integer or a string a row; so are groups and ids
ClassEmbeddings = Mapping[Any, Array]  # {label: [D]}

FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
# float64 can square and sum differences of numbers in this range.
_SMALLEST_PEAK, _LARGEST_PEAK = 1e-130, 1e130


def as_tensor(values: Any, name: str) -> Tensor:
    """Return a dense tensor of real numbers, which shares the caller's memory where it can."""
    if isinstance(values, Tensor):
        tensor = values.detach()
    elif hasattr(values, "__cuda_array_interface__"):
        tensor = torch.from_dlpack(values.copy() if min(values.strides, default=0) < 0 else values)
    elif isinstance(values, Sequence) and values and isinstance(values[0], Tensor):
        parts = [as_tensor(part, name) for part in values]
        if len({part.shape for part in parts}) > 1:
            raise ValueError(f"{name} holds tensors of different shapes")
        tensor = torch.stack(parts)
    else:
        tensor = _from_numpy(values, name)
    if tensor.layout != torch.strided or tensor.is_complex() or tensor.is_quantized:
        raise TypeError(f"{name} must be dense real numbers, not {tensor.layout} {tensor.dtype}")
    return tensor.resolve_neg()


def _from_numpy(values: Any, name: str) -> Tensor:
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries; fill them or drop their rows")
    try:
        array = np.asarray(values)
        if array.dtype == object and array.size and array.ndim:  # such as a column of vectors
            array = np.array([as_numpy(item) for item in array.tolist()])
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        given = array.dtype if array.ndim else type(values).__name__
        raise TypeError(f"{name} must be a dense array of floats or integers, not {given}")
    regular = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
    if not (regular and array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore"):  # torch's warning about writes; there are none
        return torch.from_numpy(array)


def as_numpy(values: Any) -> np.ndarray:
    """Return an array of labels or indices on the host."""
    if isinstance(values, Tensor) or hasattr(values, "__cuda_array_interface__"):
        tensor = as_tensor(values, "an array of labels or indices").cpu()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    return np.asarray(values)


def squeezed(rows: Tensor) -> Tensor:
    """Return [n, 1, D] or [n, D, 1, 1], as networks give them, as [n, D]; others as they are."""
    return rows.flatten(1) if rows.ndim > 2 and sum(n != 1 for n in rows.shape[1:]) < 2 else rows


def join_rows(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate blocks of rows in a type that holds each of them exactly."""
    if len({part.dtype for part in parts}) > 1:
        parts = [_as_floats(part) for part in parts]
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
    _require_room(parts[0].device, sum(part.numel() for part in parts), dtype)
    return torch.cat(list(parts))


def as_table(rows: Tensor, first_row: int = 0) -> Table:
    """Check rows [..., D], and lay them out for the kernels, copying only if it takes that."""
    rows = _as_floats(rows)
    evenly_spaced = rows.ndim == 2 or rows.stride(0) == rows.shape[1] * rows.stride(1)
    if rows.stride(-1) != 1 or not evenly_spaced:
        _require_room(rows.device, rows.numel(), rows.dtype)
        rows = rows.contiguous()
    rows = rows.flatten(0, -2)
    peak = backend_for(rows.device).peak_magnitude(rows)
    if not math.isfinite(peak):
        finite = torch.cat([part.isfinite().all(1) for part in rows.split(4096)])
        bad = ((~finite).nonzero().flatten() + first_row).tolist()
        raise ValueError(
            f"features hold NaN or infinite values in {len(bad):,} of {len(rows):,} rows: "
            f"{'row' if len(bad) == 1 else 'rows'} {first_few(bad, len(bad))}"
        )
    if peak > _LARGEST_PEAK or 0 < peak < _SMALLEST_PEAK:
        raise ValueError(
            f"features of magnitude {peak:.1e} cannot be squared even in float64; rescale them"
        )
    return Table(rows, peak)


def as_type(values: Tensor, dtype: torch.dtype) -> Tensor:
    if values.dtype == dtype:
        return values
    _require_room(values.device, values.numel(), dtype)
    return values.to(dtype, memory_format=torch.contiguous_format)


def _as_floats(values: Tensor) -> Tensor:
    if values.dtype in FLOAT_DTYPES:
        return values
    dtype = torch.float32
    if values.dtype.itemsize > 2:
        blocks = values.split(chunk_length(8 * values[0].numel(), values.device, cached=True))
        peak = max(block.double().abs().max().item() for block in blocks)
        if peak >= 2**53:
            raise ValueError(f"integer features of magnitude {peak:.1e} do not fit in float64")
        dtype = torch.float32 if peak <= 2**24 else torch.float64
    return as_type(values, dtype)


def _require_room(device: torch.device, count: int, dtype: torch.dtype) -> None:
    if device.type == "cpu":
        advice = "pass a contiguous floating-point array, which is read in place"
        require_memory(count * dtype.itemsize, "a working copy of the features", advice)

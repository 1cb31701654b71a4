"""NumPy's files."""

import math
import zipfile
from collections.abc import Container, Mapping
from typing import IO, Any, cast

import numpy as np
from numpy.lib import format as npy

from fastproto.io.atomic import atomic_write
from fastproto.io.layouts import Path
from fastproto.io.limits import reading, require_room
from fastproto.io.pickles import unpickle


def _read_header(file: IO[bytes], size: int) -> tuple[int, bool]:
    """Return the bytes that an array declares, and whether it is pickled, as strings may be."""
    read = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    shape, _, dtype = read(file)
    declared = math.prod(shape) * dtype.itemsize
    if not dtype.hasobject and declared > size - file.tell():
        raise ValueError(f"it is cut short: an array declares {declared:,} bytes, and has {size:,}")
    return declared, dtype.hasobject


def map_npy(path: Path) -> np.ndarray:
    with open(path, "rb") as file:
        size = file.seek(0, 2)
        file.seek(0)
        if _read_header(file, size)[1]:
            array = unpickle(file)
            return array.item() if array.ndim == 0 else array
    return np.load(path, mmap_mode="r")


def read_npz(path: Path, names: Container[str] | None = None) -> dict[str, np.ndarray]:
    """Return the arrays with these names, or all of them."""
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if names is not None and name not in names:
                continue
            require_room(member.file_size)
            with archive.open(member) as file:
                if _read_header(file, member.file_size)[1]:
                    arrays[name] = unpickle(file)
                else:
                    file.seek(0)
                    arrays[name] = npy.read_array(file)
    return arrays


def read_arrays(path: Path, names: Container[str] | None = None) -> dict[str, np.ndarray]:
    """As `read_npz`, with errors that name the file."""
    with reading(path):
        return read_npz(path, names)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    if pickled := [name for name, array in arrays.items() if np.asarray(array).dtype.hasobject]:
        raise ValueError(f"{pickled[0]!r} holds Python objects, which only a pickle can store")
    with atomic_write(path) as file:
        np.savez(file, **cast(dict[str, Any], arrays))

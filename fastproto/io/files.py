"""From a path to a bank's arrays, by the file's suffix."""

import os
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np

from fastproto.io.layouts import BankArrays, Choices, Path, from_object
from fastproto.io.limits import optional, reading, require_room
from fastproto.io.npz import map_npy, read_npz
from fastproto.io.pickles import read_torch, unpickle

_TEXT_TABLES = (".csv", ".tsv", ".txt")
_PARQUET = (".parquet", ".parquet.gzip", ".pq")


def _read_pickle(path: Path) -> Any:
    require_room(os.path.getsize(path))
    with open(path, "rb") as file:
        return unpickle(file)


def _read_safetensors(path: Path) -> Any:
    require_room(os.path.getsize(path))
    return optional("safetensors.torch", "reading .safetensors files").load_file(path)


def _read_hdf5(path: Path) -> Any:
    h5py = optional("h5py", "reading HDF5 files")
    with h5py.File(path) as file:
        found = {name: item for name, item in file.items() if isinstance(item, h5py.Dataset)}
        require_room(sum(item.nbytes for item in found.values()))
        return {
            name: (item.asstr("utf-8") if h5py.check_string_dtype(item.dtype) else item)[()]
            for name, item in found.items()
        }


_READERS: dict[tuple[str, ...], Callable[[Path], Any]] = {
    (".npz",): read_npz,
    (".npy",): map_npy,
    (".pt", ".pth", ".pt1", ".pt5"): read_torch,
    (".safetensors",): _read_safetensors,
    (".h5", ".hdf5", ".hdf"): _read_hdf5,
    (".pkl", ".pickle", ".plk"): _read_pickle,
}


def _has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return os.fspath(path).lower().endswith(suffixes)


def _read_object(path: Path) -> Any:
    for suffixes, read in _READERS.items():
        if _has_suffix(path, suffixes):
            return read(path)
    known = [suffixes[0] for suffixes in (*_READERS, _PARQUET)]
    raise ValueError(f"its suffix is not one of {', '.join([*known, *_TEXT_TABLES])}")


def read_bank(path: Path, choices: Choices) -> BankArrays:
    with reading(path):
        if _has_suffix(path, _TEXT_TABLES):
            from fastproto.io.delimited import read_delimited

            return read_delimited(path, choices)
        if _has_suffix(path, _PARQUET):
            from fastproto.io.tables import read_parquet

            return read_parquet(path, choices)
        arrays = from_object(_read_object(path), choices)
        if not isinstance(arrays.features, np.memmap) and 0 in _strides(arrays.features):
            require_room(arrays.features.nbytes)  # a few bytes can declare any size by repeating
        if choices.group_column and arrays.groups is None:
            raise ValueError(f"it has no array called {choices.group_column!r} to take groups from")
        return arrays


def _strides(features: Any) -> tuple[int, ...]:
    return features.stride() if hasattr(features, "stride") else ()


def read_labels(path: Path, rows: int, choices: Choices) -> Any:
    """Return the labels for `rows` rows: an array, a table's column, or a label on each line."""
    with reading(path):
        if _has_suffix(path, (".txt",)):
            lines = pathlib.Path(path).read_text("utf-8-sig").split("\n")
            return [label for line in lines if (label := line.strip())]
        if _has_suffix(path, _TEXT_TABLES):
            from fastproto.io.delimited import read_label_column

            return read_label_column(path, rows, choices)
        return _read_object(path)

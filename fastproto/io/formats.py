"""The library call that reads each format, by the file's suffix."""

import json
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fastproto.io.frames import as_arrow
from fastproto.io.layouts import Choices, Path
from fastproto.io.limits import optional, reading, require_room
from fastproto.io.npz import map_npy, read_npz
from fastproto.io.pickles import read_torch, unpickle

if TYPE_CHECKING:  # importing Arrow takes longer than reading most files of arrays
    import pyarrow as pa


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
        nested: list[str] = []
        file.visit(lambda name: nested.append(f"/{name}") if "/" in name else None)
        found = {n: x for n in (*file, *nested) if isinstance(x := file[n], h5py.Dataset)}
        require_room(sum(item.nbytes for item in found.values()))
        return {
            name: (item.asstr("utf-8") if h5py.check_string_dtype(item.dtype) else item)[()]
            for name, item in found.items()
        }


def _read_matlab(path: Path) -> Any:
    from scipy.io import loadmat

    try:
        stored = loadmat(path, simplify_cells=True)
    except NotImplementedError:
        raise ValueError("it is in MATLAB's format 7.3; save it with -v7") from None
    arrays = {name: value for name, value in stored.items() if not name.startswith("__")}
    for name in [name for name, value in arrays.items() if isinstance(value, dict)]:  # a struct
        arrays |= {f"/{name}/{field}": value for field, value in arrays.pop(name).items()}
    for name, value in arrays.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "U":
            arrays[name] = np.char.rstrip(value)  # the rows of a char matrix are padded
    return arrays


def _read_parquet(path: Path, _: Choices) -> "pa.Table":
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        groups = (file.metadata.row_group(i) for i in range(file.num_row_groups))
        require_room(sum(4 * g.column(c).num_values for g in groups for c in range(g.num_columns)))
        return file.read()


def _read_arrow(path: Path, _: Choices) -> "pa.Table":
    import pyarrow as pa

    require_room(os.path.getsize(path))
    with pa.OSFile(os.fspath(path)) as file:
        is_stream = file.read_at(6, 0) != b"ARROW1"  # as Hugging Face saves its datasets
        file.seek(0)
        return (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(file).read_all()


def _read_json(path: Path, choices: Choices) -> "pa.Table | list[Any]":
    import pyarrow as pa
    from pyarrow.json import ReadOptions, read_json

    from fastproto.io.delimited import read_utf8

    data = read_utf8(path, choices.encoding)
    if re.match(rb"\s*\[", memoryview(data)):  # one list, of records, vectors or labels
        return json.loads(str(memoryview(data), "utf-8"))
    table = read_json(pa.BufferReader(data), ReadOptions(block_size=2**22))
    try:
        table.validate(full=True)
    except pa.ArrowInvalid:
        str(memoryview(data), "utf-8")  # raises if the encoding is the cause
        raise
    return table


def _read_delimited(path: Path, choices: Choices) -> "pa.Table":
    from fastproto.io.delimited import read_delimited

    return read_delimited(path, choices)


def _or_compressed(*suffixes: str) -> tuple[str, ...]:
    return tuple(suffix + end for suffix in suffixes for end in ("", ".gz", ".bz2", ".zst"))


DELIMITED = _or_compressed(".csv", ".tsv", ".txt", ".tab", ".dat")
_TABLES: dict[tuple[str, ...], Callable[[Path, Choices], "pa.Table | list[Any]"]] = {
    (".parquet", ".parquet.gzip", ".pq"): _read_parquet,
    (".feather", ".arrow", ".ipc"): _read_arrow,
    _or_compressed(".jsonl", ".ndjson", ".json"): _read_json,
    DELIMITED: _read_delimited,
}
_ARRAYS: dict[tuple[str, ...], Callable[[Path], Any]] = {
    (".npz",): read_npz,
    (".npy",): map_npy,
    (".pt", ".pth", ".pt1", ".pt5"): read_torch,
    (".safetensors",): _read_safetensors,
    (".h5", ".hdf5", ".hdf"): _read_hdf5,
    (".mat",): _read_matlab,
    (".pkl", ".pickle", ".plk"): _read_pickle,
}


def has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return os.fspath(path).lower().endswith(suffixes)


def is_table_file(path: Path) -> bool:
    return any(has_suffix(path, suffixes) for suffixes in _TABLES)


def read_contents(path: Path, choices: Choices) -> Any:
    """Return a file's table, or its arrays in whatever container it has them."""
    for suffixes, read_arrays in _ARRAYS.items():
        if has_suffix(path, suffixes):
            return read_arrays(path)
    for suffixes, read in _TABLES.items():
        if has_suffix(path, suffixes):
            return read(path, choices)
    known = [suffixes[0] for suffixes in (*_ARRAYS, *_TABLES)]
    raise ValueError(f"its suffix is not one of {', '.join(known)}, .tsv or .txt")


def read_table(path: Path, *, encoding: str | None = None) -> "pa.Table":
    """Return a table of any format. A CSV file must have a header, and its cells stay text."""
    from fastproto.io.delimited import read_delimited

    with reading(path, encoding):
        if has_suffix(path, DELIMITED):
            return read_delimited(path, Choices(encoding=encoding, header=True), as_text=True)
        if (table := as_arrow(read_contents(path, Choices(encoding=encoding)))) is None:
            raise ValueError("it holds arrays, not a table")
        return table

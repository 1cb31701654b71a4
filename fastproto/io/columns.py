"""A column's cells as numbers, vectors or labels."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastproto.io.limits import require_room
from fastproto.io.names import label_key
from fastproto.io.vocabulary import NUMBER, VECTOR

_TEXT = (pa.string().id, pa.large_string().id)
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-"}
_FLAGS = {"false": 0.0, "true": 1.0, "no": 0.0, "yes": 1.0}
_PLAIN_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_WRAPPERS = r"\b(dtype|device|grad_fn|requires_grad|shape)=.*|[A-Za-z_][\w.]*\(|[\[\](){}]"


def _is_number(kind: pa.DataType) -> bool:
    is_whole = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    return is_whole or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _is_list(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_field")


def to_numpy(values: pa.ChunkedArray) -> np.ndarray:
    """Return the values. Arrow's own method imports pandas, which takes longer than most files."""
    if values.null_count or not (
        pa.types.is_floating(values.type) or pa.types.is_integer(values.type)
    ):
        is_text = values.type.id in _TEXT
        return np.array(values.to_pylist(), object) if is_text else values.to_numpy()
    return np.from_dlpack(values.chunk(0) if values.num_chunks == 1 else values.combine_chunks())


class Column:
    """One column of a table. Text is kept as written, and read as numbers on demand."""

    def __init__(self, name: str, values: pa.ChunkedArray, decimal: str | None = None) -> None:
        kind = values.type
        if isinstance(kind, pa.BaseExtensionType):
            values = pa.chunked_array([part.storage for part in values.chunks], kind.storage_type)
        elif pa.types.is_dictionary(kind):
            values = values.cast(kind.value_type)
        self.name, self.values, self.decimal = name, values, decimal
        self.is_text = values.type.id in _TEXT

    @cached_property
    def kind(self) -> Literal["number", "vector", "text", "other"]:
        """What most of its cells hold, throughout the file."""
        kind = self.values.type
        if self.values.null_count == len(self.values):
            return "other"
        if not self.is_text:
            while _is_list(kind):
                kind = kind.value_type
            if not _is_number(kind):
                return "text" if pa.types.is_binary(self.values.type) else "other"
            return "vector" if _is_list(self.values.type) else "number"
        step = max(1, len(self.values) // 64)
        cells = _filled([self.values[row] for row in range(0, len(self.values), step)])
        cells = cells or _filled(self.values.unique()[:64])
        numbers = [cell for cell in cells if NUMBER.fullmatch(cell) or cell in _FLAGS]
        if 2 * len(numbers) >= max(1, len(cells)):
            return "number"
        return "vector" if 2 * sum(bool(VECTOR.match(x)) for x in cells) > len(cells) else "text"

    @cached_property
    def numbers(self) -> np.ndarray:
        """The cells [n] in float64, with NaN for those that are missing or no numbers."""
        if not self.is_text:
            return to_numpy(self.values.cast(pa.float64(), safe=False))
        text = pc.replace_substring(pc.utf8_trim_whitespace(self.values), "−", "-")
        if self.decimal == ",":  # a point then marks thousands, and is refused
            text = pc.replace_substring(pc.replace_substring(text, ".", " "), ",", ".")
        try:
            return to_numpy(text.cast(pa.float64()))
        except pa.ArrowInvalid:
            flags = pc.index_in(pc.utf8_lower(text), pa.array(list(_FLAGS), text.type))
            readable = pc.if_else(pc.match_substring_regex(text, _PLAIN_NUMBER), text, None)
            known = pa.array(_FLAGS.values()).take(flags)
            return pc.coalesce(readable.cast(pa.float64()), known).to_numpy()

    @cached_property
    def is_real(self) -> bool:
        """Whether it holds numbers with fractions."""
        if self.kind != "number":
            return False
        if pa.types.is_floating(self.values.type) and any(
            (self.values[row].as_py() or 0) % 1 > 0 for row in (0, -1)
        ):
            return True  # most columns end here
        return bool((self.numbers != np.floor(self.numbers))[~np.isnan(self.numbers)].any())

    @cached_property
    def distinct(self) -> int:
        return len(self.values.unique())

    @cached_property
    def first_vector(self) -> np.ndarray:
        """The numbers in the first cell that has any, however it is nested."""
        values = self.values.drop_null()[:1]
        values = self._parsed(values) if self.is_text else values
        while _is_list(values.type):
            values = pc.list_flatten(values)
        return to_numpy(values.cast(pa.float64(), safe=False))

    def vectors(self) -> np.ndarray:
        """Return the cells as a matrix [n, D]."""
        values = self._parsed(self.values) if self.is_text else self.values
        while _is_list(values.type):
            if values.null_count:
                row = pc.index(values.is_null(), True).as_py()
                raise ValueError(f"{self.name!r} is empty in data row {row + 1}")
            lengths = to_numpy(pc.list_value_length(values))
            if _is_list(values.type.value_type) and (lengths != 1).any():
                raise ValueError(self._nested())
            if row := (lengths != lengths[0]).argmax():
                raise ValueError(
                    f"{self.name!r} has {lengths[0]} numbers in data row 1, "
                    f"but {lengths[row]} in data row {row + 1}"
                )
            values = pc.list_flatten(values)
        values = values if pa.types.is_floating(values.type) else values.cast(pa.float64())
        return to_numpy(values).reshape(len(self.values), -1)

    def _parsed(self, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        first = next(cell.as_py() for cell in cells if cell.is_valid)
        if first.count("[") != first.count("]"):
            raise ValueError(
                f"the lists in {self.name!r} are cut short, or need quotes around them"
            )
        if re.search(r"\d,\d", first) and re.search(r"\d[;|\s]+-?\d", first):  # "0,5; 1,5"
            cells = pc.replace_substring(cells, ",", ".")
        text = pc.ascii_trim(cells, "[](){} \t\r\n")
        for mark in [",", *(mark for mark in ";|" if mark in first)]:
            text = pc.replace_substring(text, mark, " ")
        try:
            return pc.ascii_split_whitespace(text).cast(pa.list_(pa.float64()))
        except pa.ArrowInvalid:  # such as "tensor([0.5, 1.5])" or "[np.float32(0.5), ...]"
            if pc.any(pc.match_substring_regex(text, r"\][\s)]*(\w+\()?\[")).as_py():
                raise ValueError(self._nested()) from None
            text = pc.ascii_trim_whitespace(pc.replace_substring_regex(text, _WRAPPERS, " "))
        try:
            return pc.ascii_split_whitespace(text).cast(pa.list_(pa.float64()))
        except pa.ArrowInvalid as error:
            raise ValueError(f"the lists in {self.name!r} must hold numbers: {error}") from None

    def _nested(self) -> str:
        return f"{self.name!r} has several vectors in a cell; pool them, or give each a row"

    def cells(self) -> np.ndarray:
        """Return the cells [n] as they are, less the spaces around text."""
        return to_numpy(pc.utf8_trim_whitespace(self.values) if self.is_text else self.values)

    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a code [n] for each row, and the labels [C] that the codes stand for."""
        values = pc.utf8_trim_whitespace(self.values) if self.is_text else self.values
        if _is_list(values.type) and pc.all(pc.equal(pc.list_value_length(values), 1)).as_py():
            values = pc.list_element(values, 0)
        if pa.types.is_nested(values.type):
            raise ValueError(f"{self.name!r} must hold one label a row, not {values.type}")
        encoded = values.combine_chunks().dictionary_encode(null_encoding="encode")
        labels, codes = encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices)
        if missing := [
            c for c, label in enumerate(labels) if label in (None, "") or label != label
        ]:
            rows = np.flatnonzero(np.isin(codes, missing))
            raise ValueError(
                f"{self.name!r} has no label in {len(rows):,} rows, from data row {rows[0] + 1}"
            )
        keys = np.array([*map(label_key, labels)])  # so that "1" and "1.0" are one
        _, firsts, merged = np.unique(keys, return_index=True, return_inverse=True)
        return merged.take(codes.astype(np.intp)), np.array(
            [_tidy(labels[first]) for first in firsts]
        )


def _filled(cells: Sequence[pa.Scalar]) -> list[str]:
    texts = ((cell.as_py() or "")[:200].strip().lower() for cell in cells)
    return [text for text in texts if text not in _MISSING]


def _tidy(label: object) -> object:
    """Undo the floating point in which NumPy and MATLAB save whole numbers."""
    if isinstance(label, float) and label.is_integer():
        return int(label)
    return label_key(label) if isinstance(label, str) and "e+" in label else label


def as_matrix(columns: Sequence[Column]) -> np.ndarray:
    """Return columns of numbers, or of vectors, side by side [n, D]."""
    if len(columns) == 1 and columns[0].kind == "vector":
        return columns[0].vectors()
    if wrong := [column for column in columns if column.kind not in ("number", "vector")]:
        raise ValueError(
            f"the cells of {wrong[0].name!r} do not hold numbers or lists of them, but such as "
            f"{wrong[0].values[0].as_py()!r:.60}; other features can be chosen with "
            "feature_columns= (--feature-columns)"
        )
    if any(column.kind == "vector" for column in columns):
        return np.hstack([as_matrix([column]) for column in columns])
    is_narrow = all(column.values.type in (pa.float16(), pa.float32()) for column in columns)
    kind = pa.float32() if is_narrow else pa.float64()
    table = pa.Table.from_arrays(
        [_checked(column, kind) for column in columns], [x.name for x in columns]
    )
    require_room(len(table) * len(columns) * kind.byte_width)
    matrix, filled = np.empty((len(table), len(columns)), "f4" if is_narrow else "f8"), 0
    for batch in table.to_batches(max(256, 2**18 // len(columns))):  # transposed in the cache
        matrix[filled : filled + len(batch)] = batch.to_tensor().to_numpy()
        filled += len(batch)
    return matrix


def _checked(column: Column, kind: pa.DataType) -> pa.ChunkedArray | pa.Array:
    if not column.is_text and not column.values.null_count:
        return column.values if column.values.type == kind else column.values.cast(kind)
    if len(rows := np.flatnonzero(np.isnan(column.numbers))):
        cell = column.values[rows[0]].as_py()
        raise ValueError(
            f"column {column.name!r} has no number in {len(rows):,} rows: data row {rows[0] + 1} "
            + ("is empty or NaN" if cell is None else f"has {cell!r:.60}")
        )
    buffers = [None, pa.py_buffer(column.numbers)]
    return pa.Array.from_buffers(pa.float64(), len(column.numbers), buffers)

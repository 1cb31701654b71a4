"""Tables of pandas, polars, Arrow and Hugging Face as plain Arrow tables."""

import json
import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fastproto.io.layouts import BankArrays, Choices
from fastproto.io.vocabulary import meaning

if TYPE_CHECKING:
    import pyarrow as pa


def is_table(given: Any) -> bool:
    """Return whether `given` is a table, a list of records, or a column of vectors."""
    if hasattr(given, "to_frame") and not hasattr(type(given), "columns"):
        return len(given) > 0 and not isinstance(next(iter(given)), numbers.Number)
    if isinstance(given, list):
        return bool(given) and isinstance(given[0], Mapping)
    return hasattr(type(given), "columns") or hasattr(type(given), "column_names")


def plain_matrix(frame: Any, choices: Choices) -> BankArrays | None:
    """Return a DataFrame's own array, with no copy, if all its columns would be the features."""
    if not hasattr(frame, "select_dtypes") or choices != Choices(
        needs_labels=False, known_columns=choices.known_columns
    ):
        return None
    names, kinds = [*map(str, frame.columns.tolist())], set(frame.dtypes.tolist())
    is_numeric = all(isinstance(kind, np.dtype) and kind.kind in "iuf" for kind in kinds)
    if not is_numeric or any(map(meaning, names)) or len(set(names)) < len(names):
        return None
    ids = frame.index.to_numpy() if _has_own_index(frame) and frame.index.nlevels == 1 else None
    keys = {} if ids is None else {str(frame.index.name or "index"): ids}
    return BankArrays(frame.to_numpy(), ids=ids, keys=keys, columns=names)


def _has_own_index(frame: Any) -> bool:
    return frame.index.name is not None or type(frame.index).__name__ != "RangeIndex"


def as_arrow(given: Any) -> "pa.Table | None":
    """Return a table in memory as an Arrow table, or None if `given` is no table."""
    if not is_table(given):
        return None
    import pyarrow as pa

    if isinstance(given, pa.Table):
        return plain_table(given)
    if isinstance(given, Mapping):
        raise TypeError(f"the dataset has the splits {list(given)}; pass one of them")
    if isinstance(given, list):
        names = dict.fromkeys(name for record in given for name in record)
        return plain_table(pa.table({str(n): _column([x.get(n) for x in given]) for n in names}))
    if hasattr(given, "with_format"):  # a Hugging Face dataset, after any shuffle or filter
        metadata = given.features.arrow_schema.metadata
        return plain_table(given.with_format("arrow")[:].replace_schema_metadata(metadata))
    frame = given if hasattr(type(given), "columns") else given.to_frame("features")
    if hasattr(frame, "iloc"):
        return _from_pandas(frame)
    return plain_table(frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame))


def plain_table(table: "pa.Table") -> "pa.Table":
    """Apply what pandas and Hugging Face say of the columns in a table's metadata."""
    import pyarrow as pa
    import pyarrow.compute as pc

    stored = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    features = stored.get("info", {}).get("features") or {}
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    for place, field in enumerate(table.schema):
        feature = features.get(field.name)
        if isinstance(feature, dict) and feature.get("names") and pa.types.is_integer(field.type):
            codes = pc.if_else(pc.less(table[place], 0), None, table[place])  # -1 is no label
            table = table.set_column(place, field.name, pa.array(feature["names"]).take(codes))
        elif field.type == pa.string_view():
            table = table.set_column(place, field.name, table[place].cast(pa.large_string()))
        elif pa.types.is_dictionary(field.type) and field.type.value_type == pa.string_view():
            kind = pa.dictionary(field.type.index_type, pa.large_string())  # as polars saves it
            table = table.set_column(place, field.name, table[place].cast(kind))
        elif field.name in index:
            table = table.set_column(place, _index_field(field.name, field.type), table[place])
    return table


def _from_pandas(frame: Any) -> "pa.Table":
    import pyarrow as pa

    columns = [_column(values) for _, values in frame.items()]
    names = [*map(str, frame.columns.tolist())]
    fields = [pa.field(name, column.type) for name, column in zip(names, columns, strict=True)]
    if _has_own_index(frame):
        for level, name in enumerate(frame.index.names):
            name = f"__index_level_{level}__" if name is None or str(name) in names else str(name)
            columns.append(_column(frame.index.get_level_values(level)))
            fields.append(_index_field(name, columns[-1].type))
    return pa.table(columns, schema=pa.schema(fields))


def _index_field(name: str, kind: "pa.DataType") -> "pa.Field":
    import pyarrow as pa

    from fastproto.io.tables import INDEX

    return pa.field(name, kind, metadata={INDEX: b""})


def _column(values: Any) -> "pa.Array":
    """Convert a column, even one of tensors, or of objects of mixed kinds."""
    import pyarrow as pa

    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        cells = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in values]
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return pa.array([None if cell is None or cell != cell else str(cell) for cell in cells])

"""From a path to a table."""

import os

import pyarrow as pa

from fastproto.io.layouts import Path
from fastproto.io.limits import reading


def read_table(path: Path, *, encoding: str | None = None) -> pa.Table:
    """Return a table of any format. The cells of a CSV file stay text."""
    from pyarrow import csv, feather, json, parquet

    name = os.fspath(path).lower()
    with reading(path):
        if name.endswith((".parquet", ".parquet.gzip", ".pq")):
            return parquet.read_table(path)
        if name.endswith((".feather", ".arrow")):
            return feather.read_table(path)
        if name.endswith(".jsonl"):
            return json.read_json(path)
        options = csv.ReadOptions(encoding=encoding or "utf8")
        parsing = csv.ParseOptions("\t" if name.endswith(".tsv") else ",", newlines_in_values=True)
        types = dict.fromkeys(csv.open_csv(path, options, parsing).schema.names, pa.string())
        return csv.read_csv(path, options, parsing, csv.ConvertOptions(column_types=types))


def read_annotations(
    table: pa.Table, content: str, label_column: str | None = None, id_column: str | None = None
) -> tuple[list[object] | None, list[object] | None]:
    """Return the labels and the ids, if it has them, of a table whose data is in `content`."""
    from fastproto.io.layouts import Choices, find_name, names_ids
    from fastproto.io.tables import label_by_name

    names = [name for name in table.column_names if name != content]
    label = label_by_name(names, Choices(label_column))
    ids = find_name(id_column, names) if id_column else next(filter(names_ids, names), None)
    return (label and table[label].to_pylist()) or None, (ids and table[ids].to_pylist()) or None

"""Labels or groups from a second file or table, matched to the rows by id where both have one."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastproto.io import roles
from fastproto.io.columns import Column
from fastproto.io.delimited import read_delimited
from fastproto.io.layouts import Choices, Path
from fastproto.io.names import find_name, label_key, listed, plain_name
from fastproto.io.tables import columns_of, decoded, filled_rows
from fastproto.io.vocabulary import meaning, only


def read_label_text(path: Path, rows: int, choices: Choices) -> pa.Table:
    """Read a text file of labels, where there may be no numbers to tell a header by."""
    separator = "\t" if str(path).lower().endswith(".txt") else None  # its labels may have commas
    table = read_delimited(path, replace(choices, header=False), True, separator)
    if separator and table.num_columns == 1 and (mark := _mark_after_ids(table[0].to_pylist())):
        separator = mark
        table = read_delimited(path, replace(choices, header=False), True, separator)
    table = table.filter(filled_rows(table))
    counts = [Counter(column.to_pylist()) for column in table.columns]
    first = [column[0].as_py() for column in table.columns]
    is_series = len(table) == rows + 1 and first[-1] == "0"  # pandas' name for a column with none
    if not is_series and any(x and n[x] > 1 for x, n in zip(first, counts, strict=True)):
        return table
    is_named = any(meaning((cell or "").strip()) in ("labels", "id", "index") for cell in first)
    is_alone = any(list(count.values()).count(1) == 1 < len(count) for count in counts)
    # Of just enough rows, the first is a label, unless it is the only one that never comes again.
    if len(table) == rows and is_alone and not is_named:
        raise ValueError(
            f"its first row, {listed(first)}, may be a header, which leaves a label too few, or "
            "the only row of a class; in that case, put a line with the word label above it"
        )
    if not is_named and (len(table) == rows or (separator and len(first) == 1)):
        return table
    return read_delimited(path, replace(choices, header=True), True, separator)


def _mark_after_ids(lines: list[str | None]) -> str | None:
    """Return the comma or space in lines such as "img_7.png cat", if only the labels repeat."""
    for mark in ", ":
        parts = [line.partition(mark) for line in lines[1:] if line]  # the first may be a header
        ids, labels = {x[0] for x in parts}, {x[2] for x in parts}
        if 1 < len(labels) <= len(ids) / 2 and len(ids) == len(parts) and "" not in labels:
            return mark if all(re.search(r"[\d./]", each) for each in ids) else None
    return None


def join_labels(
    table: pa.Table, rows: int, keys: Mapping[str, Any], choices: Choices
) -> np.ndarray:
    """Return the label [rows] of each row of features, whose identifying columns are `keys`."""
    columns = columns_of(table.filter(filled_rows(table)))
    label = choices.label_column and columns.pop(find_name(choices.label_column, [*columns]))
    ids = {name: [*map(label_key, np.ravel(values).tolist())] for name, values in keys.items()}
    pairs = [(x, name) for name in ids for x in columns.values() if _is_key(x, name, ids[name])]
    rest = [column for column in columns.values() if column not in dict(pairs)]
    label = label or (rest[0] if len(rest) == 1 else roles.find_labels(rest))
    if label is None:  # none repeats, as with one row a class
        label = columns[only("labels", [x.name for x in rest if x not in roles.find_keys(rest)])]
    if pairs:
        key, name = min(pairs, key=lambda pair: (meaning(pair[1]) == "index", -pair[0].distinct))
        label = Column(label.name, label.values.take(_places(key, ids[name])))
    if len(label.values) != rows:
        raise ValueError(
            f"it has {len(label.values):,} labels, but the features have {rows:,} rows"
        )
    return decoded(label)


def _is_key(column: Column, name: str, ids: list[str]) -> bool:
    """Return whether a column is called as the features' ids are, or holds most of them."""
    if plain_name(column.name).rstrip("s") == plain_name(name).rstrip("s"):
        return True
    if {meaning(name), meaning(column.name)} & {"index", "labels"} or column.kind == "vector":
        return False
    return 2 * len(set(ids).intersection(map(label_key, column.cells().tolist()))) > len(ids)


def _places(key: Column, wanted: list[str]) -> list[int]:
    own = [*map(label_key, key.cells().tolist())]
    if own == wanted:
        return list(range(len(own)))
    places = {text: place for place, text in enumerate(own)}
    if len(places) < len(own):
        repeated = Counter(own).most_common(1)[0][0]
        raise ValueError(f"{key.name!r} has {repeated!r} twice, so its rows cannot be matched")
    if missing := [text for text in wanted if text not in places]:
        raise ValueError(f"{key.name!r} lacks the features' ids {listed(missing)}")
    return [places[text] for text in wanted]

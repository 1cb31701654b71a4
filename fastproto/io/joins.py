"""Labels or groups from a second file or table, matched to the rows by id where both have one."""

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
    table = table.filter(filled_rows(table))
    counts = [Counter(column.to_pylist()) for column in table.columns]
    first = [column[0].as_py() for column in table.columns]
    if any(cell and count[cell] > 1 for cell, count in zip(first, counts, strict=True)):
        return table
    is_named = any(meaning((cell or "").strip()) in ("labels", "id", "index") for cell in first)
    is_alone = any(list(count.values()).count(1) == 1 < len(count) for count in counts)
    # Of just enough rows, the first is a label, unless it is the only one that never comes again.
    if len(table) == rows and is_alone and not is_named and choices.header is None:
        raise ValueError(
            f"its first row, {listed(first)}, may be a header, which leaves a label too few, or "
            "the only row of a class; if so, add a header"
        )
    if not is_named and (len(table) == rows or (separator and len(first) == 1)):
        return table
    return read_delimited(path, replace(choices, header=True), True, separator)


def join_labels(
    table: pa.Table, rows: int, keys: Mapping[str, Any], choices: Choices
) -> np.ndarray:
    """Return the label [rows] of each row of features, whose identifying columns are `keys`."""
    columns = columns_of(table.filter(filled_rows(table)))
    asked = choices.label_column and columns.pop(find_name(choices.label_column, [*columns]))
    pairs = _shared_keys(columns, keys) if asked or len(columns) > 1 else []
    rest = [column for column in columns.values() if all(column is not key for key, _ in pairs)]
    label = asked or (rest[0] if len(rest) == 1 else roles.find_labels(rest))
    if label is None:
        names = [column.name for column in rest if meaning(column.name) not in ("id", "index")]
        label = columns[only("labels", names)]
    if pairs:
        places = _places(*pairs[0])
        return decoded(Column(label.name, label.values.take(places)))
    if len(label.values) != rows:
        raise ValueError(
            f"it has {len(label.values):,} labels, but the features have {rows:,} rows"
        )
    return decoded(label)


def _shared_keys(
    columns: dict[str, Column], keys: Mapping[str, Any]
) -> list[tuple[Column, list[str]]]:
    """Pair columns with the features' keys of the same name, or else with ids that they hold."""
    texts = {name: [*map(label_key, np.ravel(ids).tolist())] for name, ids in keys.items()}
    pairs = [(name, column) for name in texts for column in columns.values()]
    found = [
        (name, x)
        for name, x in pairs
        if plain_name(name).rstrip("s") == plain_name(x.name).rstrip("s")
    ]
    for name, column in pairs:
        is_unique = column.kind in ("text", "number") and column.distinct == len(column.values)
        if (
            is_unique
            and meaning(column.name) != "labels"
            and meaning(name) != "index" != meaning(column.name)
        ):
            shared = set(texts[name]).intersection(map(label_key, column.cells().tolist()))
            found += [(name, column)] * (2 * len(shared) > len(set(texts[name])))
    found.sort(key=lambda pair: (meaning(pair[0]) == "index", -pair[1].distinct))
    return [(column, texts[name]) for name, column in found]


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

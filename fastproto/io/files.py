"""From a file or a table, with any second file of labels or groups, to a bank's arrays."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fastproto.io.formats import DELIMITED, has_suffix, read_contents
from fastproto.io.frames import as_arrow, is_table, plain_matrix
from fastproto.io.layouts import BankArrays, Choices
from fastproto.io.limits import reading, require_room
from fastproto.io.named_arrays import from_object, is_column, shape_of


def is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def names_column(groups: Any) -> bool:
    return isinstance(groups, str) and not os.path.isfile(groups)


def read_bank(source: Any, labels: Any, groups: Any, choices: Choices) -> BankArrays:
    """Read `source`. Labels and groups are arrays, second files, or the names of its columns."""
    if is_table(source) and names_column(labels):
        labels, choices = None, replace(choices, label_column=labels)
    if (is_path(source) or is_table(source)) and names_column(groups):
        groups, choices = None, replace(choices, group_column=groups)
    choices = replace(choices, needs_labels=choices.needs_labels and labels is None)
    if is_path(source):
        with _naming(source, choices):
            stored = read_contents(source, choices)
            arrays = None if is_table(stored) else _from_arrays(stored, choices)
    else:
        stored = source
        arrays = plain_matrix(source, choices) if is_table(source) else BankArrays(source)
    if arrays is None:
        from fastproto.io.tables import TableReader

        with _naming(source, choices):
            reader = TableReader(as_arrow(stored), choices)
        rows, keys = len(reader), reader.keys
        labels = per_row(labels, rows, keys, choices)
        with _naming(source, choices):
            arrays = reader.arrays(labels, in_memory=not is_path(source))
    else:
        rows, keys = sum(shape_of(arrays.features)[:1]), arrays.keys
        labels = per_row(labels, rows, keys, choices)
    groups = per_row(groups, rows, keys, replace(choices, label_column=None))
    return arrays._replace(
        labels=arrays.labels if labels is None else labels,
        groups=arrays.groups if groups is None else groups,
    )


def _naming(source: Any, choices: Choices) -> contextlib.AbstractContextManager[None]:
    return reading(source, choices.encoding) if is_path(source) else _naming_table()


@contextlib.contextmanager
def _naming_table() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        # Only `load` has the options that the messages name.
        cause = re.sub(r"(\w+=) \(--[\w-]+\)", r"fastproto.load(table, \1...)", str(error))
        raise ValueError(f"the table cannot be read: {cause}") from None


def _from_arrays(stored: Any, choices: Choices) -> BankArrays:
    arrays = from_object(stored, choices)
    if hasattr(arrays.features, "stride") and 0 in arrays.features.stride():
        require_room(arrays.features.nbytes)  # a few bytes can declare any size by repeating
    if choices.group_column and arrays.groups is None:
        raise ValueError(f"it has no array called {choices.group_column!r} to take groups from")
    return arrays


def per_row(given: Any, rows: int, keys: Mapping[str, Any], choices: Choices) -> Any:
    """Return labels or groups [rows] from a second file or table; an array is returned as it is."""
    if not (is_path(given) or (is_table(given) and shape_of(given)[1:] > (1,))):
        return given
    with _naming(given, choices):
        if is_path(given) and not has_suffix(given, DELIMITED):
            given = read_contents(given, choices)
        if not (is_path(given) or is_table(given) or isinstance(given, Mapping)):
            return given
        import pyarrow as pa

        from fastproto.io.joins import join_labels, read_label_text

        if isinstance(given, Mapping):
            columns = {str(k): np.ravel(x) for k, x in given.items() if is_column(shape_of(x))}
            given = pa.table(columns)
        table = read_label_text(given, rows, choices) if is_path(given) else as_arrow(given)
        return join_labels(table, rows, keys, choices)

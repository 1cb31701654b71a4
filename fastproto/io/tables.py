"""From a table, in a file or in memory, to a bank's arrays."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastproto.io import roles
from fastproto.io.columns import Column, as_matrix
from fastproto.io.layouts import BankArrays, Choices
from fastproto.io.names import column_order, find_name, find_names, listed, plain_name

INDEX = b"fastproto.index"  # in a field's metadata: it is a level of a DataFrame's index
DECIMAL = b"fastproto.decimal"  # in a table's metadata: the mark in numbers that are still text


def columns_of(table: pa.Table, decimal: str | None = None) -> dict[str, Column]:
    names = table.column_names
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"more than one column is called {listed(repeated)}")
    if len(table) == 0:
        raise ValueError("it has no rows")
    decimal = decimal or (table.schema.metadata or {}).get(DECIMAL, b".").decode()
    return {name: Column(name, x, decimal) for name, x in zip(names, table.columns, strict=True)}


def filled_rows(table: pa.Table) -> np.ndarray:
    """Return a mask [n] of the rows that have any cell. Spreadsheets save others as ",,,"."""
    if any(not column.null_count for column in table.itercolumns()):
        return np.ones(len(table), bool)
    return functools.reduce(pc.or_, (column.is_valid() for column in table.columns)).to_numpy()


class TableReader:
    """Gives each column one role, or none. The features come last, from what is left.

    In between, a second file can be joined on `keys` for its labels.
    """

    def __init__(self, table: pa.Table, choices: Choices) -> None:
        self.choices, self.filled = choices, filled_rows(table)
        self.index = {field.name for field in table.schema if INDEX in (field.metadata or {})}
        free = columns_of(
            table if self.filled.all() else table.filter(self.filled), choices.decimal
        )
        self.named_labels = roles.named_labels([*free.values()])
        ids = free[find_name(choices.id_column, [*free])] if choices.id_column else None
        keys = [ids] if ids else roles.find_keys([*free.values()], self.index)
        self.groups, self.label = _take(free, choices.group_column), None
        if choices.needs_labels:
            self.label = _take(free, choices.label_column)
        for name in (ids and ids.name, choices.label_column):
            free.pop(name or "", None)
        self.names, patterns = table.column_names, choices.patterns
        self.added: list[Column] = []
        self.left_out: list[Column] = []
        if all(text[:1] in ("+", "-") and text not in free for text in patterns):
            self.added, self.left_out = (_take_signed(free, patterns, sign) for sign in "+-")
            patterns = []
        self.features = [free.pop(name) for name in self._asked_features(free, patterns)]
        if choices.needs_labels and self.label is None:
            self.label = roles.find_labels([*free.values()], self.named_labels)
        if self.label is None and not self.filled.all():
            # Only a row that carries its own label can move up without taking another's place.
            raise ValueError(f"data row {self.filled.argmin() + 1} is empty; fill it or remove it")
        keys = [
            column
            for column in keys
            if ids or column not in (self.label, *self.features, *self.added)
        ]
        self.keys: Mapping[str, Any] = {column.name: column.cells() for column in keys}
        self.ids = ids or _own_ids(keys)
        self.free = [column for column in free.values() if column is not self.label]

    def __len__(self) -> int:
        return int(self.filled.sum())

    def arrays(self, labels: Any, in_memory: bool) -> BankArrays:
        """Return the arrays. `labels` are those from elsewhere, if any."""
        classes, split = None, None
        if self.label is not None:
            labels, classes = self.label.labels()
            split = self._class_split(labels, len(classes))
        features = self.features or self._found_features(labels, in_memory)
        if self.added:
            features = sorted([*features, *self.added], key=lambda x: self.names.index(x.name))
        are_named = len(features) > 1 and all(column.kind == "number" for column in features)
        return BankArrays(
            as_matrix(features),
            labels,
            classes,
            split,
            groups=self.groups and decoded(self.groups),
            ids=self.ids and self.keys[self.ids.name],
            columns=[column.name for column in features] if are_named else None,
            note=self._note(features),
        )

    def _asked_features(self, free: dict[str, Column], patterns: Sequence[str]) -> list[str]:
        """Return the features if the caller names them, or has others that these must match."""
        added, names = {column.name for column in self.added}, [*free]
        known = [name for name in self.choices.known_columns or () if name not in added]
        if patterns:  # a pattern such as "*" leaves the labels out
            labels = {column.name for column in self.named_labels} - set(patterns)
            return [name for name in find_names(patterns, names) if name not in labels]
        if known and set(known) <= set(names):
            # Whole numbers that continue a run of real ones, as '#17' may, are its labels.
            others = [free[name] for name in set(names).difference(known)]
            if not others or (free[known[0]].is_real and not any(x.is_real for x in others)):
                return list(known)
        return [names[place] for place in column_order(names, known or None) or ()]

    def _found_features(self, labels: Any, in_memory: bool) -> list[Column]:
        rest = [x for x in self.free if x not in self.named_labels and x.name not in self.index]
        # Numbers alone, with their labels apart, are an X that the caller has already chosen.
        if (
            in_memory
            and not self.choices.needs_labels
            and all(x.kind == "number" for x in self.free if x.name not in self.index)
        ):
            rest = [column for column in rest if not roles.is_record(column)]
            if rest:
                return rest
        # Under other names, or none, just as many numbers as are expected are matched by place.
        fits = len(rest) == len(self.choices.known_columns or ())
        if fits and all(roles.is_plain_number(column) for column in rest):
            return rest
        return roles.find_features(rest, np.asarray(labels) if np.ndim(labels) == 1 else None)

    def _class_split(self, codes: np.ndarray, classes: int) -> np.ndarray | None:
        """Return each class's part, if a column "split" has whole classes in train, val or test."""
        column = next((x for x in self.free if plain_name(x.name) == "split"), None)
        if column is None or column.values.null_count or column.kind != "text":
            return None
        of_rows, parts = column.labels()
        parts, of_classes = np.char.lower(parts.astype(str)), np.zeros(classes, int)
        of_classes[codes] = of_rows
        is_split = {"test"} < set(parts) <= {"train", "val", "test"}
        if not (is_split and (of_classes[codes] == of_rows).all()):
            return None
        self.free.remove(column)
        return parts[of_classes]

    def _note(self, features: list[Column]) -> str:
        sources = {"labels": self.label, "groups": self.groups, "ids": self.ids}
        used = {*features, self.ids}
        unused = [
            x.name
            for x in (*self.free, *self.left_out)
            if x not in used and x.values.null_count < len(self)
        ]
        parts = [f"features from {roles.describe(features)}"]
        parts += [f"{role} from {column.name!r}" for role, column in sources.items() if column]
        parts += [f"not used: {listed(unused)}"] if unused else []
        parts += [] if self.filled.all() else [f"{(~self.filled).sum():,} empty rows skipped"]
        return "; ".join(parts)


def read_annotations(
    table: pa.Table, content: str, label_column: str | None = None, id_column: str | None = None
) -> tuple[list[Any] | None, list[Any] | None]:
    """Return the labels and the ids, if it has them, of a table whose data is in `content`."""
    free = columns_of(table)
    del free[content]
    ids = _take(free, id_column)
    label = _take(free, label_column) or roles.find_labels([*free.values()])
    keys = roles.find_keys([column for column in free.values() if column is not label])
    ids = ids or _own_ids(keys)
    return decoded(label).tolist() if label else None, ids.cells().tolist() if ids else None


def decoded(column: Column) -> np.ndarray:
    codes, labels = column.labels()
    return labels[codes]


def _own_ids(keys: list[Column]) -> Column | None:
    """Return the first key that is called "id", or that tells all the rows apart."""
    own = (x for x in keys if plain_name(x.name) == "id" or x.distinct == len(x.values))
    return next(own, None)


def _take(free: dict[str, Column], name: str | None) -> Column | None:
    return None if name is None else free.pop(find_name(str(name), list(free)))


def _take_signed(free: dict[str, Column], patterns: Sequence[str], sign: str) -> list[Column]:
    """Remove and return the columns that patterns such as "+year" name."""
    own = [text[1:] for text in patterns if text[0] == sign]
    return [free.pop(name) for name in find_names(own, [*free])]

"""Which of a table's columns are its features and its labels."""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Container

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastproto.io.layouts import (
    BankArrays,
    Choices,
    Path,
    find_name,
    listed,
    names_ids,
    names_labels,
    only_features,
    only_label,
    plain_name,
)
from fastproto.io.limits import require_room

_BOOKKEEPING = {"split", "set", "subset", "partition", "fold"}


def read_parquet(path: Path, choices: Choices) -> BankArrays:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        groups = (file.metadata.row_group(i) for i in range(file.num_row_groups))
        require_room(sum(4 * g.column(c).num_values for g in groups for c in range(g.num_columns)))
        table = file.read()
    stored = (table.schema.pandas_metadata or {}).get("index_columns", [])
    index = [name for name in stored if isinstance(name, str) and _is_number(table[name].type)]
    wanted = choices.label_column, choices.group_column
    unwanted = [name for name in index if name not in wanted and not names_labels(name)]
    return from_table(table.drop_columns(unwanted), choices, table.column)


def label_by_name(names: list[str], choices: Choices) -> str | None:
    """Return the label column if the caller or the header settles it."""
    if choices.label_column is not None:
        return find_name(choices.label_column, names)
    grouped = (choices.group_column or "").casefold()
    named = [name for name in names if names_labels(name) and name.casefold() != grouped]
    # Beside a "label", a "y" is more likely a coordinate.
    named = [name for name in named if plain_name(name) != "y"] or named
    return only_label(named) if named else None


def from_table(
    table: pa.Table, choices: Choices, as_written: Callable[[str], pa.ChunkedArray]
) -> BankArrays:
    """`as_written` returns a column without reading its text as numbers."""
    names, choices = table.column_names, choices.for_table(table.column_names)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"more than one column is called {listed(repeated)}")
    if len(table) == 0:
        raise ValueError("it has no rows")
    groups, grouped = None, choices.group_column and find_name(choices.group_column, names)
    if grouped:
        of_rows, group_names = _encode(grouped, as_written(grouped))
        groups, table = group_names[of_rows], table.drop_columns(grouped)
        names = table.column_names
    family = set(_family(names))
    filled = (name for name in names if name in family or table[name].null_count < len(table))
    columns = {name: table[name] for name in filled}
    asked = asked_columns(names, choices)
    label, codes, classes, split = None, None, None, None
    if not choices.has_own_labels:
        label = label_by_name(names, choices) or label_by_values(table, {*asked, *family})
        codes, classes = _encode(label, as_written(label))
        split = _class_split(columns, codes, len(classes))
    others = {name: column for name, column in columns.items() if name != label}
    chosen = [name for name in dict.fromkeys(asked) if name != label] or _features_among(
        others, codes
    )
    used = {label, *chosen}
    unused = [name for name in columns if name not in used]
    source = (
        repr(chosen[0])
        if len(chosen) == 1
        else f"{len(chosen)} columns, {chosen[0]!r} to {chosen[-1]!r}"
    )
    parts = [
        f"features from {source}",
        label is not None and f"labels from {label!r}",
        grouped and f"groups from {grouped!r}",
        unused and f"not used: {listed(unused)}",
    ]
    note = "; ".join(str(part) for part in parts if part)
    matrix, named = _matrix(table.select(chosen)), chosen if len(chosen) > 1 else None
    return BankArrays(matrix, codes, classes, split, note, groups, named)


def asked_columns(names: list[str], choices: Choices) -> list[str]:
    return [name for pattern in choices.feature_columns or () for name in _matching(pattern, names)]


def _matching(pattern: str, names: list[str]) -> list[str]:
    if pattern in names or not set(pattern) & set("*?["):
        return [find_name(pattern, names)]
    found = [name for name in names if fnmatch.fnmatchcase(name.casefold(), pattern.casefold())]
    if not found:
        raise ValueError(f"no column matches {pattern!r} among {listed(names)}")
    return found


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind)


def _is_list(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_field") and _is_number(kind.value_type)


def _is_whole(column: pa.ChunkedArray) -> bool:
    if not pa.types.is_floating(column.type):
        return pa.types.is_integer(column.type)
    if (column[0].as_py() or 0) % 1:  # most columns end here
        return False
    wide = column.cast(pa.float64())
    return bool(pc.all(pc.equal(pc.floor(wide), wide)).as_py())


def _distinct(column: pa.ChunkedArray) -> int:
    return len(column.unique())


def _family(names: list[str]) -> list[str]:
    """Return the most columns whose names differ only by a number, such as f0, f1, f2."""
    stems = [re.fullmatch(r"(.*?)\d+(\W*)", name.casefold()) for name in names]
    counts = Counter(
        stem.groups() for stem in stems if stem and not stem[0].startswith(("#", "unnamed"))
    )
    if not counts or counts.most_common(1)[0][1] < 2:
        return []
    common = counts.most_common(1)[0][0]
    return [
        name for name, stem in zip(names, stems, strict=True) if stem and stem.groups() == common
    ]


def label_by_values(table: pa.Table, features: Container[str] = ()) -> str:
    """Return the one column whose values repeat as labels do."""

    def could_be(name: str, column: pa.ChunkedArray) -> bool:
        if name in features or plain_name(name) in _BOOKKEEPING or pa.types.is_nested(column.type):
            return False
        is_discrete = not _is_number(column.type) or _is_whole(column)
        return is_discrete and 1 < _distinct(column) <= len(column) / 2

    return only_label([name for name in table.column_names if could_be(name, table[name])])


def _encode(name: str, column: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    classes, codes = encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices)
    missing = [code for code, label in enumerate(classes) if label in (None, "") or label != label]
    if missing:
        rows = np.flatnonzero(np.isin(codes, missing))
        raise ValueError(
            f"{name!r} has no label in {len(rows):,} rows, from data row {rows[0] + 1}"
        )
    return codes, np.array(classes)


def _class_split(
    columns: dict[str, pa.ChunkedArray], codes: np.ndarray, classes: int
) -> np.ndarray | None:
    """Return each class's part, if a column "split" puts whole classes in train, val and test."""
    column = next((x for name, x in columns.items() if plain_name(name) == "split"), None)
    if column is None or column.null_count or _is_number(column.type):
        return None
    of_rows, parts = _encode("split", column)
    parts, of_classes = np.char.lower(parts.astype(str)), np.zeros(classes, int)
    of_classes[codes] = of_rows
    is_split = {"test"} < set(parts) <= {"train", "val", "test"}
    is_by_class = is_split and (of_classes[codes] == of_rows).all()
    return parts[of_classes] if is_by_class else None


def _features_among(columns: dict[str, pa.ChunkedArray], codes: np.ndarray | None) -> list[str]:
    if lists := [name for name, column in columns.items() if _is_list(column.type)]:
        return [only_features([name for name in lists if not names_ids(name)] or lists)]
    family = _family(list(columns))
    members = set(family)
    numeric = [name for name, x in columns.items() if name not in members and _is_number(x.type)]
    others = [name for name in numeric if not _is_named_record(name, columns[name])]
    is_real = not all(_is_whole(columns[name]) for name in family or others)
    if len(family) > len(others):
        # Beside a run of numbered columns, whole numbers are records of some other kind.
        if doubtful := [name for name in others if not _is_whole(columns[name])]:
            raise ValueError(
                f"it is unclear whether {listed(doubtful)} belong with the features {family[0]!r} "
                f"to {family[-1]!r}; choose with feature_columns= (--feature-columns), where * "
                "stands for any text"
            )
        others = []
    candidates = members.union(others)
    chosen = [
        n for n, x in columns.items() if n in candidates and not _is_record(x, codes, is_real)
    ]
    if not others:  # by number, so that a base file with its columns in another order agrees
        chosen.sort(key=lambda name: int(re.findall(r"\d+", name)[-1]))
    return chosen or [only_features([])]


def _is_named_record(name: str, column: pa.ChunkedArray) -> bool:
    is_measure = plain_name(name).endswith("_index") and not _is_whole(column)  # a refractive one
    return (names_ids(name) and not is_measure) or plain_name(name) in _BOOKKEEPING


def _is_record(column: pa.ChunkedArray, codes: np.ndarray | None, among_reals: bool) -> bool:
    """Return whether a column of whole numbers numbers the rows or the classes."""
    if not _is_whole(column) or column.null_count or len(column) < 4:
        return False
    values = np.from_dlpack(column.combine_chunks())
    distinct = len(np.unique(values))
    if distinct == len(values):
        return (
            among_reals
            or int(values.max()) - int(values.min()) == distinct - 1
            or bool((np.diff(values) > 0).all())
        )
    if codes is None or not among_reals or distinct != codes.max() + 1:
        return False
    of_classes = np.zeros(distinct, values.dtype)
    of_classes[codes] = values
    return bool((of_classes[codes] == values).all())


def _matrix(table: pa.Table) -> np.ndarray:
    if table.num_columns == 1 and _is_list(table.schema[0].type):
        lengths = np.from_dlpack(pc.list_value_length(table[0].drop_null()).combine_chunks())
        if table[0].null_count:
            row = pc.indices_nonzero(table[0].is_null())[0].as_py()
            raise ValueError(f"{table.column_names[0]!r} is empty in data row {row + 1}")
        if row := (lengths != lengths[0]).argmax():
            raise ValueError(
                f"{table.column_names[0]!r} has {lengths[0]} numbers in data row 1, "
                f"but {lengths[row]} in data row {row + 1}"
            )
        values = pa.Table.from_arrays([pc.list_flatten(table[0])], ["values"])
        if (
            values[0].num_chunks == 1
            and not values[0].null_count
            and pa.types.is_floating(values[0].type)
        ):
            return np.from_dlpack(values[0].chunk(0)).reshape(len(table), -1)
        return _matrix(values).reshape(len(table), -1)
    if wrong := [field.name for field in table.schema if not _is_number(field.type)]:
        raise ValueError(f"the feature columns {listed(wrong)} do not hold one number a row")
    kinds = set(table.schema.types)
    kind, dtype = (
        (pa.float32(), np.float32)
        if kinds <= {pa.float16(), pa.float32()}
        else (pa.float64(), np.float64)
    )
    if kinds != {kind}:
        table = table.cast(pa.schema((name, kind) for name in table.column_names))
    require_room(len(table) * table.num_columns * kind.byte_width)
    matrix, filled = np.empty((len(table), table.num_columns), dtype), 0
    for batch in table.to_batches(max(256, 2**18 // table.num_columns)):
        matrix[filled : filled + len(batch)] = batch.to_tensor(null_to_nan=True).to_numpy()
        filled += len(batch)
    return matrix

"""Which of a table's columns are its labels, its ids and its features.

What a column is called comes before what it holds. Where two readings remain, the error has both.
"""

import re
from collections.abc import Container, Sequence

import numpy as np

from fastproto.io.columns import Column
from fastproto.io.names import listed, numbered_run, plain_name, stem
from fastproto.io.vocabulary import meaning, named_features, only

# Excel's serials and yyyymmdd, then Unix time in seconds to nanoseconds, for about 2000 to 2040.
_DATES = [(36e3, 52e3), (2e7, 2.05e7), *((9e8 * 1e3**k, 22e8 * 1e3**k) for k in range(4))]
_LAST_NUMBER = re.compile(r"(\d+)\W*$")
_EMBEDDING = re.compile(r"(\b|_)emb(ed|edding)?s?(\b|_)")
_VECTOR = re.compile(r"(\b|_)vec(tor)?s?(\b|_)")
_SMALL = 4  # so many numbers may be a box, a point or a few scores


def named_labels(columns: Sequence[Column]) -> list[Column]:
    """Return the columns that are called labels. Beside an x, or a label, y is a coordinate."""
    named = [column for column in columns if meaning(column.name) == "labels"]
    has_x = any(plain_name(column.name) == "x" and column.kind == "number" for column in columns)
    return [x for x in named if plain_name(x.name) != "y" or not (has_x or len(named) > 1)]


def find_labels(columns: Sequence[Column], named: Sequence[Column] | None = None) -> Column | None:
    """Return the column that is called the labels, or else the one whose values repeat."""
    run = {*numbered_run(column.name for column in columns if column.kind == "number")}
    found = named_labels(columns) if named is None else [x for x in named if x in columns]
    if len(found) == 2 and is_relabelling(found[0].cells(), found[1].cells()):
        found = [max(found, key=lambda x: (x.kind == "text", len(x.name)))]  # names, not codes
    found = found or [x for x in columns if x.name not in run and _could_label(x)]
    if not found and run and columns[len(columns) // 2].is_real:  # X and y, stacked and numbered
        found = [x for x in (columns[0], columns[-1]) if _could_label(x)]
    index = [x for x in columns if meaning(x.name) == "index" and x.kind == "text"]
    found = found or [*filter(_repeats, index)]
    if not found:
        return None
    only("labels", [column.name for column in found])
    if found[0].is_real and 2 * found[0].distinct > len(found[0].values):
        raise ValueError(
            f"{found[0].name!r} holds real numbers, not classes; name the labels with "
            "label_column= (--label-column)"
        )
    return found[0]


def _could_label(column: Column) -> bool:
    if column.kind not in ("text", "number") or column.is_real:
        return False
    if meaning(column.name) in ("features", "some features", "index", "part", "time", "count"):
        return False
    return meaning(column.name) == "about labels" or _repeats(column)


def _repeats(column: Column) -> bool:
    return 1 < column.distinct <= len(column.values) / 2


def is_relabelling(first: Sequence[object] | np.ndarray, second: np.ndarray) -> bool:
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=False)))


def find_keys(columns: Sequence[Column], index: Container[str] = ()) -> list[Column]:
    """Return the columns that may identify the rows, the likeliest first."""
    named = [x for x in columns if meaning(x.name) in ("id", "index") or x.name in index]
    keys = [column for column in named if column.kind in ("text", "number")]
    return sorted(keys, key=lambda x: (plain_name(x.name) != "id", meaning(x.name) != "id"))


def is_record(column: Column) -> bool:
    """Return whether a column of numbers is called something that is no measurement."""
    said = meaning(column.name)
    return said in ("id", "time") or (said in ("index", "part", "group") and not column.is_real)


def is_plain_number(column: Column) -> bool:
    return column.kind == "number" and not (meaning(column.name) or _numbers_rows(column, None))


def find_features(columns: Sequence[Column], labels: np.ndarray | None) -> list[Column]:
    """Return what is called the embedding, or else the one column of vectors, or the numbers."""
    by_name = {column.name: column for column in columns}
    run = [by_name[name] for name in numbered_run(by_name)]
    run = run if any(column.kind == "number" for column in run) else []
    named = [by_name[name] for name in named_features(by_name)]
    if named := [x for x in named if x.kind != "number" or x.name.lower().startswith("emb")]:
        return _only_reading([[column] for column in named])
    if run and _EMBEDDING.search(stem(run[0].name) or ""):
        return _by_number(run)

    members = set(run)
    numbers = [x for x in columns if x in members or (x.kind == "number" and not is_record(x))]
    vectors = [x for x in columns if x.kind == "vector" and meaning(x.name) != "id"]
    real_widths = [len(x.first_vector) for x in vectors if (x.first_vector % 1).any()]
    widest = max([len(run), *real_widths])
    # Beside something much wider, a few numbers are metadata.
    if readings := [[x] for x in vectors if len(x.first_vector) > min(_SMALL, widest / 4)]:
        is_metadata = len(run) <= _SMALL and 2 * len(numbers) < max(1, widest)
        return _only_reading(readings if is_metadata else [*readings, numbers])
    if len(run) <= _SMALL and (packed := [*filter(_is_packed_vector, columns)]):
        return packed  # to be refused by name
    if not numbers:
        raise ValueError(
            f"it has no columns of numbers to use as features among {listed(by_name)}; "
            "text must first go through fastproto embed"
        )
    return _measurements(numbers, run, labels)


def _is_packed_vector(column: Column) -> bool:
    """Return whether a column such as "text_vector" holds bytes, a struct or long text."""
    name = plain_name(column.name)
    if column.kind in ("number", "vector") or not (_EMBEDDING.search(name) or _VECTOR.search(name)):
        return False
    return any(len(str(cell)) > 100 for cell in column.values[:8].to_pylist())


def _measurements(
    columns: list[Column], run: list[Column], labels: np.ndarray | None
) -> list[Column]:
    has_reals, members = any(column.is_real for column in columns), set(run)
    kept = [x for x in columns if not _numbers_rows(x, labels if has_reals else None)] or columns
    others = [column for column in kept if column not in members]
    if len(run) > len(others):  # an embedding, beside which whole numbers are metadata
        is_embedding = len(run) >= _SMALL and any(x.is_real or x.distinct > 2 for x in run)
        doubtful = [column for column in others if column.is_real or not is_embedding]
        kept = _by_number([column for column in kept if column in members])
    else:
        doubtful = [column for column in others if _may_be_record(column, has_reals)]
    if doubtful and (sure := [column for column in kept if column not in doubtful]):
        name = doubtful[0].name
        raise ValueError(
            f"it is unclear whether to use {listed(x.name for x in doubtful)} beside the features "
            f"({describe(sure)}); say which with feature_columns= (--feature-columns), "
            f"where '+{name}' adds a column, '-{name}' leaves it out, and * stands for any text"
        )
    return kept


def _numbers_rows(column: Column, labels: np.ndarray | None) -> bool:
    """Return whether a column only numbers the rows, or the classes."""
    if column.is_real or column.kind != "number" or len(column.values) < 4:
        return False
    if column.distinct == len(column.values):
        return bool(np.ptp(np.diff(np.sort(column.numbers))) == 0)
    return labels is not None and is_relabelling(column.numbers.tolist(), labels)


def _may_be_record(column: Column, has_reals: bool) -> bool:
    """Return whether a column could as well be a date, a counter or a code as a measurement."""
    values, said = column.numbers, meaning(column.name)
    if said == "moment" or (said in ("code", "about labels") and not column.is_real):
        return True
    if any(low < values[0] and low < values.min() and values.max() < high for low, high in _DATES):
        return True
    steps, lowest = np.diff(values), values.min()
    if len(values) < 8 or column.is_real or column.distinct < 3 or np.median(values) == lowest:
        return len(steps) >= 8 and bool((steps > 0).all())  # a clock
    counts_up = len(set(steps[steps > 0])) == 1 and (values[1:][steps < 0] == lowest).all()
    if counts_up or (steps >= 0).all():
        return True
    # A code never returns to a value that it has left. Nor, in a few rows, need a measurement.
    is_telling = len(values) >= 50 or lowest >= 1e4 or 2 * column.distinct <= len(values)
    return has_reals and is_telling and np.count_nonzero(steps) == column.distinct - 1


def _by_number(run: list[Column]) -> list[Column]:
    return sorted(run, key=lambda column: int(_LAST_NUMBER.findall(column.name)[0]))


def _only_reading(readings: list[list[Column]]) -> list[Column]:
    only("features", [*map(describe, readings)], str)
    return readings[0]


def describe(columns: Sequence[Column]) -> str:
    first, last = columns[0].name, columns[-1].name
    return repr(first) if len(columns) == 1 else f"{len(columns)} columns, {first!r} to {last!r}"

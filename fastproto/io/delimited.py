"""CSV and TSV. The first rows decide the separator, the header and the types; Arrow reads all."""

import contextlib
import csv
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from fastproto.io.layouts import BankArrays, Choices, Path, find_name, names_ids, names_labels
from fastproto.io.limits import require_room
from fastproto.io.tables import asked_columns, from_table, label_by_name, label_by_values

_SAMPLE_ROWS = 24
# A number in any notation, (0.5) and 0.5- too: Arrow then names those that it cannot read.
_NUMBER = re.compile(r"[-+−(]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)[-)%]?", re.I)
_LIST = re.compile(r"(\[|[({](?=.*[,\s]))\s*[-+.\d][-+.,\deE\snaif]*[\])}]")


class _Record(NamedTuple):
    cells: list[str]
    start: int  # in bytes


class _Shape(NamedTuple):
    separator: str
    names: list[str]  # a column with no name is "#" and its number
    start: int  # of the first row of data, in bytes
    sample: list[list[str]]


def read_delimited(path: Path, choices: Choices) -> BankArrays:
    require_room(2 * os.path.getsize(path))
    shape = _find_shape(path)
    choices = choices.for_table(shape.names)
    label = None if choices.has_own_labels else label_by_name(shape.names, choices)
    columns = dict(zip(shape.names, zip(*shape.sample, strict=True), strict=True))
    lists = [name for name, cells in columns.items() if _mostly(_LIST, cells)]
    # An id may turn to letters further down, so it stays text, unless the caller may want it.
    ids = [name for name in columns if names_ids(name) and "".join(columns[name]).isdecimal()]
    texts = label, choices.group_column and find_name(choices.group_column, shape.names)
    free = [
        name
        for name in columns
        if name not in texts and (choices.feature_columns or name not in ids)
    ]
    if choices.has_own_labels and choices.feature_columns:  # nothing else is looked at
        free = asked_columns(shape.names, choices)
    numbers = [
        name
        for name in free
        if _mostly(_NUMBER, columns[name]) and (not lists or choices.feature_columns)
    ]
    decimal = choices.decimal or _find_decimal([cell for name in numbers for cell in columns[name]])
    table = _read(path, shape, dict.fromkeys(numbers, pa.float64()), decimal)
    for name in lists:
        table = table.set_column(shape.names.index(name), name, _parse_lists(name, table[name]))
    # Spreadsheets save an empty row as bare separators.
    is_empty = table[0].is_null()
    for column in table.columns[1:] if table[0].null_count else ():
        is_empty = pc.and_(is_empty, column.is_null())
    kept = pc.invert(is_empty) if pc.any(is_empty).as_py() else None

    def as_written(name: str) -> pa.ChunkedArray:
        text = _read(path, shape, {}, ".", [name])[name] if name in numbers else table[name]
        return pc.utf8_trim_whitespace(text if kept is None else text.filter(kept))

    return from_table(table if kept is None else table.filter(kept), choices, as_written)


def read_label_column(path: Path, rows: int, choices: Choices) -> list[str]:
    """Return the labels of a table whose first row is a header unless it has just `rows` rows."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        lines = file.readlines()
    separator = max(",;\t", key=lines[0].count)
    records = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator)]
    header, *data = (row for row in records if any(row))
    if len(header) == 1:
        is_header = len(data) == rows or (names_labels(header[0]) and header not in data)
        return [",".join(row) for row in (data if is_header else [header, *data])]
    table = pa.table(list(map(list, zip(*data, strict=True))), header)
    return table[label_by_name(header, choices) or label_by_values(table)].to_pylist()


def _mostly(pattern: re.Pattern[str], cells: tuple[str, ...] | list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return 2 * sum(bool(pattern.fullmatch(cell)) for cell in filled) > len(filled)


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _LIST.fullmatch(cell))


def _first_records(path: Path, separator: str, count: int) -> list[_Record]:
    records, start, consumed = [], 0, 0

    def counted(file: Iterable[str]) -> Iterator[str]:
        nonlocal consumed
        for line in file:
            consumed += len(line.encode())
            yield line.removeprefix("\ufeff")

    with open(path, encoding="utf-8", newline="") as file:
        for row in csv.reader(counted(file), delimiter=separator):
            if any(cells := [cell.strip() for cell in row]):
                records.append(_Record(cells, start))
            if len(records) == count:
                break
            start = consumed
    return records


def _find_shape(path: Path) -> _Shape:
    separator = _find_separator(path)
    records = _first_records(path, separator, _SAMPLE_ROWS)
    rows = [cells for cells, _ in records]
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    header, first = _find_header(rows, width)
    sample = [cells for cells in rows[first:] if len(cells) == width]
    if not sample:
        raise ValueError("it has no rows")
    if len(header) == width - 1 and any(cells[-1] for cells in sample):
        header = ["", *header]  # R gives its row names no heading
    names = [name or f"#{c + 1}" for c, name in enumerate((header + [""] * width)[:width])]
    if header and not header[0]:  # nor does pandas its index
        names[0] = "(index)"
    if len(set(names)) < width:
        raise ValueError(f"more than one column is called {Counter(names).most_common(1)[0][0]!r}")
    return _Shape(separator, names, records[first].start, sample)


def _find_separator(path: Path) -> str:
    """Return the separator under which the most text reads as numbers."""
    scores = dict.fromkeys(",;\t|", 0)
    for separator in scores:
        try:
            last = _first_records(path, separator, _SAMPLE_ROWS)[-2:]
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
        except csv.Error:  # a whole line as one huge cell
            continue
        cells = (cell for record in last if len(record.cells) > 1 for cell in record.cells)
        scores[separator] = sum(len(cell) for cell in cells if _is_value(cell))
    if not any(scores.values()):
        raise ValueError("it has no columns of numbers between commas, semicolons, tabs or bars")
    return max(scores, key=scores.__getitem__)


def _find_header(rows: list[list[str]], width: int) -> tuple[list[str], int]:
    """Return the header, if there is one, and the first row of data. Titles come before both."""
    last = [cells for cells in rows if len(cells) == width][-8:]
    values = [c for c in range(width) if 2 * sum(_is_value(row[c]) for row in last) > len(last)]

    def is_data(cells: list[str]) -> bool:
        found = sum(c < len(cells) and _is_value(cells[c]) for c in values)
        return 2 * found >= max(1, len(values)) and (found > 1 or len(cells) == width)

    def is_full(cells: list[str]) -> bool:
        return len(cells) <= width + 1 and sum(map(bool, cells)) >= max(
            2, width - 2, width // 2 + 1
        )

    first = next((i for i, cells in enumerate(rows) if is_data(cells)), 0)
    # A first row of data that is mostly text must not pass for the header.
    while first > 1 and width > 3 and is_full(rows[first - 1]) and is_full(rows[first - 2]):
        first -= 1
    if first and is_full(rows[first - 1]):
        return rows[first - 1], first
    numbers = [cell for cell in rows[first] if _is_value(cell)]
    counting = ([str(base + n) for n in range(len(numbers))] for base in (0, 1))
    # pandas numbers the columns that have no names.
    return (rows[first], first + 1) if len(numbers) > 1 and numbers in counting else ([], first)


def _find_decimal(cells: list[str]) -> str:
    with_comma = [cell for cell in cells if "," in cell]
    if with_comma and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in with_comma):
        raise ValueError(
            f"the comma in {with_comma[0]!r} may mark decimals or thousands; "
            "give decimal=',' (--decimal ,), or save it without thousands separators"
        )
    return "," if len(with_comma) > sum("." in cell for cell in cells) else "."


def _read(
    path: Path,
    shape: _Shape,
    types: Mapping[str, pa.DataType],
    decimal: str,
    only: list[str] | None = None,
) -> pa.Table:
    def on_odd_row(row: arrow_csv.InvalidRow) -> str:
        return "error" if row.text.strip(f' \t"\x1a{shape.separator}') else "skip"

    converting = arrow_csv.ConvertOptions(
        column_types={name: types.get(name, pa.string()) for name in shape.names},
        null_values=[""],  # so that NA is a label, and in a number's place an error
        strings_can_be_null=True,
        decimal_point=decimal,
        include_columns=only,
    )

    def read(handler: Callable[..., str] | None) -> pa.Table:
        # Arrow's threads may outlive the call, and abort the process if they hold a Python object.
        reading = arrow_csv.ReadOptions(
            column_names=shape.names, block_size=2**22, use_threads=handler is None
        )
        parsing = arrow_csv.ParseOptions(
            delimiter=shape.separator, newlines_in_values=True, invalid_row_handler=handler
        )
        with pa.OSFile(os.fspath(path)) as file:
            file.seek(shape.start)
            return arrow_csv.read_csv(file, reading, parsing, converting)

    with contextlib.suppress(pa.ArrowInvalid):
        return read(None)
    try:
        return read(on_odd_row)
    except pa.ArrowInvalid as error:
        text = re.sub(
            r"CSV column #(\d+)", lambda x: f"column {shape.names[int(x[1])]!r}", str(error)
        )
        raise ValueError(text.replace("Row #", "data row ")[:300]) from None


def _parse_lists(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Read "[0.1, 0.2]" as Python writes it, or "[0.1 0.2]" as NumPy does."""
    text = pc.ascii_trim(pc.replace_substring(column, ",", " "), "[](){} \t\r\n")
    try:
        return pc.ascii_split_whitespace(text).cast(pa.list_(pa.float64()))
    except pa.ArrowInvalid as error:
        raise ValueError(f"the lists in {name!r} must hold numbers: {error}") from None

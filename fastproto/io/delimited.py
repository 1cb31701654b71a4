"""CSV and its relatives, read by Arrow."""

import codecs
import contextlib
import os
import re
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fastproto.io import dialect
from fastproto.io.layouts import Choices, Path
from fastproto.io.limits import require_room
from fastproto.io.names import numbered_run
from fastproto.io.tables import DECIMAL, filled_rows
from fastproto.io.vocabulary import NUMBER, meaning

# A cell of a TSV file that opens a quote, and does not end by closing it.
_OPEN_QUOTE = re.compile(rb'"(?<![^\t\r\n]")(?!(?:[^"\t\n]|"")*+"(?:[\t\r\n]|\Z))')


def read_utf8(path: Path, encoding: str | None) -> pa.Buffer:
    """Return a text file's contents, decompressed as its suffix says, in UTF-8 with no BOM."""
    require_room(3 * os.path.getsize(path))
    with pa.input_stream(os.fspath(path)) as stream:
        data = pa.transcoding_input_stream(stream, encoding or "utf-8", "utf-8").read_buffer()
    return data[3:] if data[:3] == codecs.BOM_UTF8 else data


def read_delimited(
    path: Path, choices: Choices, as_text: bool = False, separator: str | None = None
) -> pa.Table:
    """Return the table. Its cells stay text, except, for speed, those that look like features."""
    data = read_utf8(path, choices.encoding)
    if not re.search(rb"\S", memoryview(data)):
        raise ValueError("it is empty")
    if as_text and re.match(rb"\w+\r?\n", memoryview(data)):  # under one word, commas are text
        separator = dialect.NO_SEPARATOR
    separator = separator or dialect.find_separator(memoryview(data))
    if separator == " " and re.search(rb"(?m)^ |  | \r?$", memoryview(data)):  # aligned columns
        lines = (b" ".join(line.split()) for line in data.to_pybytes().splitlines())
        data = pa.array([b"\n".join(lines)], pa.large_binary())[0].as_buffer()
    if separator == "\t" and _OPEN_QUOTE.search(memoryview(data)):
        with contextlib.suppress(ValueError):  # most programs that write TSV do not quote
            return _parse(data, separator, False, choices, as_text)
    try:
        table = _parse(data, separator, True, choices, as_text)
    except ValueError:
        _check_quotes(data, separator)
        raise
    texts = (column for column in table.itercolumns() if column.type == pa.string())
    if any(pc.any(pc.match_substring(column, "\n")).as_py() for column in texts):
        _check_quotes(data, separator)
    return table


def _check_quotes(data: pa.Buffer, separator: str) -> None:
    """Refuse a quote that is left open, as it joins the rows after it into one cell."""
    ends = rf"{separator}\r\n"
    closed = rf'"(?:[^"\n]++|"")*+"|"(?:[^"]++|"")*+"(?= *[{ends}]|\Z)'
    found = re.match(rf'(?:[^"]++|(?<=[^{ends}])"|{closed})*+'.encode(), memoryview(data))
    if found and found.end() < len(data):
        line = data[: found.end()].to_pybytes().count(b"\n") + 1
        raise ValueError(f"a cell in line {line:,} opens a quote, and does not close it")


def _parse(
    data: pa.Buffer, separator: str, quoted: bool, choices: Choices, as_text: bool
) -> pa.Table:
    records = dialect.first_records(memoryview(data), separator, quoted)
    header, first = dialect.find_header(records, choices.header)
    if first == len(records):
        raise ValueError("it has no rows")
    width = dialect.usual_width(records[first:])[0]
    sample = [record.cells for record in records[first:] if len(record.cells) == width]
    if len(header) == width - 1 and any(cells[-1] for cells in sample):
        header = ["", *header]  # R gives its row names no heading
    if any(header[width:]) or 0 < len(header) < width - 1:
        raise ValueError(f"its header has {len(header)} columns, but its rows have {width}")
    names = [name or f"#{c + 1}" for c, name in enumerate((header + [""] * width)[:width])]
    for level in range(next((c for c, name in enumerate(header) if name), 0)):
        names[level] = f"(index {level + 1})" if level else "(index)"  # nor does pandas its index

    decimal = choices.decimal or "."
    if not (as_text or choices.decimal):
        decimal = dialect.find_decimal([cell for cells in sample for cell in cells])
    numbers = set() if as_text else _likely_features(names, sample[-1], choices)

    def read(numbers: set[str], on_odd_row: Callable[[csv.InvalidRow], str] | None) -> pa.Table:
        # Arrow's threads may outlive the call, and abort the process if they hold a Python object.
        reading = csv.ReadOptions(column_names=names, block_size=2**22, use_threads=not on_odd_row)
        parsing = csv.ParseOptions(
            delimiter=separator,
            quote_char=quoted and '"',
            newlines_in_values=quoted,
            ignore_empty_lines=width > 1,
            invalid_row_handler=on_odd_row,
        )
        converting = csv.ConvertOptions(
            column_types={name: pa.float64() if name in numbers else pa.string() for name in names},
            null_values=[""],  # so that NA is a label, and in a number's place an error
            strings_can_be_null=True,
            decimal_point=decimal,
        )
        return csv.read_csv(data[records[first].start :], reading, parsing, converting)

    try:
        table = read(numbers, None)
    except pa.ArrowInvalid:  # as text, a bad cell matters only in a column that is used
        try:
            table = read(
                set(), lambda row: "error" if row.text.strip(f' \t"\x1a{separator}') else "skip"
            )
        except pa.ArrowInvalid as error:
            str(memoryview(data), "utf-8")  # raises if the encoding is the cause
            raise ValueError(str(error).replace("Row #", "data row ")[:300]) from None
    last = len(table) - filled_rows(table)[::-1].argmax()  # empty rows at the end are no rows
    return table[:last].replace_schema_metadata({DECIMAL: decimal})


def _likely_features(names: list[str], cells: list[str], choices: Choices) -> set[str]:
    run = set(numbered_run(names))
    asked = {
        str(x).casefold() for x in (choices.label_column, choices.group_column, choices.id_column)
    }
    return {
        name
        for name, cell in zip(names, cells, strict=True)
        if NUMBER.fullmatch(cell) and (name in run or not cell.isdecimal())
        if name.casefold() not in asked and meaning(name) is None
    }

"""The separator, the header and the decimal mark of a text table, from its first rows."""

import re
from collections import Counter
from itertools import chain, islice
from typing import NamedTuple

from fastproto.io.vocabulary import NUMBER, VECTOR, is_value, meaning

NO_SEPARATOR = "\x1f"  # for a file of one column
_SAMPLE_ROWS = 24


class Record(NamedTuple):
    cells: list[str]
    start: int  # in bytes
    is_comment: bool


def first_records(data: memoryview, separator: str, quoted: bool) -> list[Record]:
    """Split the first lines that are not blank. The csv module would refuse a long cell."""
    quotes = r'(?: *+"(?:[^"]++|"")*+")?+' if quoted else ""
    cell = rf"{quotes}[^{separator}\r\n]*+"
    lines = re.finditer(rf"(?:{cell}[{separator}])*+{cell}".encode(), data)
    records = []
    for line in islice((line for line in lines if line[0].strip()), _SAMPLE_ROWS):
        text = line[0].decode().removeprefix("# ")  # as np.savetxt marks its header
        cells = [x.strip() for x in re.findall(rf"({cell})[{separator}]", text + separator)]
        cells = [x[1:-1].replace('""', '"').strip() if x[:1] == x[-1:] == '"' else x for x in cells]
        records.append(Record(cells, line.start(), line[0].startswith(b"# ")))
    return records


def usual_width(records: list[Record]) -> tuple[int, int]:
    """Return the commonest number of cells, a late row's in a tie, and how many rows have it."""
    return Counter(len(record.cells) for record in reversed(records)).most_common(1)[0]


def find_separator(data: memoryview) -> str:
    """Return the separator that gives the most rows one width. Spaces can only part numbers."""
    lines = [record.cells[0] for record in first_records(data, NO_SEPARATOR, False)]
    is_named = lines[0].isidentifier() and meaning(lines[0]) == "features"
    if re.fullmatch(r"\[[^\]]*\]+", lines[-1]) or (is_named and all(map(VECTOR.match, lines[1:]))):
        return NO_SEPARATOR  # a list on each line
    if re.match(r'"?[^",;|\t]*" "[^"]', lines[0]):  # R's header; its labels may have commas
        return " "
    shapes = {mark: usual_width(first_records(data, mark, mark != "\t")) for mark in "\t;|,"}
    if rows := {mark: count for mark, (width, count) in shapes.items() if width > 1}:
        return max(rows, key=rows.__getitem__)
    last = [cell for cell in first_records(data, " ", True)[-1].cells if cell]
    numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in last)
    return " " if len(last) > 1 and 2 * numbers >= len(last) else NO_SEPARATOR


def find_header(records: list[Record], has_header: bool | None) -> tuple[list[str], int]:
    """Return the header, if there is one, and the first row of data. Titles come before both."""
    rows, width = [record.cells for record in records], usual_width(records)[0]

    def is_title(cells: list[str]) -> bool:
        is_short = 2 * sum(map(bool, cells)) <= width and not (len(cells) == width and cells[-1])
        return (is_short or abs(len(cells) - width) > 1) and sum(map(is_value, cells)) < 2

    first = next((place for place, cells in enumerate(rows) if not is_title(cells)), 0)
    if width < 4 and rows[first + 1 :] and _has_names(rows[first + 1]) > _has_names(rows[first]):
        first += 1  # a title as wide as the table
    below = [cells for cells in rows[first + 1 :] if len(cells) >= len(rows[first]) and any(cells)]
    if _is_header(rows[first], below) if has_header is None else has_header:
        return rows[first], first + 1
    is_plain = first and has_header is None and not records[first - 1].is_comment
    if is_plain and sum(map(bool, rows[first - 1])) > 1:
        return rows[first - 1], first  # no title, but a header of the wrong width
    while first and not any(rows[first - 1]):
        first -= 1
    return [], first


def _has_names(cells: list[str]) -> bool:
    return any(len(cell) > 1 and meaning(cell) in ("features", "labels", "id") for cell in cells)


def _is_header(cells: list[str], below: list[list[str]]) -> bool:
    """A header has text above values, or numbers unlike those of every row below it."""
    cells = [""] * (len(below[-1]) - len(cells)) + cells if below else cells  # R's row names
    places = [c for c, cell in enumerate((below or [cells])[-1]) if is_value(cell)]
    numbers = [c for c in places if is_value(cells[c])]
    words = {cell for cell in cells if cell and not is_value(cell)}
    if 2 * len(numbers) <= len(places):
        return True
    if any(words.intersection(row) for row in below):
        return False
    own, *others = ([row[c] for c in numbers if c < len(row)] for row in (cells, *below))
    counting = ([str(base + n) for n in range(len(own))] for base in (0, 1))  # as pandas names them
    if _has_names(cells) or (own in counting and (own[1:] or not _are_whole([*chain(*others)]))):
        return True
    are_distinct = others and len(set(own)) == len(own)
    # So many numbers could not be alone in being whole, or in order, by chance.
    for test, enough in ((_are_whole, 4), (_are_in_order, 8)):
        is_odd = are_distinct and test(own) and not any(map(test, others))
        if is_odd and len(own) >= enough:
            return True
        if is_odd and _are_whole(own) and len(own) >= enough / 2:
            raise ValueError(
                f"its first row, {', '.join(cells)}, may be a header or data; "
                "give header=True or False (--header, --no-header)"
            )
    return False


def _are_whole(cells: list[str]) -> bool:
    return "".join(cells).isdecimal()


def _are_in_order(cells: list[str]) -> bool:
    """Return whether they are distinct and rise or fall, as wavelengths and wavenumbers do."""
    values = [float(cell) for cell in cells if re.fullmatch(r"\d+\.?\d*", cell)]
    return len(set(values)) == len(cells) and sorted(values) in (values, values[::-1])


def find_decimal(cells: list[str]) -> str:
    with_comma = [cell for cell in cells if "," in cell and NUMBER.fullmatch(cell)]
    with_point = [cell for cell in cells if "." in cell]
    if len(with_comma) <= sum(bool(NUMBER.fullmatch(x)) for x in with_point[: 2 * len(with_comma)]):
        return "."
    if all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in with_comma):
        raise ValueError(
            f"the comma in {with_comma[0]!r} may mark decimals or thousands; "
            "give decimal=',' (--decimal ,), or save it without thousands separators"
        )
    return ","

"""A titled table, as text for a terminal, as HTML for a notebook, and as data."""

import csv
import io
import math
import re
from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np

from fastproto.io.atomic import atomic_write
from fastproto.io.layouts import Path
from fastproto.io.limits import optional


class Report(NamedTuple):
    title: Sequence[str]  # lines
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def text(self) -> str:
        grid = [self.header, *self.rows]
        first, *widths = (max(map(len, column)) for column in zip(*grid, strict=True))
        lines = [
            "   ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in grid
        ]
        table = "\n".join(line.rstrip() for line in lines)
        return "\n\n".join(filter(None, ["\n".join(self.title), table, "\n".join(self.notes)]))

    def html(self) -> str:
        def paragraph(lines: Sequence[str]) -> str:
            return f"<p>{'<br>'.join(map(escape, lines))}</p>" if lines else ""

        def row(tag: str, cells: Sequence[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "".join(row("td", cells) for cells in self.rows)
        table = f"<table><thead>{row('th', self.header)}</thead><tbody>{body}</tbody></table>"
        return paragraph(self.title) + table + paragraph(self.notes)


class Printable:
    """Shows itself as its reports."""

    def _reports(self) -> Sequence[Report]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(report.text() for report in self._reports())

    def _repr_html_(self) -> str:
        return "".join(report.html() for report in self._reports())


class Tabular(Printable):
    """Also has its figures as one record for each row of a table."""

    def _records(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def to_frame(self) -> Any:
        """Return the figures as a pandas DataFrame, with a row for each method and shot."""
        return optional("pandas", "to_frame").DataFrame(self._records())

    def to_csv(self, path: Path) -> None:
        """Write the same table as CSV, atomically. No cell can run as a spreadsheet's formula."""
        write_csv(path, self._records())


def write_csv(path: Path, records: list[dict[str, Any]]) -> None:
    with atomic_write(path) as file:
        file.write(as_csv(records, "\r\n").encode())


def as_csv(records: list[dict[str, Any]], line_end: str) -> str:
    text, rows = io.StringIO(), [[*records[0]], *([*record.values()] for record in records)]
    csv.writer(text, lineterminator=line_end).writerows(
        [_inert(cell) for cell in row] for row in rows
    )
    return text.getvalue()


def _inert(cell: Any) -> Any:
    if not isinstance(cell, str) or re.fullmatch(r"[+-][0-9]+(\.[0-9]+)?", cell):  # a label like -1
        return cell
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def records_of(**columns: Any) -> list[dict[str, Any]]:
    """Return rows from columns, of which a single value serves every row."""
    filled = [column.tolist() for column in np.broadcast_arrays(*columns.values())]
    return [dict(zip(columns, row, strict=True)) for row in zip(*filled, strict=True)]


def percent(value: float, interval: float = math.nan, sign: str = "") -> str:
    figure = f"{100 * value:{sign}.2f}"
    return figure if math.isnan(interval) else f"{figure} ± {100 * interval:.2f}"


def plain(values: Any) -> Any:
    """Return numbers as JSON holds them: lists of floats, with None for what is not finite."""
    array = np.asarray(values, np.float64)
    return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()

"""A titled table: as text for a terminal, HTML for a notebook, markup for a paper, and data."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastproto.io.atomic import atomic_write
from fastproto.io.layouts import Path
from fastproto.io.limits import optional
from fastproto.results.markup import BEST, LATEX, MARKDOWN, Markup

if TYPE_CHECKING:
    import pandas  # type: ignore[import-untyped, unused-ignore]


class Report(NamedTuple):
    title: Sequence[str]  # lines
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    marks: Mapping[tuple[int, int], str] = {}  # by (row, column); the header is row -1
    legend: Mapping[str, str] = {}  # what the marks of the winners mean
    labels: int = 1  # how many of the first columns hold names

    def text(self) -> str:
        blank = " " if self.marks else ""  # keeps figures with and without marks in line
        grid = [
            [cell + self.marks.get((r, c), blank) for c, cell in enumerate(row)]
            for r, row in enumerate([self.header, *self.rows], -1)
        ]
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        aligns = [str.ljust] * self.labels + [str.rjust] * (len(widths) - self.labels)
        lines = [
            "   ".join(pad(x, n) for pad, x, n in zip(aligns, row, widths, strict=True))
            for row in grid
        ]
        table, notes = "\n".join(line.rstrip() for line in lines), "\n".join(self._all_notes({}))
        return "\n\n".join(filter(None, ["\n".join(self.title), table, notes]))

    def html(self) -> str:
        def paragraph(lines: Sequence[str]) -> str:
            return f"<p>{'<br>'.join(map(escape, lines))}</p>" if lines else ""

        def cell(text: str, mark: str) -> str:
            return f"<b>{escape(text)}{mark}</b>" if mark == BEST else escape(text) + mark

        def row(tag: str, r: int, texts: Sequence[str]) -> str:
            cells = (cell(text, self.marks.get((r, c), "")) for c, text in enumerate(texts))
            return f"<tr>{''.join(f'<{tag}>{each}</{tag}>' for each in cells)}</tr>"

        head, body = row("th", -1, self.header), (row("td", *each) for each in enumerate(self.rows))
        table = f"<table><thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"
        return paragraph(self.title) + table + paragraph(self._all_notes({}))

    def marked_up(self, markup: Markup, names: Mapping[str, str]) -> str:
        def cell(r: int, c: int, text: str) -> str:
            shown = markup.marked.get(self.marks.get((r, c), ""), "{}")
            return shown.format(markup.escape(names.get(text, text)))

        grid = [
            [cell(r, c, text) for c, text in enumerate(row)]
            for r, row in enumerate([self.header, *self.rows], -1)
        ]
        # A single result names its method at the start of a line of its title.
        title = [
            next((names[k] + line[len(k) :] for k in names if line.startswith(f"{k}, ")), line)
            for line in self.title
        ]
        title, notes = ([*map(markup.escape, x)] for x in (title, self._all_notes(markup.legend)))
        return markup.table(title, grid, notes, self.labels)

    def _all_notes(self, mark_names: Mapping[str, str]) -> list[str]:
        legend = "; ".join(f"{mark_names.get(k, k)} {text}" for k, text in self.legend.items())
        return [f"{legend}."] * bool(legend) + list(self.notes)


class Printable:
    """Shows itself as its reports."""

    def _reports(self) -> Sequence[Report]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(report.text() for report in self._reports())

    def _repr_html_(self) -> str:
        return "".join(report.html() for report in self._reports())

    def to_latex(self, names: Mapping[str, str] | None = None) -> str:
        """Return the tables in LaTeX, for the booktabs package, with the winners in bold.

        `names` maps methods, models or headings to what to call them. All text is escaped.
        """
        return "\n\n".join(report.marked_up(LATEX, names or {}) for report in self._reports())

    def to_markdown(self, names: Mapping[str, str] | None = None) -> str:
        """Return the tables in Markdown, as `to_latex` does in LaTeX."""
        return "\n\n".join(report.marked_up(MARKDOWN, names or {}) for report in self._reports())


class Tabular(Printable):
    """Also has its figures as one record for each row of a table."""

    def _records(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def to_frame(self) -> "pandas.DataFrame":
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

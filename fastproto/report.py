"""A titled table, as text for a terminal and as HTML for a notebook."""

import math
from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np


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


def percent(value: float, interval: float = math.nan, sign: str = "") -> str:
    figure = f"{100 * value:{sign}.2f}"
    return figure if math.isnan(interval) else f"{figure} ± {100 * interval:.2f}"


def plain(values: Any) -> Any:
    """Return numbers as JSON holds them: lists of floats, with None for what is not finite."""
    array = np.asarray(values, np.float64)
    return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()

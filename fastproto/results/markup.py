"""A table in LaTeX or Markdown, in which every cell stays text."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

BEST, CLOSE, TRANSDUCTIVE = "*", "~", "†"  # the marks that a cell may have

Grid = Sequence[Sequence[str]]  # the header, then the rows


class Markup(NamedTuple):
    escape: Callable[[str], str]
    marked: Mapping[str, str]  # how each mark shows, around a cell's text {}
    legend: Mapping[str, str]  # what to call the marks that are not shown as themselves
    table: Callable[[Sequence[str], Grid, Sequence[str], int], str]


_LATEX_SIGNS = {sign: "\\" + sign for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, the \\ before it would take these for its own arguments.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"$\dagger$",
}


def _escape_latex(text: str) -> str:
    escaped = " ".join(text.split()).translate(str.maketrans(_LATEX_SIGNS))
    return re.sub(r"-(?=-)", "-{}", escaped)  # two hyphens would become a dash


def _latex_table(title: Sequence[str], grid: Grid, notes: Sequence[str], labels: int) -> str:
    header, *rows = (" & ".join(row) + r" \\" for row in grid)
    caption = " ".join(["; ".join(title) + "."] * bool(title) + list(notes))
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{caption}}}",
            rf"\begin{{tabular}}{{{'l' * labels}{'r' * (len(grid[0]) - labels)}}}",
            *[r"\toprule", header, r"\midrule", *rows, r"\bottomrule"],
            r"\end{tabular}",
            r"\end{table}",
        ]
    )


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(text.split()))


def _markdown_table(title: Sequence[str], grid: Grid, notes: Sequence[str], labels: int) -> str:
    rule = [":--"] * labels + ["--:"] * (len(grid[0]) - labels)
    table = "\n".join(f"| {' | '.join(row)} |" for row in (grid[0], rule, *grid[1:]))
    return "\n\n".join(filter(None, ["; ".join(title), table, " ".join(notes)]))


LATEX = Markup(
    _escape_latex,
    {BEST: r"\textbf{{{}}}", CLOSE: r"\underline{{{}}}", TRANSDUCTIVE: r"{}$^\dagger$"},
    {BEST: "Bold:", CLOSE: "underlined:"},
    _latex_table,
)
MARKDOWN = Markup(
    _escape_markdown,
    {BEST: "**{}**", CLOSE: "*{}*", TRANSDUCTIVE: "{}†"},
    {BEST: "Bold:", CLOSE: "italic:"},
    _markdown_table,
)

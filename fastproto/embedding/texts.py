"""Finding the texts of a table or a text file."""

import re
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from fastproto.io import read_annotations, read_table
from fastproto.io.names import find_name, listed
from fastproto.io.vocabulary import meaning

_TEXT_NAME = re.compile(r"(text|sentence|utterance|document|content|message|review|query)s?", re.I)
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?", re.I)


class Columns(NamedTuple):
    """The caller's names for a table's columns."""

    text: str | None = None
    label: str | None = None
    id: str | None = None


def read_lines(path: Path, encoding: str | None) -> list[str]:
    """Return the lines of a .txt file, without the blank ones at its end."""
    try:
        return path.read_text(encoding or "utf-8-sig").rstrip().split("\n")
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} cannot be read as {encoding or 'UTF-8'} ({error}); "
            "name its encoding with encoding= (--encoding)"
        ) from None


def table_texts(
    table: pa.Table, columns: Columns, with_labels: bool
) -> tuple[list[object], list[object] | None, list[object] | None]:
    """Return a table's texts, its labels and its ids."""
    content = _text_column(table, columns)
    if not with_labels:  # then they may be blank, or in several columns
        kept = {content, columns.id and find_name(columns.id, table.column_names)}
        table = table.select([n for n in table.column_names if n in kept or meaning(n) == "id"])
    labels, ids = read_annotations(
        table, content, columns.label if with_labels else None, columns.id
    )
    return table[content].to_pylist(), labels if with_labels else None, ids


def _text_column(table: pa.Table, columns: Columns) -> str:
    names = table.column_names
    if columns.text is not None:
        return find_name(columns.text, names)
    chosen = [name.casefold() for name in (columns.label, columns.id) if name]
    free = [name for name in names if name.casefold() not in chosen]
    if len(named := [name for name in free if _TEXT_NAME.fullmatch(name.strip())]) == 1:
        return named[0]
    # With no name that is known, the "header" could be the first of the texts.
    others = [name for name in free if meaning(name) is None]
    if len(others) == 1 < len(names):
        return others[0]
    raise ValueError(
        f"the text could be in any of the columns {listed(named or names)}; "
        "name it with text_column= (--text-column). The first row must hold the columns' names"
    )


def holds_text(path: Path, dim: int, encoding: str | None) -> bool:
    """Return whether a table or a .txt file has text, and not rows of `dim` features."""
    if path.suffix.lower() == ".txt":
        last = read_lines(path, encoding)[-1]
    else:
        table = read_table(path, encoding=encoding)
        last = " ".join(str(column[-1].as_py()) for column in table.columns if len(column))
    words, numbers = _NUMBER.subn("", last)
    return numbers < dim and any(map(str.isalpha, words))

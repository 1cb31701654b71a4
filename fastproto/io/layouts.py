"""What a reader is told about a file, and what it returns."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Choices:
    """What the caller has settled; `load` describes the first seven."""

    label_column: str | None = None
    feature_columns: str | Sequence[str] | None = None
    id_column: str | None = None
    group_column: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None
    needs_labels: bool = True  # not so for rows to predict on, or with labels from elsewhere
    known_columns: Sequence[str] | None = None  # of the features that these must match

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}")

    @property
    def patterns(self) -> Sequence[str]:
        columns = self.feature_columns or ()
        return [columns] if isinstance(columns, str) else list(map(str, columns))


class BankArrays(NamedTuple):
    features: Any  # [n, D], [classes, rows, D] or {label: rows}
    labels: Any = None  # [n]
    class_names: np.ndarray | None = None  # [C], which the labels index
    split: np.ndarray | None = None  # [C], likewise
    groups: Any = None  # [n]
    ids: Any = None  # [n]
    keys: Mapping[str, Any] = {}  # every column [n] that a second file might be joined on
    columns: list[str] | None = None  # [D], for a table with a column a feature
    model: str | None = None
    class_embeddings: Mapping[Any, Any] | None = None
    note: str | None = None  # on what the reader chose

"""From what a public call was given to checked banks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.data.arrays import Array, Labels, SupportsArray, as_tensor, squeezed
from fastproto.data.bank import FeatureBank
from fastproto.io.files import is_path, names_column, read_bank
from fastproto.io.frames import is_table
from fastproto.io.layouts import Choices, Path
from fastproto.io.named_arrays import shape_of
from fastproto.io.names import column_order

# A bank, a file, a table, [classes, rows, D], [n, D] or {label: [rows, D]}.
Features = FeatureBank | Path | Array | Mapping[Any, Array]
# A second set of features may bring its labels, and its groups, in a tuple.
SecondFeatures = (
    Features
    | tuple[Features, Labels | Path | None]
    | tuple[Features, Labels | Path | None, Labels | Path | None]
)


def load(
    path: Path | SupportsArray,
    labels: Labels | Path | None = None,
    *,
    groups: Labels | Path | None = None,
    label_column: str | None = None,
    feature_columns: str | Sequence[str] | None = None,
    id_column: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
) -> FeatureBank:
    """Read a feature bank from a file, or from a table in memory. No code in a file is run.

    Args:
        path: CSV, TSV, JSON Lines, Parquet, Arrow, .npz, .npy (memory-mapped), .pt, .safetensors,
            HDF5, .mat or a pickle; or a table of pandas, polars, Arrow or Hugging Face.
        labels: the labels, or a second file or table, which is joined by id if both have one.
        groups: each row's group, a second file that holds them, or their column or array.
        label_column: the column or array of labels, where the file leaves that open.
        feature_columns: likewise for the features: names, or patterns such as "emb_*". With
            signs, as in ["+year", "-site"], they add to and take from the usual choice.
        id_column: likewise for the rows' ids.
        decimal: "." or ",", where a CSV file leaves that open.
        encoding: that of the text files, if it is not UTF-8.
        header: whether a CSV file's first row names its columns, where it leaves that open.

    Returns:
        The bank, whose `note` says what was read as what. It has no labels if the file has none.

    Raises:
        ValueError: if the file is damaged, or can be read in two ways. The message then names the
            argument that settles it.
        OSError: if it cannot be opened.

    Example:
        bank = fastproto.load("calls.csv", label_column="species", groups="recording")
    """
    choices = Choices(label_column, feature_columns, id_column, None, decimal, encoding, header)
    return FeatureBank.from_arrays(read_bank(path, labels, groups, choices))


class Rows(NamedTuple):
    """Rows to label or transform, in the order given. Their values are not yet checked."""

    features: Tensor  # [n, D]
    ids: np.ndarray | None = None  # [n]
    model: str | None = None
    columns: list[str] | None = None  # [D]


def as_rows(given: Features, columns: Iterable[str] | None = None, **reading: Any) -> Rows:
    """Return the rows of any form of features, with their columns matched to `columns` by name.

    `reading` takes the options of `load`. An array is returned in whatever shape it has.
    """
    wanted = None if columns is None else list(columns)
    if is_path(given) or is_table(given):
        choices = Choices(**reading, needs_labels=False, known_columns=wanted)
        arrays = read_bank(given, None, None, choices)
        if isinstance(arrays.features, Mapping):
            return Rows(FeatureBank(arrays.features).features)
        rows = as_tensor(arrays.features, "the features")
        rows = squeezed(rows) if arrays.labels is not None or rows.ndim > 3 else rows
        if rows.ndim not in (2, 3) or rows.numel() == 0:
            raise ValueError(f"the features must have shape [n, D], not {list(rows.shape)}")
        rows, names = rows.flatten(0, -2), arrays.columns
        if (order := column_order(names, wanted)) is not None:
            rows, names = rows[:, order], wanted
        return Rows(rows, arrays.ids, arrays.model, names)
    if isinstance(given, FeatureBank | Mapping):
        bank = as_bank(given).with_columns(wanted)
        return Rows(bank.features, bank.ids, bank.model, bank.columns)
    return Rows(as_tensor(given, "features"))


def check_same_model(name: str, model: str | None, expected: str | None) -> None:
    """Refuse features `name` if they are known to come from another model than `expected`."""
    if model and expected and model != expected:
        raise ValueError(f"{name} came from the model {model!r}, but must come from {expected!r}")


def as_bank(
    features: Any,
    labels: Any = None,
    groups: Any = None,
    columns: Iterable[str] | None = None,
    **reading: Any,
) -> FeatureBank:
    """Return a bank from any form of features, with its columns matched to `columns` by name.

    `reading` takes the options of `load`.
    """
    wanted = None if columns is None else list(columns)
    if not isinstance(features, FeatureBank):
        arrays = read_bank(features, labels, groups, Choices(**reading, known_columns=wanted))
        return FeatureBank.from_arrays(arrays).with_columns(wanted)
    if labels is None:
        bank = features
    elif features.has_labels:
        raise ValueError("labels cannot be given with a FeatureBank, which has its own")
    else:
        bank = features.with_labels(labels)
    return (bank if groups is None else bank.with_groups(groups)).with_columns(wanted)


def as_second_bank(name: str, given: Any, first: FeatureBank, groups: Any = None) -> FeatureBank:
    """Return the argument `name`: features in any form, or a tuple with their labels and groups."""
    is_tuple = (
        isinstance(given, tuple | list) and len(given) in (2, 3) and _holds_labels(*given[:2])
    )
    features, labels, groups = (*given, None)[:3] if is_tuple else (given, None, groups)
    bank = as_bank(features, labels, groups, first.columns)
    check_same_model(name, bank.model, first.model)
    if bank.dim != first.dim:
        raise ValueError(f"{name} has width {bank.dim}, but the features have width {first.dim}")
    return bank


def _holds_labels(first: Any, second: Any) -> bool:
    """Return whether `second` labels `first`, and is not the rows of a second class."""
    if second is None or is_path(second) or is_table(second):
        return True
    item = np.shape(next(iter(second), []))
    return item == () or (item == (1,) and shape_of(first)[1:] != (1,))


class Banks(NamedTuple):
    """A call's features, and its query pool, if it has one, on the same device in the same type."""

    support: FeatureBank
    pool: FeatureBank | None

    @classmethod
    def of(cls, features: Any, labels: Any, groups: Any, query_pool: Any, device: Any) -> Self:
        bank = as_bank(features, labels, groups)
        bank = bank if device is None else bank.to(device)
        if query_pool is None:
            return cls(bank, None)
        in_file = (is_path(query_pool) or is_table(query_pool)) and names_column(groups)
        pool = as_second_bank("query_pool", query_pool, bank, groups if in_file else None)
        dtype = torch.promote_types(bank.table.rows.dtype, pool.table.rows.dtype)
        return cls(bank.widened(dtype), pool.to(bank.device).widened(dtype))

    @property
    def query(self) -> FeatureBank:
        return self.support if self.pool is None else self.pool

    def to(self, device: torch.device) -> "Banks":
        return Banks(self.support.to(device), None if self.pool is None else self.pool.to(device))

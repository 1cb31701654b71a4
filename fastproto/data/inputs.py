"""From what a public call was given to checked banks."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.data.arrays import Array, Labels, as_tensor
from fastproto.data.bank import FeatureBank
from fastproto.data.labels import label_array
from fastproto.io.files import read_bank, read_labels
from fastproto.io.layouts import Choices, Path

# A bank, a file, a table, [classes, rows, D], [n, D] or {label: [rows, D]}.
Features = FeatureBank | Path | Array | Mapping[Any, Array]
# A second set of features may bring its labels, and its groups, in a tuple.
SecondFeatures = (
    Features
    | tuple[Features, Labels | Path | None]
    | tuple[Features, Labels | Path | None, Labels | Path | None]
)


def load(
    path: str | os.PathLike[str],
    labels: Any = None,
    *,
    groups: Any = None,
    label_column: str | None = None,
    feature_columns: str | Sequence[str] | None = None,
    id_column: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> FeatureBank:
    """Read a feature bank from a file. No code in the file is run.

    Args:
        path: .npz, .npy (memory-mapped), .pt, .safetensors, HDF5, a pickle, Parquet, CSV or TSV.
        labels: the labels, or a second file that holds them.
        groups: each row's group, a second file that holds them, or their column or array.
        label_column: the column or array of labels, where the file leaves that open.
        feature_columns: likewise for the features: names, or patterns such as "emb_*".
        decimal: "." or ",", where a CSV file leaves that open.
    """
    choices = Choices.checked(label_column, feature_columns, decimal)
    choices = choices._replace(group_column=groups if names_column(groups) else None)
    if labels is None:
        arrays = read_bank(path, choices)
    else:
        arrays = read_bank(path, choices._replace(label_column=None, has_own_labels=True))
        if isinstance(labels, str | os.PathLike):
            labels = read_labels(labels, len(arrays.features), choices)
        arrays = arrays._replace(labels=labels)
    split = None if arrays.split is None else dict(enumerate(arrays.split.astype(str).tolist()))
    if groups is None or choices.group_column:
        groups = arrays.groups
    elif isinstance(groups, str | os.PathLike):
        groups = read_labels(groups, len(arrays.features), Choices())
    bank = FeatureBank(
        arrays.features,
        arrays.labels,
        split=split,
        groups=groups,
        ids=arrays.ids,
        model=arrays.model,
        class_embeddings=arrays.class_embeddings,
    )
    if arrays.class_names is not None:
        # Naming the classes after indexing them keeps two that share a name apart.
        bank.index.names = label_array(arrays.class_names[bank.index.names].tolist())
    bank.note, bank.columns = arrays.note, arrays.columns
    return bank


class Rows(NamedTuple):
    """Rows to label or transform, in the order given. Their values are not yet checked."""

    features: Tensor  # [n, D]
    ids: np.ndarray | None = None  # [n]
    model: str | None = None
    columns: list[str] | None = None  # [D]


def as_rows(given: Features, columns: Sequence[str] | None = None, **reading: Any) -> Rows:
    """Return the rows of any form of features, with their columns matched to `columns` by name."""
    columns = None if columns is None else list(columns)
    if isinstance(given, FeatureBank):
        bank = given.with_columns(columns)
        return Rows(bank.features, bank.ids, bank.model, bank.columns)
    if not isinstance(given, str | os.PathLike):
        return Rows(as_tensor(given, "features"))
    choices = Choices.checked(*map(reading.get, ("label_column", "feature_columns", "decimal")))
    arrays = read_bank(given, choices._replace(has_own_labels=True, known_columns=columns))
    if isinstance(arrays.features, Mapping):
        return Rows(FeatureBank(arrays.features).features)
    rows = as_tensor(arrays.features, f"the features of {given}")
    if rows.ndim not in (2, 3) or rows.numel() == 0:
        raise ValueError(f"{given} must hold features [n, D], not {list(rows.shape)}")
    return Rows(rows.flatten(0, -2), arrays.ids, arrays.model, arrays.columns)


def load_rows(path: Path, known_columns: Sequence[str] | None, **layout: Any) -> Tensor:
    return as_rows(path, known_columns, **layout).features


def check_same_model(name: str, model: str | None, expected: str | None) -> None:
    """Refuse features `name` if they are known to come from another model than `expected`."""
    if model and expected and model != expected:
        raise ValueError(f"{name} came from the model {model!r}, but must come from {expected!r}")


def as_bank(features: Any, labels: Any = None, groups: Any = None) -> FeatureBank:
    """Return a bank from any form of features that the public calls take."""
    if isinstance(features, str | os.PathLike):
        return load(features, labels, groups=groups)
    if not isinstance(features, FeatureBank):
        return FeatureBank(features, labels, groups=groups)
    if labels is not None:
        raise ValueError("labels cannot be given with a FeatureBank, which has its own")
    return features if groups is None else features.with_groups(groups)


def as_second_bank(name: str, given: Any, first: FeatureBank, groups: Any = None) -> FeatureBank:
    """Return the argument `name`: features in any form, or a tuple with their labels and groups."""
    is_tuple = isinstance(given, tuple | list) and len(given) in (2, 3) and _holds_labels(given[1])
    bank = as_bank(*given) if is_tuple else as_bank(given, None, groups)
    check_same_model(name, bank.model, first.model)
    if bank.dim != first.dim:
        raise ValueError(f"{name} has width {bank.dim}, but the features have width {first.dim}")
    return bank.with_columns(first.columns)


def _holds_labels(value: Any) -> bool:
    return value is None or isinstance(value, os.PathLike) or np.ndim(next(iter(value), [])) == 0


def names_column(groups: Any) -> bool:
    return isinstance(groups, str) and not os.path.isfile(groups)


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
        in_file = isinstance(query_pool, str | os.PathLike) and names_column(groups)
        pool = as_second_bank("query_pool", query_pool, bank, groups if in_file else None)
        dtype = torch.promote_types(bank.table.rows.dtype, pool.table.rows.dtype)
        return cls(bank.widened(dtype), pool.to(bank.device).widened(dtype))

    @property
    def query(self) -> FeatureBank:
        return self.support if self.pool is None else self.pool

    def to(self, device: torch.device) -> "Banks":
        return Banks(self.support.to(device), None if self.pool is None else self.pool.to(device))

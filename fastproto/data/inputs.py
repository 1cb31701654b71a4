"""From what a public call was given to checked banks."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.data.arrays import as_tensor
from fastproto.data.bank import FeatureBank
from fastproto.data.labels import label_array
from fastproto.io.files import read_bank, read_labels
from fastproto.io.layouts import Choices, Path


def load(
    path: str | os.PathLike[str],
    labels: Any = None,
    *,
    groups: Any = None,
    label_column: str | None = None,
    feature_columns: str | Sequence[str] | None = None,
    decimal: str | None = None,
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
    if arrays.labels is None and getattr(arrays.features, "ndim", None) == 2:
        raise ValueError(f"{path} holds features without labels; give them with labels= (--labels)")
    split = None if arrays.split is None else dict(enumerate(arrays.split.astype(str).tolist()))
    if groups is None or choices.group_column:
        groups = arrays.groups
    elif isinstance(groups, str | os.PathLike):
        groups = read_labels(groups, len(arrays.features), Choices())
    bank = FeatureBank(arrays.features, arrays.labels, split=split, groups=groups)
    if arrays.class_names is not None:
        # Naming the classes after indexing them keeps two that share a name apart.
        bank.index.names = label_array(arrays.class_names[bank.index.names].tolist())
    bank.note, bank.columns = arrays.note, arrays.columns
    return bank


def load_rows(path: Path, known_columns: Sequence[str] | None, **layout: Any) -> Tensor:
    """Return a file's features [n, D], from the known columns if it has them; no labels."""
    choices = Choices.checked(**layout)._replace(has_own_labels=True, known_columns=known_columns)
    features = read_bank(path, choices).features
    if isinstance(features, Mapping):
        return FeatureBank(features).features
    rows = as_tensor(features, f"the features of {path}")
    if rows.ndim not in (2, 3) or rows.numel() == 0:
        raise ValueError(f"{path} must hold features [n, D], not {list(rows.shape)}")
    return rows.flatten(0, -2)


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

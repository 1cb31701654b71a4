"""The .npz file of a saved bank."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastproto.io.layouts import BankArrays, Path
from fastproto.io.npz import write_arrays

GROUPS = "row_groups"
# The arrays that only describe the features and labels.
EXTRAS = (
    GROUPS,
    "class_names",
    "split",
    "model",
    "feature_names",
    "class_embeddings",
    "class_embedding_names",
)


def write_bank(path: Path, bank: BankArrays) -> None:
    embeddings = bank.class_embeddings or {}
    arrays = {
        "features": bank.features,
        "labels": bank.labels,
        "class_names": bank.class_names,
        "split": bank.split,
        GROUPS: bank.groups,
        "ids": bank.ids,
        "model": bank.model,
        "feature_names": bank.columns,
        "class_embeddings": list(embeddings.values()) or None,
        "class_embedding_names": np.fromiter(embeddings, object) if embeddings else None,
    }
    write_arrays(path, {name: _plain(x) for name, x in arrays.items() if x is not None})


def _plain(values: Any) -> np.ndarray:
    """Labels of mixed kinds become text, as only a pickle would keep them."""
    array = np.asarray(values)
    if array.dtype != object:
        return array
    kinds = set(map(type, array))
    is_plain = kinds in ({bool}, {bytes}) or (kinds == {int} and max(map(abs, array)) < 2**63)
    return np.array(array.tolist() if is_plain else [*map(str, array)])


def with_extras(bank: BankArrays, arrays: Mapping[str, Any], has_classes: bool) -> BankArrays:
    """Add what the arrays say of the features and, if `has_classes`, of the labels' classes."""
    if np.ndim(model := arrays.get("model", [])) == 0 and np.asarray(model).dtype.kind == "U":
        bank = bank._replace(model=str(model))
    if (
        np.shape(names := arrays.get("feature_names", ()))
        == getattr(bank.features, "shape", [])[-1:]
    ):
        bank = bank._replace(columns=[str(name).strip() for name in names])
    if "class_embeddings" in arrays and "class_embedding_names" in arrays:
        labels = np.asarray(arrays["class_embedding_names"]).tolist()
        bank = bank._replace(
            class_embeddings=dict(zip(labels, arrays["class_embeddings"], strict=True))
        )
    if not has_classes or (bank.labels is None and np.ndim(bank.features) == 2):
        return bank
    by_class = {
        name: np.asarray(arrays[name]) for name in ("class_names", "split") if name in arrays
    }
    positions = np.arange(len(bank.features)) if bank.labels is None else np.asarray(bank.labels)
    for name, values in by_class.items():
        whole = positions.dtype.kind in "iu" and values.ndim == 1
        if not whole or ((positions < 0) | (positions >= len(values))).any():
            raise ValueError(
                f"'{name}' must have one entry a class, and the labels must be integers that "
                f"index it, from 0 to {values.size - 1}"
            )
    return bank._replace(
        class_names=by_class.get("class_names", bank.class_names), split=by_class.get("split")
    )

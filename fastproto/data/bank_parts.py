"""The checks of each thing that a bank is made from."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from fastproto.data.arrays import ClassEmbeddings, as_numpy, as_tensor, join_rows, squeezed
from fastproto.data.labels import ClassIndex, Grouping, label_array
from fastproto.utils.checks import first_few

PARTS = ("train", "val", "test")


def arrange(features: Any, labels: Any) -> tuple[Tensor, ClassIndex | None]:
    """Return the rows, [n, D] or [classes, rows, D], and their classes, if they have any."""
    if isinstance(features, Mapping):
        if labels is not None:
            raise ValueError("labels cannot be given with {label: rows}, which has its own")
        return _arrange_mapping(features)
    rows = as_tensor(features, "features")
    rows = rows if labels is None else squeezed(rows)
    shape = list(rows.shape)
    if rows.ndim != 2 and (rows.ndim != 3 or labels is not None):
        raise ValueError(
            "features must have shape [classes, rows, D] without labels, or [n, D] with labels; "
            f"got shape {shape} {'without' if labels is None else 'with'} labels"
        )
    if rows.numel() == 0:
        raise ValueError(f"features are empty: their shape is {shape}")
    if labels is None and rows.ndim == 2:
        return rows, None
    if labels is None:
        return rows, ClassIndex.from_sizes(np.arange(shape[0]), np.full(shape[0], shape[1]))
    index = ClassIndex.from_labels(labels)
    if index.sizes.sum() != len(rows):
        raise ValueError(
            f"features have {len(rows)} rows, but there are {index.sizes.sum()} labels"
        )
    return rows, index


def _arrange_mapping(features: Mapping[Any, Any]) -> tuple[Tensor, ClassIndex]:
    if not features:
        raise ValueError("features are empty: the mapping has no classes")
    parts = [as_tensor(rows, f"features[{label!r}]") for label, rows in features.items()]
    for label, part in zip(features, parts, strict=True):
        if part.ndim != 2 or part.numel() == 0:
            raise ValueError(
                f"features[{label!r}] must have shape [rows, D] and not be empty; "
                f"got shape {list(part.shape)}"
            )
        if (part.shape[1], part.device) != (parts[0].shape[1], parts[0].device):
            raise ValueError(
                f"features[{label!r}] has width {part.shape[1]} on {part.device}, "
                f"but the first class has width {parts[0].shape[1]} on {parts[0].device}"
            )
    sizes = np.array([len(part) for part in parts])
    return join_rows(parts), ClassIndex.from_sizes(label_array(list(features)), sizes)


def parts_of(index: ClassIndex, split: Mapping[Any, str]) -> np.ndarray:
    if not isinstance(split, Mapping):
        raise TypeError(f"split must map each label to one of {PARTS}, not be {split!r}")
    names = index.names.tolist()
    wrong = [f"{name!r}: {split.get(name)!r}" for name in names if split.get(name) not in PARTS]
    if wrong:
        raise ValueError(
            f"split must put each class in one of {PARTS}; it has {first_few(wrong, len(wrong))}"
        )
    return np.array([split[name] for name in names])


def checked_groups(groups: Any, classes: np.ndarray, numbers: np.ndarray, count: int) -> Grouping:
    """Return the groups of `count` rows, given for all of them or for the rows `numbers`."""
    if isinstance(groups, Mapping):
        groups = [groups.get(label, ()) for label in classes.tolist()]
    if getattr(groups, "ndim", None) == 2:
        groups = as_numpy(groups).reshape(-1)
    elif isinstance(groups, list) and groups and isinstance(groups[0], list | np.ndarray | Tensor):
        groups = [group for of_class in groups for group in of_class]
    codes, names = Grouping.from_labels(groups)
    if len(codes) == count:
        return Grouping(codes, names)
    if len(codes) != len(numbers):
        raise ValueError(f"features have {len(numbers)} rows, but groups has {len(codes)} entries")
    of_table = np.zeros(count, np.int64)
    of_table[numbers] = codes
    return Grouping(of_table, names)


def checked_ids(ids: Any, count: int) -> np.ndarray:
    array = label_array(ids) if isinstance(ids, list | tuple) else as_numpy(ids)
    if array.shape != (count,):
        raise ValueError(f"ids must have shape [{count}], one a row, not {list(array.shape)}")
    return array


def checked_embeddings(embeddings: ClassEmbeddings | None, dim: int) -> dict[Any, Tensor] | None:
    if embeddings is None:
        return None
    if not isinstance(embeddings, Mapping) or not embeddings:
        raise TypeError("class_embeddings must map each label to a vector")
    vectors = {k: as_tensor(v, f"class_embeddings[{k!r}]").cpu() for k, v in embeddings.items()}
    for label, vector in vectors.items():
        if vector.shape != (dim,) or not vector.isfinite().all():
            raise ValueError(
                f"class_embeddings[{label!r}] must be {dim} finite numbers, as each row is; "
                f"it has shape {list(vector.shape)}"
            )
    return vectors

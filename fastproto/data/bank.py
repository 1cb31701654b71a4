"""Labelled features, checked and indexed once."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.data.arrays import (
    Array,
    ClassEmbeddings,
    Labels,
    as_numpy,
    as_table,
    as_tensor,
    as_type,
    join_rows,
)
from fastproto.data.labels import ClassIndex, Grouping, label_array, match_labels
from fastproto.io.layouts import SAVED_GROUPS
from fastproto.io.names import column_order
from fastproto.io.npz import write_arrays
from fastproto.kernels import Table, backend_for
from fastproto.kernels.linalg import without_autocast
from fastproto.utils.checks import checked_device, first_few, require_memory, whole_number

PARTS = ("train", "val", "test")


class FeatureBank:
    """Feature rows with their classes.

    Floating-point rows are read in place, so do not change them while the bank is in use. A bank
    that was cut down to some classes shares its rows, and their numbers, with the whole.

    Args:
        features: [classes, rows, D]; [n, D], with `labels` or unlabelled; or {label: [rows, D]}.
        labels: [n] integers or strings, in any order.
        split: {label: "train" | "val" | "test"}, for every class.
        groups: each row's patient, speaker or the like, in the shape of the labels or the features'
            classes. No episode then has one group among both its supports and its queries.
        ids: [n] integers or strings that identify the rows, such as file names.
        model: the name of the model that gave the features.
        class_embeddings: {label: [D]}, such as that model's embeddings of the class names.
    """

    def __init__(
        self,
        features: Array | Mapping[Any, Array],
        labels: Labels | None = None,
        *,
        split: Mapping[Any, str] | None = None,
        groups: Labels | Mapping[Any, Labels] | None = None,
        ids: Labels | None = None,
        model: str | None = None,
        class_embeddings: ClassEmbeddings | None = None,
    ) -> None:
        rows, self._index = _arrange(features, labels)
        self.table = as_table(rows)
        self.note: str | None = None  # on which of a file's columns were read
        self.columns: list[str] | None = None  # the features' names, if a table had several
        self._parts = None if split is None else _parts_of(self.index, split)
        self.grouping = None if groups is None else self._read_groups(groups)
        self._ids = None if ids is None else checked_ids(ids, len(self.table.rows))
        self.model = model
        self.class_embeddings = _checked_embeddings(class_embeddings, self.dim)

    @property
    def has_labels(self) -> bool:
        return self._index is not None

    @property
    def index(self) -> ClassIndex:
        """Which rows each class has. All that needs labels comes through here."""
        if self._index is None:
            raise ValueError(
                "the features have no labels; give them with labels= (--labels), or name their "
                "column with label_column= (--label-column)"
            )
        return self._index

    @index.setter
    def index(self, index: ClassIndex) -> None:
        self._index = index

    @property
    def row_numbers(self) -> np.ndarray:
        """The number [n] in the whole bank of each row of `features`."""
        if len(self) == len(self.table.rows):
            return np.arange(len(self))
        return np.sort(self.index.rows())

    @property
    def ids(self) -> np.ndarray | None:
        """The id [n] of each row of `features`, if the bank records them."""
        return None if self._ids is None else self._ids[self.row_numbers]

    @property
    def classes(self) -> np.ndarray:
        """The classes' labels [C], in order of first appearance."""
        return self.index.names

    @property
    def counts(self) -> np.ndarray:
        """The rows in each class [C]."""
        return self.index.sizes.copy()

    @property
    def split(self) -> dict[Any, str] | None:
        """Each class's part, if the bank records a class split."""
        if self._parts is None:
            return None
        return dict(zip(self.classes.tolist(), self._parts.tolist(), strict=True))

    @property
    def features(self) -> Tensor:
        """The rows [n, D] of this bank's classes, in their original order."""
        return self.read(self.row_numbers)

    @property
    def labels(self) -> np.ndarray:
        """The label [n] of each row of `features`."""
        positions = self.index.class_of_rows(len(self.table.rows))
        return self.classes[positions[positions >= 0]]

    @property
    def groups(self) -> np.ndarray | None:
        """The group [n] of each row of `features`, if the bank records them."""
        if self.grouping is None:
            return None
        return self.grouping.names[self.grouping.codes[self.row_numbers]]

    @property
    def dim(self) -> int:
        return self.table.rows.shape[1]

    @property
    def device(self) -> torch.device:
        return self.table.rows.device

    def __len__(self) -> int:
        return int(self.index.sizes.sum()) if self.has_labels else len(self.table.rows)

    def __repr__(self) -> str:
        kind = f"{str(self.table.rows.dtype).removeprefix('torch.')} on {self.device}"
        classes = f"{len(self.index):,} classes" if self.has_labels else "no labels"
        return f"FeatureBank({len(self):,} rows, {classes}, D={self.dim}, {kind})"

    def to(self, device: str | torch.device) -> Self:
        """Return this bank with its rows on `device`."""
        moved = copy.copy(self)
        moved.table = self.table._replace(rows=self.table.rows.to(checked_device(device)))
        return moved

    def widened(self, dtype: torch.dtype) -> Self:
        wide = copy.copy(self)
        wide.table = self.table._replace(rows=as_type(self.table.rows, dtype))
        return wide

    def with_columns(self, names: Iterable[str] | None) -> Self:
        """Return this bank with its features in the order of `names`, if they have those names."""
        wanted = None if names is None else list(names)
        if (order := column_order(self.columns, wanted)) is None:
            return self
        arranged = copy.copy(self)
        arranged.table = self.table._replace(rows=self.table.rows[:, order])
        arranged.columns = wanted
        if self.class_embeddings is not None:
            arranged.class_embeddings = {k: v[order] for k, v in self.class_embeddings.items()}
        return arranged

    def with_groups(self, groups: Any) -> Self:
        """Return this bank with a group for each row of `features`."""
        grouped = copy.copy(self)
        grouped.grouping = self._read_groups(groups)
        return grouped

    def select(self, split: str) -> Self:
        """Return the classes of one part of the split: "train", "val", "test" or "all"."""
        if split == "all":
            return self
        if self._parts is None:
            raise ValueError(f"split={split!r} was asked for, but the bank records no class split")
        if not isinstance(split, str) or split not in self._parts:
            choices = [part for part in PARTS if part in self._parts]
            raise ValueError(f"the bank has no {split!r} classes; split= takes {[*choices, 'all']}")
        return self._take(self._parts == split)

    def usual_part(self, preferred: str) -> str | None:
        """Return `preferred`, or the only part of a bank that was cut down to one, or None."""
        if self._parts is None:
            return None
        return str(self._parts[0]) if (self._parts == self._parts[0]).all() else preferred

    def as_base(self) -> Self:
        """Return the classes to fit on: the train ones, if there is a split."""
        return self.select(self.usual_part("train") or "all")

    def drop_small_classes(self, min_rows: int) -> Self:
        """Return the classes that have at least `min_rows` rows."""
        large = self.index.sizes >= whole_number("min_rows", min_rows)
        if not large.any():
            raise ValueError(f"no class has {min_rows} rows; the most is {self.index.sizes.max()}")
        return self._take(large)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this bank's classes as an .npz file that `load` reads, atomically."""
        if not os.fspath(path).lower().endswith(".npz"):
            raise ValueError(f"a bank is saved as an .npz file, so {path} must end in .npz")
        arrays: dict[str, Any] = {
            "features": as_numpy(self.features),
            SAVED_GROUPS: self.groups,
            "ids": self.ids,
        }
        arrays |= {"model": self.model, "feature_names": self.columns, "split": self._parts}
        if self.has_labels:
            positions = self.index.class_of_rows(len(self.table.rows))
            arrays |= {"labels": positions[positions >= 0], "class_names": self.classes}
        if self.class_embeddings is not None:
            arrays["class_embeddings"] = as_numpy(
                join_rows([v[None] for v in self.class_embeddings.values()])
            )
            arrays["class_embedding_names"] = label_array(list(self.class_embeddings))
        present = {key: np.asarray(values) for key, values in arrays.items() if values is not None}
        for key, values in present.items():
            if values.dtype == object:  # mixed kinds of label become text: only a pickle keeps them
                present[key] = np.array([*map(str, values)])
        write_arrays(path, present)

    def read(self, numbers: np.ndarray) -> Tensor:
        """Return the rows with these numbers, without a copy if they are adjacent."""
        if (np.diff(numbers) == 1).all():
            return self.table.rows[numbers[0] : numbers[-1] + 1]
        return self.table.rows.index_select(0, torch.from_numpy(numbers).to(self.device))

    def _in_chunks(self, numbers: np.ndarray) -> list[np.ndarray]:
        step = self.chunk_rows(self.device)
        return np.array_split(numbers, range(step, len(numbers), step))

    def chunk_rows(self, device: torch.device) -> int:
        return max(1, (2**22 if device.type == "cpu" else 2**26) // self.dim)

    def hash_rows(self, numbers: np.ndarray, read: Callable[..., Tensor] | None = None) -> Tensor:
        """Return a hash of each of these rows, as `read` gives them."""
        parts = map(read or self.read, self._in_chunks(numbers))
        return torch.cat([backend_for(rows.device).hash_rows(rows) for rows in parts])

    def map_rows(self, function: Callable[[Tensor], Tensor], numbers: np.ndarray) -> Self:
        """Return a bank with the same row numbers, in which only rows `numbers` may be read."""
        mapped, peak, rows = copy.copy(self), 0.0, None
        for part in self._in_chunks(numbers):
            values, size = transformed(function, self.read(part))
            if rows is None:
                if values.is_cpu:
                    require_memory(
                        len(numbers) * values[0].nbytes, "the transformed rows", "use fewer"
                    )
                rows = values.new_empty(len(self.table.rows), values.shape[1])
            rows.index_copy_(0, torch.from_numpy(part).to(self.device), values)
            mapped.table = Table(rows, peak := max(peak, size))
        return mapped

    def _read_groups(self, groups: Any) -> Grouping:
        if isinstance(groups, Mapping):
            groups = [groups.get(label, ()) for label in self.classes.tolist()]
        if getattr(groups, "ndim", None) == 2:
            groups = groups.reshape(-1)
        elif (
            isinstance(groups, list)
            and groups
            and isinstance(groups[0], list | np.ndarray | Tensor)
        ):
            groups = [group for of_class in groups for group in of_class]
        codes, names = Grouping.from_labels(groups)
        if len(codes) == len(self.table.rows):
            return Grouping(codes, names)
        if len(codes) != len(self):
            raise ValueError(f"features have {len(self)} rows, but groups has {len(codes)} entries")
        of_table = np.zeros(len(self.table.rows), np.int64)
        of_table[self.row_numbers] = codes
        return Grouping(of_table, names)

    def _take(self, which: np.ndarray) -> Self:
        part = copy.copy(self)
        part.index = self.index.take(which)
        part._parts = None if self._parts is None else self._parts[which]
        return part


def transformed(function: Callable[[Tensor], Tensor], rows: Tensor) -> Table:
    with torch.no_grad(), without_autocast(rows.device):
        values = function(rows).contiguous()
    if not math.isfinite(peak := backend_for(rows.device).peak_magnitude(values)):
        raise ValueError("the transform gave values that are NaN or infinite")
    return Table(values, peak)


def checked_ids(ids: Any, count: int) -> np.ndarray:
    array = label_array(ids) if isinstance(ids, list | tuple) else as_numpy(ids)
    if array.shape != (count,):
        raise ValueError(f"ids must have shape [{count}], one a row, not {list(array.shape)}")
    return array


def stack_class_embeddings(embeddings: ClassEmbeddings, classes: np.ndarray, dim: int) -> Tensor:
    """Return the vectors [C, D] of these classes, in float64 on the host. All must have one."""
    vectors = _checked_embeddings(embeddings, dim) or {}
    names = label_array(list(vectors))
    codes, distinct = Grouping.from_labels(classes)  # two classes may share a name
    places = match_labels(distinct, names)[codes]
    if missing := [repr(label) for label in classes[places < 0].tolist()]:
        raise ValueError(f"class_embeddings lacks the classes {first_few(missing, len(missing))}")
    return torch.stack([vector.double() for vector in vectors.values()])[places.tolist()]


def _checked_embeddings(embeddings: ClassEmbeddings | None, dim: int) -> dict[Any, Tensor] | None:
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


def _arrange(features: Any, labels: Any) -> tuple[Tensor, ClassIndex | None]:
    if isinstance(features, Mapping):
        if labels is not None:
            raise ValueError("labels cannot be given with {label: rows}, which has its own")
        return _arrange_mapping(features)
    rows = as_tensor(features, "features")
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


def _parts_of(index: ClassIndex, split: Mapping[Any, str]) -> np.ndarray:
    if not isinstance(split, Mapping):
        raise TypeError(f"split must map each label to one of {PARTS}, not be {split!r}")
    names = index.names.tolist()
    wrong = [f"{name!r}: {split.get(name)!r}" for name in names if split.get(name) not in PARTS]
    if wrong:
        raise ValueError(
            f"split must put each class in one of {PARTS}; it has {first_few(wrong, len(wrong))}"
        )
    return np.array([split[name] for name in names])

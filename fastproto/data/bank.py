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
    as_type,
)
from fastproto.data.bank_parts import (
    PARTS,
    arrange,
    checked_embeddings,
    checked_groups,
    checked_ids,
    parts_of,
)
from fastproto.data.labels import ClassIndex, Grouping, label_array, match_labels
from fastproto.io.files import per_row, read_bank
from fastproto.io.layouts import BankArrays, Choices, Path
from fastproto.io.names import column_order
from fastproto.io.saved_bank import write_bank
from fastproto.kernels import Table, backend_for
from fastproto.kernels.linalg import without_autocast
from fastproto.utils.checks import checked_device, first_few, require_memory, whole_number
from fastproto.utils.memory import chunk_length


class FeatureBank:
    """Feature rows with their classes.

    Floating-point rows are read in place, so do not change them while the bank is in use. A bank
    that was cut down to some classes shares its rows, and their numbers, with the whole.

    Args:
        features: [classes, rows, D]; [n, D], with `labels` or unlabelled; {label: [rows, D]};
            or a table, which is read as `load` reads it.
        labels: [n] integers or strings, in any order.
        split: {label: "train" | "val" | "test"}, for every class.
        groups: each row's patient, speaker or the like, in the shape of the labels or the features'
            classes. No episode then has one group among both its supports and its queries.
        ids: [n] integers or strings that identify the rows, such as file names.
        model: the name of the model that gave the features.
        class_embeddings: {label: [D]}, such as that model's embeddings of the class names.

    Raises:
        ValueError: if the shapes disagree, a label is missing, or a feature is not finite.
        TypeError: if the features are not real numbers.

    Example:
        bank = fastproto.FeatureBank(embeddings, labels, ids=file_names)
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
        arrays = read_bank(features, labels, groups, Choices())
        given: dict[str, Any] = {"ids": ids, "model": model, "class_embeddings": class_embeddings}
        self._fill(arrays._replace(**{name: x for name, x in given.items() if x is not None}))
        if split is not None:
            self._parts: np.ndarray | None = parts_of(self.index, split)

    @classmethod
    def from_arrays(cls, arrays: BankArrays) -> Self:
        bank = cls.__new__(cls)
        bank._fill(arrays)
        return bank

    def _fill(self, arrays: BankArrays) -> None:
        rows, self._index = arrange(arrays.features, arrays.labels)
        self.table = as_table(rows)
        self.note = arrays.note  # on which of a file's columns were read
        self.columns = arrays.columns  # the features' names, if they came from a table
        self.model = arrays.model
        self.class_embeddings = checked_embeddings(arrays.class_embeddings, self.dim)
        self._ids = None if arrays.ids is None else checked_ids(arrays.ids, len(self))
        self._parts = None
        if arrays.split is not None:
            self._parts = parts_of(self.index, dict(enumerate(arrays.split.astype(str).tolist())))
        if arrays.class_names is not None:
            # Naming the classes after indexing them keeps two that share a name apart.
            self.index.names = label_array(arrays.class_names[self.index.names].tolist())
        self.grouping = None if arrays.groups is None else self._read_groups(arrays.groups)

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
        """Return this bank with its features matched to `names`, as `column_order` says."""
        wanted = None if names is None else list(names)
        if (order := column_order(self.columns, wanted)) is None:
            return self
        arranged = copy.copy(self)
        arranged.table = self.table._replace(rows=self.table.rows[:, order])
        arranged.columns = wanted
        arranged.note = self.note and f"{self.note}; {len(order)} features matched by name"
        if self.class_embeddings is not None:
            arranged.class_embeddings = {k: v[order] for k, v in self.class_embeddings.items()}
        return arranged

    def with_labels(self, labels: Labels | Path) -> Self:
        """Return an unlabelled bank with these labels. A file or a table is joined on `ids`."""
        labelled, keys = copy.copy(self), {} if self._ids is None else {"id": self._ids}
        labelled._index = arrange(self.features, per_row(labels, len(self), keys, Choices()))[1]
        return labelled

    def with_groups(self, groups: Labels | Mapping[Any, Labels]) -> Self:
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
        arrays = BankArrays(
            as_numpy(self.features),
            split=self._parts,
            groups=self.groups,
            ids=self.ids,
            columns=self.columns,
            model=self.model,
            class_embeddings={k: as_numpy(x) for k, x in (self.class_embeddings or {}).items()},
        )
        if self.has_labels:
            positions = self.index.class_of_rows(len(self.table.rows))
            arrays = arrays._replace(labels=positions[positions >= 0], class_names=self.classes)
        write_bank(path, arrays)

    def read(self, indices: np.ndarray) -> Tensor:
        """Return the rows with these indices, without a copy if they are adjacent."""
        if (np.diff(indices) == 1).all():
            return self.table.rows[indices[0] : indices[-1] + 1]
        return self.table.rows.index_select(0, torch.from_numpy(indices).to(self.device))

    def _in_chunks(self, indices: np.ndarray) -> list[np.ndarray]:
        step = self.chunk_rows(self.device)
        return np.array_split(indices, range(step, len(indices), step))

    def chunk_rows(self, device: torch.device) -> int:
        return chunk_length(16 * self.dim, device)  # two copies in float64

    def hash_rows(self, indices: np.ndarray, read: Callable[..., Tensor] | None = None) -> Tensor:
        """Return a hash of each of these rows, as `read` gives them."""
        parts = map(read or self.read, self._in_chunks(indices))
        return torch.cat([backend_for(rows.device).hash_rows(rows) for rows in parts])

    def map_rows(self, function: Callable[[Tensor], Tensor], indices: np.ndarray) -> Self:
        """Return a bank with the same row numbers, in which only rows `indices` may be read."""
        mapped, peak, rows = copy.copy(self), 0.0, None
        for part in self._in_chunks(indices):
            values, size = transformed(function, self.read(part))
            if rows is None:
                if values.is_cpu:
                    require_memory(
                        len(indices) * values[0].nbytes, "the transformed rows", "use fewer"
                    )
                rows = values.new_empty(len(self.table.rows), values.shape[1])
            rows.index_copy_(0, torch.from_numpy(part).to(self.device), values)
            mapped.table = Table(rows, peak := max(peak, size))
        return mapped

    def _read_groups(self, groups: Any) -> Grouping:
        classes = self.classes if isinstance(groups, Mapping) else np.empty(0)
        return checked_groups(groups, classes, self.row_numbers, len(self.table.rows))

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


def stack_class_embeddings(embeddings: ClassEmbeddings, classes: np.ndarray, dim: int) -> Tensor:
    """Return the vectors [C, D] of these classes, in float64 on the host. All must have one."""
    vectors = checked_embeddings(embeddings, dim) or {}
    names = label_array(list(vectors))
    codes, distinct = Grouping.from_labels(classes)  # two classes may share a name
    places = match_labels(distinct, names)[codes]
    if missing := [repr(label) for label in classes[places < 0].tolist()]:
        raise ValueError(f"class_embeddings lacks the classes {first_few(missing, len(missing))}")
    return torch.stack([vector.double() for vector in vectors.values()])[places.tolist()]

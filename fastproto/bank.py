"""Labelled features, checked and indexed once."""

import copy
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.arrays import as_table, as_tensor, join_rows
from fastproto.checks import checked_device, first_few, require_memory, whole_number
from fastproto.classes import ClassIndex, label_array
from fastproto.io.files import read_bank, read_labels
from fastproto.io.layouts import Choices
from fastproto.io.npz import write_arrays
from fastproto.kernels import Table, backend_for
from fastproto.kernels.linalg import without_autocast

PARTS = ("train", "val", "test")


class FeatureBank:
    """Feature rows with their classes.

    Floating-point rows are read in place, so do not change them while the bank is in use. A bank
    that was cut down to some classes shares its rows, and their numbers, with the whole.

    Args:
        features: [classes, rows, D]; [n, D] with `labels`; or {label: [rows, D]}.
        labels: [n] integers or strings, in any order.
        split: {label: "train" | "val" | "test"}, for every class.
    """

    def __init__(
        self, features: Any, labels: Any = None, *, split: Mapping[Any, str] | None = None
    ) -> None:
        rows, self.index = _arrange(features, labels)
        self.table = as_table(rows)
        self.note: str | None = None  # on which of a file's columns were read
        self._parts = None if split is None else _parts_of(self.index, split)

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
        return self.read(np.sort(self.index.rows()))

    @property
    def labels(self) -> np.ndarray:
        """The label [n] of each row of `features`."""
        positions = self.index.class_of_rows(len(self.table.rows))
        return self.classes[positions[positions >= 0]]

    @property
    def dim(self) -> int:
        return self.table.rows.shape[1]

    @property
    def device(self) -> torch.device:
        return self.table.rows.device

    def __len__(self) -> int:
        return int(self.index.sizes.sum())

    def __repr__(self) -> str:
        kind = f"{str(self.table.rows.dtype).removeprefix('torch.')} on {self.device}"
        return f"FeatureBank({len(self):,} rows, {len(self.index):,} classes, D={self.dim}, {kind})"

    def to(self, device: str | torch.device) -> Self:
        """Return this bank with its rows on `device`."""
        moved = copy.copy(self)
        moved.table = self.table._replace(rows=self.table.rows.to(checked_device(device)))
        return moved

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
        positions = self.index.class_of_rows(len(self.table.rows))
        rows = self.features.cpu()
        features = (rows.float() if rows.dtype == torch.bfloat16 else rows).numpy()
        names = self.classes
        if names.dtype == object:  # mixed kinds of label, which only a pickle could keep
            names = np.array([str(name) for name in names])
        arrays = {"features": features, "labels": positions[positions >= 0], "class_names": names}
        write_arrays(path, arrays if self._parts is None else arrays | {"split": self._parts})

    def read(self, numbers: np.ndarray) -> Tensor:
        """Return the rows with these numbers, without a copy if they are adjacent."""
        if (np.diff(numbers) == 1).all():
            return self.table.rows[numbers[0] : numbers[-1] + 1]
        return self.table.rows.index_select(0, torch.from_numpy(numbers).to(self.device))

    def in_chunks(self, numbers: np.ndarray, device: torch.device) -> list[np.ndarray]:
        """Split row numbers into runs of a size that suits `device`."""
        step = self.chunk_rows(device)
        return np.array_split(numbers, range(step, len(numbers), step))

    def chunk_rows(self, device: torch.device) -> int:
        return max(1, (2**22 if device.type == "cpu" else 2**26) // self.dim)

    def hash_rows(self, numbers: np.ndarray) -> Tensor:
        backend, parts = backend_for(self.device), self.in_chunks(numbers, self.device)
        return torch.cat([backend.hash_rows(self.read(part)) for part in parts])

    def map_rows(self, function: Callable[[Tensor], Tensor], numbers: np.ndarray) -> Self:
        """Return a bank with the same row numbers, in which only rows `numbers` may be read."""
        mapped, peak, rows = copy.copy(self), 0.0, None
        for part in self.in_chunks(numbers, self.device):
            with torch.no_grad(), without_autocast(self.device):
                values = function(self.read(part)).contiguous()
            if rows is None:
                if values.is_cpu:
                    require_memory(
                        len(numbers) * values[0].nbytes, "the transformed rows", "use fewer"
                    )
                rows = values.new_empty(len(self.table.rows), values.shape[1])
            rows.index_copy_(0, torch.from_numpy(part).to(self.device), values)
            if not math.isfinite(size := backend_for(self.device).peak_magnitude(values)):
                raise ValueError("the transform gave values that are NaN or infinite")
            mapped.table = Table(rows, peak := max(peak, size))
        return mapped

    def _take(self, which: np.ndarray) -> Self:
        part = copy.copy(self)
        part.index = self.index.take(which)
        part._parts = None if self._parts is None else self._parts[which]
        return part


def load(
    path: str | os.PathLike[str],
    labels: Any = None,
    *,
    label_column: str | None = None,
    feature_columns: str | Sequence[str] | None = None,
    decimal: str | None = None,
) -> FeatureBank:
    """Read a feature bank from a file. No code in the file is run.

    Args:
        path: .npz, .npy (memory-mapped), .pt, .safetensors, HDF5, a pickle, Parquet, CSV or TSV.
        labels: the labels, or a second file that holds them.
        label_column: the column or array of labels, where the file leaves that open.
        feature_columns: likewise for the features: names, or patterns such as "emb_*".
        decimal: "." or ",", where a CSV file leaves that open.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
    wanted = [feature_columns] if isinstance(feature_columns, str) else feature_columns
    choices = Choices(label_column, wanted, decimal)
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
    bank = FeatureBank(arrays.features, arrays.labels, split=split)
    if arrays.class_names is not None:
        # Naming the classes after indexing them keeps two that share a name apart.
        bank.index.names = label_array(arrays.class_names[bank.index.names].tolist())
    bank.note = arrays.note
    return bank


def as_bank(features: Any, labels: Any = None) -> FeatureBank:
    """Return a bank from any form of features that the public calls take."""
    if isinstance(features, str | os.PathLike):
        return load(features, labels)
    if not isinstance(features, FeatureBank):
        return FeatureBank(features, labels)
    if labels is not None:
        raise ValueError("labels cannot be given with a FeatureBank, which has its own")
    return features


def _arrange(features: Any, labels: Any) -> tuple[Tensor, ClassIndex]:
    if isinstance(features, Mapping):
        if labels is not None:
            raise ValueError("labels cannot be given with {label: rows}, which has its own")
        return _arrange_mapping(features)
    rows = as_tensor(features, "features")
    shape = list(rows.shape)
    if rows.ndim != (3 if labels is None else 2):
        raise ValueError(
            "features must have shape [classes, rows, D] without labels, or [n, D] with labels; "
            f"got shape {shape} {'without' if labels is None else 'with'} labels"
        )
    if rows.numel() == 0:
        raise ValueError(f"features are empty: their shape is {shape}")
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

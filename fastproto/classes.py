"""Which rows belong to which class."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from fastproto.arrays import as_numpy
from fastproto.checks import first_few
from fastproto.kernels import ClassTensors


class ClassIndex:
    """Classes in order of first appearance, so that nothing depends on what they are called.

    Class c, called names[c], holds the rows members[starts[c]:][:sizes[c]] in ascending order.
    `members` is None where that is simply starts[c], starts[c] + 1, ...
    """

    def __init__(
        self, names: np.ndarray, starts: np.ndarray, sizes: np.ndarray, members: np.ndarray | None
    ) -> None:
        self.names, self.starts, self.sizes, self.members = names, starts, sizes, members
        self._tensors: dict[torch.device, ClassTensors] = {}

    @classmethod
    def from_sizes(cls, names: np.ndarray, sizes: np.ndarray) -> Self:
        return cls(names, sizes.cumsum() - sizes, sizes, None)

    @classmethod
    def from_labels(cls, labels: Any) -> Self:
        codes, names = _encode(labels)
        members = None
        if (codes[1:] < codes[:-1]).any():
            # NumPy's stable sort of 16-bit integers is a radix sort, several times faster.
            narrow = int(codes.max()) - int(codes.min()) < 2**16
            members = np.argsort(codes.astype(np.uint16) if narrow else codes, kind="stable")
            codes = codes[members]
        starts = np.flatnonzero(np.concatenate([[True], codes[1:] != codes[:-1]]))
        names = codes[starts] if names is None else names[codes[starts]]
        index = cls(names, starts, np.diff(starts, append=len(codes)), members)
        return index if members is None else index.take(np.argsort(members[starts]))

    def __len__(self) -> int:
        return len(self.sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.names, self.starts, self.sizes, self.members)

    def take(self, which: np.ndarray) -> Self:
        """Return the classes that a mask or a list of positions picks."""
        return type(self)(self.names[which], self.starts[which], self.sizes[which], self.members)

    def rows(self) -> np.ndarray:
        """Return every class's rows, class after class."""
        shifts = self.starts - (self.sizes.cumsum() - self.sizes)
        places = np.arange(self.sizes.sum()) + np.repeat(shifts, self.sizes)
        return places if self.members is None else self.members[places]

    def class_of_rows(self, count: int) -> np.ndarray:
        """Return each of `count` rows' class position, or -1 for a row of no class here."""
        positions = np.full(count, -1)
        positions[self.rows()] = np.repeat(np.arange(len(self)), self.sizes)
        return positions

    def groups_like(self, other: "ClassIndex") -> bool:
        """Return whether both hold the same rows in the same classes, whatever their names."""
        return self is other or (
            np.array_equal(self.sizes, other.sizes) and np.array_equal(self.rows(), other.rows())
        )

    def name(self, position: int) -> str:
        return repr(self.names[position : position + 1].tolist()[0])

    def on(self, device: torch.device) -> ClassTensors:
        if device not in self._tensors:
            parts = [self.starts, self.sizes, *([] if self.members is None else [self.members])]
            joined = torch.from_numpy(np.concatenate(parts, dtype=np.int64)).to(device)
            starts, sizes, members = joined.tensor_split([len(self), 2 * len(self)])
            self._tensors[device] = ClassTensors(members if len(members) else None, starts, sizes)
        return self._tensors[device]


def label_array(labels: Sequence[Any]) -> np.ndarray:
    """Return labels as integers or strings if all are, and otherwise as objects, unconverted."""
    plain = [label.item() if getattr(label, "ndim", None) == 0 else label for label in labels]
    if {type(label) for label in plain} in ({int}, {str}):
        array = np.array(plain)
        if array.tolist() == plain:  # not so for huge integers, or strings that end in NULs
            return array
    return np.fromiter(plain, object, len(plain))


def _encode(labels: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Return an integer for each label and, unless they are the labels, what they stand for."""
    if isinstance(labels, str | bytes):
        raise TypeError(f"labels must hold one label a row, not be a {type(labels).__name__}")
    array = label_array(labels) if isinstance(labels, Sequence) else as_numpy(labels)
    if array.ndim != 1 or len(array) == 0:
        raise ValueError(f"labels must have shape [n], one label a row, not {list(array.shape)}")
    if array.dtype.kind in "iu":
        return array, None
    code_of: dict[Any, int] = {}
    try:
        codes = np.array([code_of.setdefault(label, len(code_of)) for label in array.tolist()])
    except TypeError as error:
        raise TypeError(f"labels must hold one integer or string a row: {error}") from None
    unusable = [code for label, code in code_of.items() if not _is_label(label)]
    if unusable:
        rows = np.flatnonzero(np.isin(codes, unusable))
        raise ValueError(
            f"labels must be integers or strings, but are missing or of another kind "
            f"({array[rows[0]]!r}) in rows {first_few(rows, len(rows))}"
        )
    return codes, label_array(list(code_of))


def _is_label(label: Any) -> bool:
    whole_float = isinstance(label, float | np.floating) and float(label).is_integer()
    return whole_float or isinstance(label, int | str | bytes | tuple | np.integer)

"""Which rows belong to which class."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from fastproto.data.arrays import as_numpy
from fastproto.io.names import as_text, label_key
from fastproto.kernels import ClassTensors
from fastproto.utils.checks import first_few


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
    def from_labels(cls, labels: Any, name: str = "labels") -> Self:
        codes, names = _encode(labels, name)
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

    def without(self, dropped: np.ndarray) -> Self:
        """Return the same classes, less the rows that a mask over all rows picks."""
        rows = self.rows()
        sizes = np.add.reduceat(~dropped[rows], self.sizes.cumsum() - self.sizes, dtype=np.int64)
        return type(self)(self.names, sizes.cumsum() - sizes, sizes, rows[~dropped[rows]])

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

    def is_like(self, other: "ClassIndex") -> bool:
        """Return whether both hold the same rows in the same classes, whatever their names."""
        return self is other or (
            np.array_equal(self.sizes, other.sizes) and np.array_equal(self.rows(), other.rows())
        )

    def name(self, position: int) -> str:
        return repr(self.names[position : position + 1].tolist()[0])

    def sorted_order(self) -> np.ndarray:
        """Return the classes' positions in order of their names, if those are of one kind."""
        is_mixed = self.names.dtype == object
        return np.arange(len(self)) if is_mixed else self.names.argsort(kind="stable")

    def on(self, device: torch.device) -> ClassTensors:
        if device not in self._tensors:
            parts = [self.starts, self.sizes, *([] if self.members is None else [self.members])]
            joined = torch.from_numpy(np.concatenate(parts, dtype=np.int64)).to(device)
            starts, sizes, members = joined.tensor_split([len(self), 2 * len(self)])
            self._tensors[device] = ClassTensors(members if len(members) else None, starts, sizes)
        return self._tensors[device]


class Grouping(NamedTuple):
    """Row i is in the group called names[codes[i]]. Groups are in order of first appearance."""

    codes: np.ndarray
    names: np.ndarray

    @classmethod
    def from_labels(cls, groups: Any) -> Self:
        index = ClassIndex.from_labels(groups, "groups")
        return cls(index.class_of_rows(int(index.sizes.sum())), index.names)


def match_labels(labels: np.ndarray, known: np.ndarray, kind: str = "class") -> np.ndarray:
    """Return the position among `known` of each of some distinct labels, or -1.

    7, 7.0, "7" and "7.0" are one label, as two files may hold it in different types. "007" is not.
    """
    texts = [[as_text(label) for label in each.tolist()] for each in (labels, known)]
    for each in texts:
        if len(set(each)) < len(each):
            name = Counter(each).most_common(1)[0][0]
            raise ValueError(
                f"more than one {kind} is called {name!r}, so the banks cannot be matched"
            )
    exact = {text: place for place, text in enumerate(texts[1])}
    positions = {label_key(text): place for text, place in exact.items()} | exact
    return np.array(
        [positions.get(text, positions.get(label_key(text), -1)) for text in texts[0]], np.int64
    )


def respell_labels(labels: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return distinct labels as `known` writes them; new ones take its type if they can."""
    kinds, names = {type(label) for label in known.tolist()}, known.tolist()

    def converted(label: Any) -> Any:
        key = label_key(label)
        if kinds == {str}:
            return as_text(label)
        if kinds in ({int}, {float}) and re.fullmatch(r"0|-?[1-9][0-9]*", key):
            return type(names[0])(key)
        return label

    pairs = zip(labels.tolist(), match_labels(labels, known), strict=True)
    return label_array([converted(label) if at < 0 else names[at] for label, at in pairs])


def label_array(labels: Sequence[Any]) -> np.ndarray:
    """Return labels as integers or strings if all are, and otherwise as objects, unconverted."""
    plain = [label.item() if getattr(label, "ndim", None) == 0 else label for label in labels]
    if {type(label) for label in plain} in ({int}, {str}):
        array = np.array(plain)
        if array.tolist() == plain:  # not so for huge integers, or strings that end in NULs
            return array
    return np.fromiter(plain, object, len(plain))


def _encode(labels: Any, name: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Return an integer for each label and, unless they are the labels, what they stand for."""
    if isinstance(labels, str | bytes):
        raise TypeError(f"{name} must hold one label a row, not be a {type(labels).__name__}")
    if isinstance(labels, Sequence) and len(labels) and np.shape(labels[0]) == (1,):
        labels = [x[0] if not isinstance(x, tuple) and np.shape(x) == (1,) else x for x in labels]
    array = label_array(labels) if isinstance(labels, Sequence) else as_numpy(labels)
    if array.shape[1:] == (1,):
        array = array[:, 0]
    if array.ndim != 1 or len(array) == 0:
        raise ValueError(f"{name} must have shape [n], one label a row, not {list(array.shape)}")
    if array.dtype.kind in "iu":
        return array, None
    code_of: dict[Any, int] = {}
    try:
        codes = np.array([code_of.setdefault(label, len(code_of)) for label in array.tolist()])
    except TypeError as error:
        raise TypeError(f"{name} must hold one integer or string a row: {error}") from None
    unusable = [code for label, code in code_of.items() if not _is_label(label)]
    if unusable:
        rows = np.flatnonzero(np.isin(codes, unusable))
        raise ValueError(
            f"{name} must be integers or strings, but are missing or of another kind "
            f"({array[rows[0]]!r}) in rows {first_few(rows, len(rows))}"
        )
    return codes, label_array(list(code_of))


def _is_label(label: Any) -> bool:
    whole_float = isinstance(label, float | np.floating) and float(label).is_integer()
    return whole_float or isinstance(label, int | str | bytes | tuple | np.integer)

"""Labelled images as one uint8 array."""

import hashlib
import os
from typing import Any, Self

import numpy as np
import torch

from fastproto.data.arrays import Array, Labels, as_numpy, as_tensor
from fastproto.data.bank import PARTS, checked_ids
from fastproto.data.labels import ClassIndex
from fastproto.io.npz import read_arrays, write_arrays
from fastproto.utils.checks import first_few, require_memory

_FIELDS = ("images", "labels", "class_names", "split")


class ImageSet:
    """Images with their classes, laid out as an .npz file of images is.

    Args:
        images: uint8 [n, H, W], [n, H, W, 1] or [n, H, W, 3]. They are read in place.
        labels: [n] integers that index `class_names` and `split`; without those, any integers or
            strings.
        class_names: [C].
        split: [C], "train", "val" or "test" for each class.
        name: the standard set that these are, which chooses the default recipe.
        ids: [n], such as file names, for the bank that `extract` makes.
        bits: the depth at which 16-bit files were read, if there were any.
    """

    def __init__(
        self,
        images: Array,
        labels: Labels,
        class_names: Labels | None = None,
        split: Labels | None = None,
        *,
        name: str | None = None,
        ids: Labels | None = None,
        bits: int | None = None,
    ) -> None:
        pixels = as_tensor(images, "images").cpu()
        self.images = pixels[..., None] if pixels.ndim == 3 else pixels
        if pixels.dtype != torch.uint8:
            raise TypeError(f"images must be uint8, from 0 to 255, not {pixels.dtype}")
        if self.images.ndim != 4 or self.images.shape[3] not in (1, 3) or pixels.numel() == 0:
            raise ValueError(
                f"images must have shape [n, H, W] or [n, H, W, 3], not {list(pixels.shape)}"
            )
        index = ClassIndex.from_labels(labels)
        if index.sizes.sum() != len(pixels):
            raise ValueError(f"there are {len(pixels)} images, but {index.sizes.sum()} labels")
        # From here on, classes are numbered in order of first appearance and none is empty.
        self.labels = index.class_of_rows(len(pixels))
        names = index.names if class_names is None else _look_up("class_names", class_names, index)
        self.class_names = names.astype(str) if names.dtype.kind in "OS" else names
        self.split = None if split is None else _look_up("split", split, index).astype(str)
        self.name, self.bits = name, bits
        self.ids = None if ids is None else checked_ids(ids, len(pixels))
        if self.split is not None and (wrong := sorted(set(self.split.tolist()) - set(PARTS))):
            raise ValueError(f"split must hold only {PARTS}, not {first_few(wrong, len(wrong))}")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read an .npz file of images. No code in the file is run."""
        arrays = read_arrays(path, _FIELDS)
        try:
            if "images" not in arrays or "labels" not in arrays:
                raise ValueError("it needs 'images' and 'labels'")
            return cls(arrays["images"], arrays["labels"], *map(arrays.get, _FIELDS[2:]))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is not a set of images: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz file that `load_images` reads, atomically."""
        arrays = self.images.squeeze(3).numpy(), self.labels, self.class_names, self.split
        write_arrays(
            path, {name: x for name, x in zip(_FIELDS, arrays, strict=True) if x is not None}
        )

    @property
    def size(self) -> tuple[int, int]:
        return self.images.shape[1], self.images.shape[2]

    @property
    def channels(self) -> int:
        return self.images.shape[3]

    def __len__(self) -> int:
        return len(self.images)

    def __repr__(self) -> str:
        shape = " x ".join(map(str, self.images.shape[1:]))
        return f"ImageSet({len(self):,} images of {shape}, {self.describe_classes()})"

    def describe_classes(self) -> str:
        if self.split is None:
            return f"{len(self.class_names):,} classes"
        counts = (f"{(self.split == part).sum():,} {part}" for part in PARTS)
        return f"{' / '.join(counts)} classes"

    def rows(self, part: str) -> np.ndarray:
        """Return the numbers of the images in "train", "val", "test" or "all"."""
        if part == "all":
            return np.arange(len(self))
        if part not in PARTS:
            raise ValueError(f"split must be one of {(*PARTS, 'all')}, not {part!r}")
        if self.split is None:
            raise ValueError(f"split={part!r} was asked for, but the images record no class split")
        return np.flatnonzero((self.split == part)[self.labels])

    def parts(self) -> dict[Any, str] | None:
        """Return {class name: "train" | "val" | "test"}, if there is a split."""
        if self.split is None:
            return None
        return dict(zip(self.class_names.tolist(), self.split.tolist(), strict=True))

    def with_split(self, split: Labels, name: str | None = None) -> Self:
        """Return the same images with `split` [C] as their classes' parts."""
        arrays = self.images, self.labels, self.class_names, split
        return type(self)(*arrays, name=name or self.name, ids=self.ids, bits=self.bits)

    def with_held_out_classes(self) -> Self:
        """Return these images, split 64 / 16 / 20 by a hash of the class names if they are not."""
        if self.split is not None:
            return self
        count = len(self.class_names)
        # A part is of use only with two classes.
        test = max(2, round(0.2 * count)) if count >= 4 else 0
        val = max(2, round(0.16 * count)) if count >= 6 else 0
        digests = [hashlib.sha256(str(name).encode()).hexdigest() for name in self.class_names]
        parts = np.repeat(PARTS, [count - val - test, val, test])
        return self.with_split(parts[np.argsort(digests, kind="stable").argsort()])

    def with_rotations(self) -> Self:
        """Return these images and their right-angle turns, each as a class in the same part."""
        if self.size[0] != self.size[1]:
            raise ValueError(f"rotations need square images; these are {self.size}")
        require_memory(8 * self.images.numel(), "the rotated images", "do without rotations")
        classes = len(self.class_names)
        return type(self)(
            torch.cat([self.images.rot90(turn, (1, 2)) for turn in range(4)]),
            np.concatenate([self.labels + turn * classes for turn in range(4)]),
            _turned(self.class_names.tolist()),
            None if self.split is None else np.tile(self.split, 4),
            name=self.name,
            ids=None if self.ids is None else _turned(self.ids.tolist()),
            bits=self.bits,
        )

    def fingerprint(self) -> str:
        """Return a hash of the pixels, the classes and the split."""
        split = None if self.split is None else self.split.tolist()
        digest = hashlib.sha256(repr((tuple(self.images.shape), split)).encode())
        digest.update(self.labels.astype("<i8").tobytes())
        for block in self.images.split(1024):
            digest.update(block.contiguous().numpy().data)
        return digest.hexdigest()


def _turned(names: list[Any]) -> list[str]:
    return [f"{name}@{90 * turn}" for turn in range(4) for name in names]


def _look_up(name: str, values: Any, index: ClassIndex) -> np.ndarray:
    table, labels = as_numpy(values), index.names
    usable = table.ndim == 1 and labels.dtype.kind in "iu"
    if not usable or labels.min() < 0 or labels.max() >= len(table):
        raise ValueError(
            f"{name} must have one entry a class, and labels must be integers that index it, "
            f"from 0 to {table.size - 1}"
        )
    return table[labels]

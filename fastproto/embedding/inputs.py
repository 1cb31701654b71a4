"""The texts or images that a user gives `embed`, with their labels and ids."""

import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from PIL.Image import Image
from torch import Tensor

from fastproto.data.arrays import Labels
from fastproto.data.bank import FeatureBank, checked_ids
from fastproto.data.labels import ClassIndex
from fastproto.embedding.datasets import load_images, standard_name
from fastproto.embedding.folders import (
    SUFFIXES,
    find_classes,
    image_files,
    loose_images,
    relative_names,
)
from fastproto.embedding.images import ImageSet
from fastproto.embedding.texts import Columns, holds_text, read_lines, table_texts
from fastproto.io import read_table
from fastproto.io.formats import is_table_file
from fastproto.io.frames import as_arrow
from fastproto.utils.checks import first_few

# DataFrames and Arrow tables pass as iterables.
RawData = str | os.PathLike[str] | ImageSet | Iterable[str | os.PathLike[str] | Image]


@dataclass(frozen=True)
class Inputs:
    """Texts, or images as paths, Pillow images or uint8 arrays [H, W, C].

    Attributes:
        labels, ids: [n], if there are any.
        split: each label's part, if there is a class split.
    """

    modality: Literal["text", "image"]
    items: Sequence[Any]
    labels: Any = None
    ids: Any = None
    split: Mapping[Any, str] | None = None

    def __post_init__(self) -> None:
        """Refuse now what the bank would refuse after all the work."""
        if len(self.items) == 0:
            raise ValueError("there is nothing to embed: the data has no rows")
        if self.ids is not None:
            checked_ids(self.ids, len(self.items))
        if self.labels is not None:
            count = ClassIndex.from_labels(self.labels).sizes.sum()
            if count != len(self.items):
                raise ValueError(
                    f"there are {len(self.items)} {self.modality}s, but {count} labels"
                )

    @classmethod
    def from_image_set(cls, images: ImageSet, part: str = "all") -> Self:
        rows, pixels = images.rows(part), images.images.numpy()
        if len(rows) == 0:
            raise ValueError(f"there are no {part!r} images: {images.describe_classes()}")
        labels = images.class_names[images.labels[rows]]
        ids = None if images.ids is None else images.ids[rows]
        return cls("image", [pixels[row] for row in rows], labels, ids, images.parts())

    def select(self, part: str) -> Self:
        """Return the rows of a folder's classes in "train", "val", "test" or "all"."""
        if part == "all":
            return self
        if self.split is None:
            raise ValueError(f"split={part!r} was asked for, but the images record no class split")
        rows = [row for row, label in enumerate(self.labels) if self.split[label] == part]
        if not rows:
            raise ValueError(f"there are no {part!r} images")
        items, labels, ids = ([x[row] for row in rows] for x in (self.items, self.labels, self.ids))
        return replace(self, items=items, labels=labels, ids=ids)

    def bank(self, features: Tensor, **recorded: Any) -> FeatureBank:
        return FeatureBank(features, self.labels, split=self.split, ids=self.ids, **recorded)


def read_inputs(
    data: RawData,
    labels: Labels | Literal[False] | None = None,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    id_column: str | None = None,
    encoding: str | None = None,
) -> Inputs:
    """Read `data` as `embed` does. Given labels, or False for none, its own are left unread."""
    columns, own_labels = Columns(text_column, label_column, id_column), labels is None
    path = Path(data) if isinstance(data, str | os.PathLike) else None
    if path is not None and not os.path.exists(path) and standard_name(os.fspath(path)) is None:
        raise FileNotFoundError(f"{path} is not a file or a folder; give texts in a list")
    is_table = path is not None and path.suffix.lower() != ".txt" and is_table_file(path)
    table = read_table(path, encoding=encoding) if path and is_table else as_arrow(data)
    if table is not None and path is None and table.num_columns == 1 and not any(columns):
        inputs = _from_items(table[0].to_pylist(), Path())
    elif table is not None:
        texts, found, ids = table_texts(table, columns, own_labels)
        inputs = _from_items(texts, path.parent if path else Path(), found, ids)
    elif any(columns):
        raise ValueError("columns were named, but the data is not a table")
    elif isinstance(data, ImageSet):
        inputs = Inputs.from_image_set(data)
    elif isinstance(data, str | os.PathLike):
        inputs = _from_path(data, own_labels, encoding)
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes | set):
        inputs = _from_items(list(data), Path())
    else:
        raise TypeError(f"data must be a path, a table or a list, not {type(data).__name__}")
    if own_labels:
        return inputs
    return replace(inputs, labels=None if labels is False else labels, split=None)


def is_raw(path: str | os.PathLike[str], dim: int, encoding: str | None = None) -> bool:
    """Return whether a path holds images or text, and not features of width `dim`."""
    path = Path(path)
    if path.is_dir() or path.name.lower().endswith(SUFFIXES):
        return True
    if path.suffix.lower() == ".npz" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return "images.npy" in archive.namelist() and "features.npy" not in archive.namelist()
    is_readable = path.suffix.lower() == ".txt" or is_table_file(path)
    return is_readable and holds_text(path, dim, encoding)


def read_image_folder(root: Path, with_labels: bool = True) -> Inputs:
    """List a folder's images. Its subfolders are the classes, if it has any."""
    classes = find_classes(root) if with_labels else []
    if not classes:
        if not (paths := image_files(root)):
            raise ValueError(f"{root} has no images")
        return Inputs("image", paths, ids=relative_names(paths, root))
    if loose := relative_names(loose_images(root), root):
        raise ValueError(
            f"{root} has folders of classes, but also images in none of them: "
            f"{first_few(loose, len(loose))}. Move them, or embed all the images without labels "
            "(labels=False, --no-labels)"
        )
    paths = [path for found in classes for path in found.paths]
    labels = [found.name for found in classes for _ in found.paths]
    split = {found.name: found.part for found in classes if found.part}
    return Inputs("image", paths, labels, relative_names(paths, root), split or None)


def _from_path(data: str | os.PathLike[str], with_labels: bool, encoding: str | None) -> Inputs:
    path = Path(data)
    if standard_name(data) is not None or path.suffix.lower() == ".npz":
        return Inputs.from_image_set(load_images(data))
    if path.is_dir():
        return read_image_folder(path, with_labels)
    if path.name.lower().endswith(SUFFIXES):
        return Inputs("image", [path], ids=[path.name])
    if path.suffix.lower() == ".txt":
        return _from_items(read_lines(path, encoding), path.parent)
    raise ValueError(f"{path} is not a table, a .txt file, an image or an .npz file of images")


def _from_items(items: Sequence[Any], folder: Path, labels: Any = None, ids: Any = None) -> Inputs:
    """Take strings as texts, unless all are names of image files, which start from `folder`."""
    if labels is not None:
        _refuse_blanks(labels, "label", "Fill them in, or pass labels=False (--no-labels)")
    if items and all(isinstance(item, Image) for item in items):
        return Inputs("image", items, labels, ids)
    _refuse_blanks(items, "text", "Fill them in or remove the rows")
    if items and all(isinstance(x, os.PathLike) or _names_image(x) for x in items):
        names = [os.fspath(item) for item in items]
        return Inputs("image", [folder / name for name in names], labels, ids or names)
    if others := [(row, item) for row, item in enumerate(items, 1) if not isinstance(item, str)]:
        row, item = others[0]
        raise TypeError(
            "the data must be all strings, all paths of images or all Pillow images, but row "
            f"{row} is of type {type(item).__name__}"
        )
    return Inputs("text", [str(item) for item in items], labels, ids)


def _names_image(item: object) -> bool:
    return isinstance(item, str) and item.lower().endswith(SUFFIXES)


def _refuse_blanks(cells: Sequence[object], what: str, advice: str) -> None:
    def is_blank(cell: object) -> bool:
        if isinstance(cell, float):
            return bool(np.isnan(cell))
        return cell is None or (isinstance(cell, str) and not cell.strip())

    if rows := [row for row, cell in enumerate(cells, 1) if is_blank(cell)]:
        raise ValueError(
            f"the {what} is empty in row{'s' * (len(rows) > 1)} {first_few(rows, len(rows))} "
            f"(from 1, after any header). {advice}"
        )

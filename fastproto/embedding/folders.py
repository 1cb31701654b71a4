"""Finding the images of a folder, and their classes."""

import csv
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastproto.data.bank import PARTS
from fastproto.embedding.decoding import decode_files
from fastproto.embedding.images import ImageSet
from fastproto.embedding.sizes import Size
from fastproto.utils.checks import first_few

# Formats that Pillow needs a plug-in for are listed too, so that none is skipped unnoticed.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".jxl", ".png", ".gif", ".bmp", ".tif", ".tiff"),
    *(".webp", ".avif", ".heic", ".heif", ".pbm", ".pgm", ".ppm", ".pnm", ".tga"),
)
_PART_OF_FOLDER = {part: part for part in PARTS} | {"valid": "val", "validation": "val"}


class ClassFiles(NamedTuple):
    name: str
    part: str | None
    paths: list[Path]


def read_folder(root: Path, size: Size | None, bits: int | None, progress: bool) -> ImageSet:
    if not (classes := find_classes(root)):
        raise ValueError(f"{root} has no folders of images; each class needs a folder of its own")
    names, parts, files = zip(*classes, strict=True)
    paths = [path for found in files for path in found]
    pixels, bits = decode_files(paths, size, bits, progress)
    labels = np.repeat(np.arange(len(names)), [len(found) for found in files])
    split, ids = parts if parts[0] else None, relative_names(paths, root)
    return ImageSet(pixels, labels, names, split, ids=ids, bits=bits)


def find_classes(root: Path) -> list[ClassFiles]:
    """List class/*, part/class/*, or images/ beside train.csv, val.csv and test.csv."""
    listed = (root / "train.csv").is_file() and (root / "images").is_dir()
    classes = _listed_classes(root) if listed else _class_folders(root)
    unique, counts = np.unique([found.name for found in classes], return_counts=True)
    if repeated := unique[counts > 1].tolist():
        raise ValueError(
            f"{root}: few-shot learning tests on classes that it has not trained on, but these "
            f"are in more than one part: {first_few(repeated, len(repeated))}. If the parts "
            "divide each class's images, give one part's folder at a time"
        )
    return classes


def loose_images(root: Path) -> list[Path]:
    """Return the images that lie beside class folders, and so have no class."""
    loose, folders = _contents(root)
    for folder in folders:
        if folder.name.lower() in _PART_OF_FOLDER:
            files, inner = _contents(folder)
            loose += files if files and len(_classes_in(inner, None)) > 1 else []
    return loose


def relative_names(paths: list[Path], root: Path) -> list[str]:
    depth = len(root.parts)
    return ["/".join(path.parts[depth:]) for path in paths]


def image_files(folder: Path) -> list[Path]:
    """Return the images at any depth below `folder`, in an order that every system shares."""
    files, folders = _contents(folder)
    return files + [path for inner in folders for path in image_files(inner)]


def _contents(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return a folder's own images and its subfolders."""
    with os.scandir(folder) as entries:
        found = sorted(
            (entry.name, entry.is_dir())
            for entry in entries
            if not entry.name.startswith((".", "__MACOSX", "@eaDir"))
        )
    images = [name for name, inner in found if not inner and name.lower().endswith(SUFFIXES)]
    return [folder / name for name in images], [folder / name for name, inner in found if inner]


def _classes_in(folders: list[Path], part: str | None) -> list[ClassFiles]:
    classes = (ClassFiles(folder.name, part, image_files(folder)) for folder in folders)
    return [found for found in classes if found.paths]


def _class_folders(root: Path) -> list[ClassFiles]:
    in_parts, others = [], []
    for folder in _contents(root)[1]:
        part = _PART_OF_FOLDER.get(folder.name.lower())
        classes = _classes_in(_contents(folder)[1], part) if part else []
        if len(classes) > 1 or (classes and not _contents(folder)[0]):
            in_parts += classes
        else:  # a class can be called "train"
            others.append(folder)
    plain = _classes_in(others, None)
    if in_parts and plain:
        raise ValueError(
            f"{root} is split into train, val and test folders of classes, but also has images in "
            f"{first_few((found.name for found in plain), len(plain))}. Move each class into a part"
        )
    return in_parts or plain


def _listed_classes(root: Path) -> list[ClassFiles]:
    files: dict[tuple[str, str], list[Path]] = {}
    for part in PARTS:
        table = root / f"{part}.csv"
        if not table.is_file():
            continue
        with open(table, newline="", encoding="utf-8-sig") as file:
            for line, row in enumerate(csv.DictReader(file), 2):
                if not (row.get("filename") and row.get("label")):
                    raise ValueError(f"{table}, line {line}: needs the columns filename and label")
                files.setdefault((row["label"], part), []).append(root / "images" / row["filename"])
    return [ClassFiles(name, part, paths) for (name, part), paths in files.items()]

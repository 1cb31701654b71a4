"""Omniglot and CIFAR-100, from their authors' archives."""

import tarfile
import zipfile
from pathlib import Path, PurePosixPath
from typing import IO, BinaryIO

import numpy as np
import pooch
from filelock import FileLock
from PIL import Image

from fastproto.embedding.decoding import Cache, cache_folder
from fastproto.embedding.folders import image_files
from fastproto.embedding.images import ImageSet
from fastproto.embedding.sizes import Size

_LAKE = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
# Each set's archives, as {address: checksum}.
OMNIGLOT = {
    f"{_LAKE}/images_background.zip": "md5:68d2efa1b9178cc56df9314c21c6e718",
    f"{_LAKE}/images_evaluation.zip": "md5:6b91aef0f799c5bb55b94e3f2daec811",
}
CIFAR100 = {
    "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz": (
        "md5:03b5dce01913d631647c71ecec9e9cb8"
    )
}


def read_omniglot(root: Path | None, size: Size) -> ImageSet:
    """Read Alphabet/character/*.png from the archives, or from a folder they were unpacked in."""
    unpacked = image_files(root) if root is not None and root.is_dir() else []
    sources = unpacked or _archives(OMNIGLOT, root)

    def write(file: BinaryIO) -> None:
        drawings = {path.parts[-3:]: _drawing(path, str(path), size) for path in unpacked}
        for source in () if unpacked else sources:
            drawings |= _zipped_drawings(source, size)
        order = sorted(drawings)
        labels = ["/".join(parts[:-1]) for parts in order]
        np.savez(file, images=np.stack([drawings[parts] for parts in order]), labels=labels)

    return ImageSet.load(Cache(sources).file("omniglot.npz", size, write))


def read_cifar100(root: Path | None) -> ImageSet:
    """Read the 100 fine classes, with the training and test images of each together."""
    (source,) = _archives(CIFAR100, root)

    def write(file: BinaryIO) -> None:
        try:
            with tarfile.open(source, "r|gz") as archive:
                members = {
                    PurePosixPath(member.name).name: content.read()
                    for member in archive
                    if member.isfile() and (content := archive.extractfile(member))
                }
            names = members["fine_label_names.txt"].decode().split()
            # A row is the coarse label, the fine label and three planes of 32 x 32.
            rows = np.frombuffer(members["train.bin"] + members["test.bin"], np.uint8)
            rows = rows.reshape(-1, 3074)
        except (tarfile.TarError, KeyError, ValueError) as error:
            raise ValueError(f"{source} is not CIFAR-100's binary archive: {error!r}") from None
        rows = rows[np.argsort(rows[:, 1], kind="stable")]
        images = rows[:, 2:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        np.savez(file, images=images, labels=rows[:, 1], class_names=names)

    return ImageSet.load(Cache([source]).file("cifar100.npz", None, write))


def _archives(checksums: dict[str, str], root: Path | None) -> list[Path]:
    """Return the user's archives, or else download them into the cache."""
    names = [PurePosixPath(url).name for url in checksums]
    if root is not None:
        return [root] if root.is_file() else [root / name for name in names]
    paths = []
    for name, (url, checksum) in zip(names, checksums.items(), strict=True):
        try:
            with FileLock(cache_folder() / f"{name}.lock"):
                paths.append(Path(pooch.retrieve(url, checksum, name, cache_folder())))
        except (OSError, ValueError) as error:
            raise OSError(
                f"{url} could not be downloaded: {error}. If you have a copy, give it as the root"
            ) from None
    return paths


def _zipped_drawings(source: Path, size: Size) -> dict[tuple[str, ...], np.ndarray]:
    try:
        with zipfile.ZipFile(source) as archive:
            members = map(PurePosixPath, archive.namelist())
            drawings = {
                path.parts[-3:]: _drawing(archive.open(str(path)), f"{source}/{path}", size)
                for path in members
                if path.suffix == ".png" and not path.name.startswith(".")
            }
    except zipfile.BadZipFile as error:
        raise ValueError(f"{source} is not an archive of Omniglot: {error}") from None
    if not drawings:
        raise ValueError(f"{source} is not an archive of Omniglot: it has no .png files")
    return drawings


def _drawing(source: Path | IO[bytes], name: str, size: Size) -> np.ndarray:
    """Return a drawing as Snell et al. prepared it: nearest-neighbour, with the ink as 255."""
    try:
        with Image.open(source) as image:
            small = image.convert("L").resize(size[::-1], Image.Resampling.NEAREST)
    except OSError as error:
        raise ValueError(f"{name} cannot be read: {error}") from None
    return 255 - np.asarray(small)

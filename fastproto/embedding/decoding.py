"""Image files to a uint8 array, decoded once and then mapped from a cache."""

import hashlib
import json
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np
import platformdirs
import torch
from filelock import FileLock
from PIL import Image, ImageOps

from fastproto.embedding.console import progress_bar
from fastproto.embedding.sizes import Size
from fastproto.io.atomic import atomic_write
from fastproto.utils.checks import first_few

T = TypeVar("T")

DEFAULT_SIDE = 84
_CACHE_VERSION = 1  # raise it when the same files would decode to other pixels
_FILES_AT_ONCE = 256
# Pillow's decoders report damage in all of these ways.
_DAMAGE = (OSError, ValueError, TypeError, SyntaxError, struct.error, Image.DecompressionBombError)


def cache_folder() -> Path:
    folder = Path(os.environ.get("FASTPROTO_CACHE") or platformdirs.user_cache_dir("fastproto"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


class Cache:
    """Files derived from some sources, which are made anew when a source changes."""

    def __init__(self, sources: Iterable[Path]) -> None:
        places = [os.path.abspath(source) for source in sources]
        self._home = os.path.commonpath(places)
        self._state = _digest(
            (place, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            for place, status in zip(places, map(os.stat, places), strict=True)
        )

    def file(self, name: str, settings: object, write: Callable[[BinaryIO], None]) -> Path:
        """Return the path of a file, which `write` fills the first time."""
        entry = f"{_digest([self._home, settings])}-{name}"
        path = cache_folder() / f"{self._state}-{_CACHE_VERSION}-{entry}"
        with FileLock(path.with_name(f"{entry}.lock")):  # ranks on one machine wait for the first
            if not path.exists():
                # What the same sources gave before, and what a killed process left.
                for stale in path.parent.glob(f"*-{entry}*"):
                    stale.unlink()
                with atomic_write(path) as file:
                    write(file)
        return path


def _digest(items: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(ascii(item).encode())
    return digest.hexdigest()[:16]


def decode_files(paths: Sequence[Path], size: Size | None, progress: bool) -> np.ndarray:
    """Return the files' pixels [n, H, W, C], mapped from the cache. C is 1 if all are grey."""
    cache = Cache(paths)

    def survey(file: BinaryIO) -> None:
        headers = [(1, False), *_each_image(_inspect, paths, {})]  # `write` names what is damaged
        file.write(json.dumps([max(column) for column in zip(*headers, strict=True)]).encode())

    # Settling the size first lets a default and the same size given outright share their pixels.
    side, colour = json.loads(cache.file("survey.json", None, survey).read_text())
    shape, mode = size or (min(DEFAULT_SIDE, side),) * 2, "RGB" if colour else "L"

    def write(file: BinaryIO) -> None:
        faults: dict[Path, str] = {}
        layout = {"descr": "|u1", "fortran_order": False, "shape": (len(paths), *shape, len(mode))}
        np.lib.format.write_array_header_1_0(file, layout)
        with progress_bar("decoding", len(paths), progress) as show:
            decoded = _each_image(lambda image: _pixels(image, shape, mode), paths, faults)
            for done, pixels in enumerate(decoded, 1):
                file.write(pixels)
                show(done, "")
        if faults:
            listed = first_few((f"{path} ({faults[path]})" for path in sorted(faults)), len(faults))
            raise ValueError(
                f"{len(faults):,} of {len(paths):,} images cannot be read: {listed}. "
                "Repair or remove them"
            )

    return np.load(cache.file("images.npy", shape, write), mmap_mode="r")


def _each_image(
    read: Callable[[Image.Image], T], paths: Sequence[Path], faults: dict[Path, str]
) -> Iterator[T]:
    """Yield what `read` makes of each sound file, in order, and note why the others failed."""

    def attempt(path: Path) -> T | None:
        try:
            # Given a path, Pillow maps a TIFF's pixels, and garbles those that are stored turned.
            with open(path, "rb") as file, Image.open(file) as image:
                return read(image)
        except Image.UnidentifiedImageError:
            faults[path] = "not a known image format"
        except _DAMAGE as error:
            faults[path] = str(error)
        return None

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for first in range(0, len(paths), _FILES_AT_ONCE):
            results = pool.map(attempt, paths[first : first + _FILES_AT_ONCE])
            yield from (result for result in results if result is not None)


def _inspect(image: Image.Image) -> tuple[int, bool]:
    """Return the shorter side and whether there may be colour, from the header alone."""
    return min(image.size), Image.getmodebase(image.mode) != "L"


def _pixels(image: Image.Image, size: Size, mode: str) -> bytes:
    image.draft(None, (2 * max(size),) * 2)  # a large JPEG decodes faster at a fraction of its size
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError("32-bit pixels have no fixed range")
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return ImageOps.fit(image.convert(mode), size[::-1], Image.Resampling.BICUBIC).tobytes()

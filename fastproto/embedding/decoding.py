"""Image files to a uint8 array, decoded once and then mapped from a cache."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import platformdirs
from filelock import FileLock
from PIL import Image, ImageOps

from fastproto.embedding.console import progress_bar
from fastproto.embedding.pixels import Survey, check_bits, map_files, read_image, survey_files
from fastproto.embedding.sizes import Size
from fastproto.io.atomic import atomic_write

DEFAULT_SIDE = 84
_CACHE_VERSION = 2  # raise it when the same files would decode to other pixels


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
                # What the same sources gave before.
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


def decode_files(
    paths: Sequence[Path], size: Size | None, bits: int | None, progress: bool
) -> tuple[np.ndarray, int | None]:
    """Return the files' pixels [n, H, W, C], mapped from the cache, and the bit depth used.

    C is 1 if all are grey. `bits` is for 16-bit files, and by default fits the brightest of them.
    """
    cache = Cache(paths)

    def write_survey(file: BinaryIO) -> None:
        file.write(json.dumps(survey_files(paths)).encode())

    # Settling these first lets a default and the same value given outright share their pixels.
    survey = Survey(*json.loads(cache.file("survey.json", None, write_survey).read_text()))
    shape = size or (min(DEFAULT_SIDE, survey.side),) * 2
    mode, bits = "RGB" if survey.colour else "L", survey.bits and (check_bits(bits) or survey.bits)

    def decode(path: Path) -> bytes:
        image = read_image(path, mode, bits, least_side=2 * max(shape))
        return ImageOps.fit(image, shape[::-1], Image.Resampling.BICUBIC).tobytes()

    def write(file: BinaryIO) -> None:
        layout = {"descr": "|u1", "fortran_order": False, "shape": (len(paths), *shape, len(mode))}
        np.lib.format.write_array_header_1_0(file, layout)
        with progress_bar("decoding", len(paths), progress) as show:
            for done, pixels in enumerate(map_files(decode, paths), 1):
                file.write(pixels)
                show(done, "")

    return np.load(cache.file("images.npy", (shape, bits), write), mmap_mode="r"), bits

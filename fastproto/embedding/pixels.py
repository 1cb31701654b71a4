"""Opening image files of any kind as upright 8-bit pictures."""

import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image, ImageFile, ImageOps

from fastproto.utils.checks import first_few, whole_number

T = TypeVar("T")

BIT_DEPTHS = (8, 10, 12, 14, 16)  # that cameras and scanners store in 16-bit files
_FILES_AT_ONCE = 256
# Pillow's decoders report damage in all of these ways.
_DAMAGE = (OSError, ValueError, TypeError, SyntaxError, struct.error, Image.DecompressionBombError)
# Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low one.
_OTHER_BYTE_ORDER = {
    f"{mode};16{order}": f"{mode};16{other}"
    for mode in ("RGB", "RGBA")
    for order, other in ("BL", "LB", "NB")
}


class Survey(NamedTuple):
    """What some image files have in common."""

    side: int  # the longest of their shorter sides
    colour: bool
    bits: int | None  # the depth that holds their brightest 16-bit value; None if all are 8-bit


def survey_files(paths: Sequence[Path]) -> Survey:
    """Read the files' headers, and the pixels of 16-bit ones. `map_files` reports any damage."""

    def inspect(path: Path) -> tuple[int, bool, int]:
        try:
            with _opened(path) as image:
                side, colour = min(image.size), Image.getmodebase(image.mode) != "L"
                values = _deep_values(image, path)
        except _DAMAGE:
            return 1, False, 0
        used = 0 if values is None else max(1, int(_colours(values).max()).bit_length())
        return side, colour, used and min(depth for depth in BIT_DEPTHS if depth >= used)

    side, colour, bits = map(max, zip(*map_files(inspect, paths), strict=True))
    return Survey(side, bool(colour), bits or None)


def check_bits(bits: int | None) -> int | None:
    if bits is not None and not 8 <= whole_number("bits", bits) <= 16:
        raise ValueError(f"bits must be from 8 to 16, not {bits}")
    return None if bits is None else int(bits)


def map_files(read: Callable[[Path], T], paths: Sequence[Path]) -> Iterator[T]:
    """Yield what `read` makes of each file, in order. At the end, name all that it failed on."""
    faults: dict[Path, str] = {}

    def attempt(path: Path) -> T | None:
        try:
            return read(path)
        except Image.UnidentifiedImageError:
            faults[path] = "not a known image format"
        except _DAMAGE as error:
            faults[path] = str(error)
        return None

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for first in range(0, len(paths), _FILES_AT_ONCE):
            results = pool.map(attempt, paths[first : first + _FILES_AT_ONCE])
            yield from (result for result in results if result is not None)
    if faults:
        listed = first_few((f"{path} ({faults[path]})" for path in sorted(faults)), len(faults))
        count = f"{len(faults):,} images" if len(faults) > 1 else "an image"
        raise ValueError(f"{count} cannot be read: {listed}. Repair or remove what is damaged")


def read_image(path: Path, mode: str, bits: int | None, least_side: int = 0) -> Image.Image:
    """Return a file's picture in mode "L" or "RGB".

    Args:
        bits: how many of a 16-bit file's bits are in use.
        least_side: if given, a JPEG may be decoded, faster, at a fraction of its size down to this.
    """
    with _opened(path) as file:
        if least_side:
            file.draft(None, (least_side, least_side))
        values = _deep_values(file, path)
        if values is None:
            ImageOps.exif_transpose(file, in_place=True)
            return flatten(file, mode)
    bits = bits or 16
    if (brightest := int(_colours(values).max())) >> bits:
        raise ValueError(
            f"its values reach {brightest:,}, more than the {bits} bits that the others are read "
            "with; read them all with a larger bits= (--bits)"
        )
    _colours(values)[...] <<= 16 - bits  # alpha keeps its full range
    return flatten(Image.fromarray((values >> 8).astype(np.uint8)), mode)


def flatten(image: Image.Image, mode: str) -> Image.Image:
    """Return a copy in mode "L" or "RGB", with any transparency laid over white."""
    if image.mode == "F" or image.mode.startswith("I"):
        raise ValueError(f"{16 if '16' in image.mode else 32}-bit pixels have no fixed range")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    # Given a path, Pillow maps a TIFF's pixels, and garbles those that are stored turned.
    with open(path, "rb") as file, Image.open(file) as image:
        yield image


def _deep_values(image: ImageFile.ImageFile, path: Path) -> np.ndarray | None:
    """Return the upright uint16 values [H, W] or [H, W, C] of a 16-bit file, and None of others."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):
        return _upright_values(image)
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return None
    # A tile's arguments are its pixels' layout, alone or first.
    arguments = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in image.tile]
    if (swapped := _OTHER_BYTE_ORDER.get(str(arguments[0][0]))) is None:
        return None
    with _opened(path) as low:
        low.tile = [
            tile._replace(args=(swapped, *rest))
            for tile, (_, *rest) in zip(low.tile, arguments, strict=True)
        ]
        return _upright_values(image) << 8 | _upright_values(low)


def _upright_values(image: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    return np.array(image, np.uint16)


def _colours(values: np.ndarray) -> np.ndarray:
    return values if values.ndim == 2 else values[..., :3]

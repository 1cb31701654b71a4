"""The sizes of images."""

from collections.abc import Iterable
from typing import Any

from fastproto.utils.checks import whole_number

Size = tuple[int, int]  # height, width


def image_size(size: Any) -> Size:
    sides = tuple(size) if isinstance(size, Iterable) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"size must be a side or (height, width), not {size!r}")
    return whole_number("size", sides[0]), whole_number("size", sides[1])

"""Checks of arguments that several calls share."""

import math
import numbers
import operator
from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int, or raise an error that names the argument."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def real_number(name: str, value: Any, zero_ok: bool = False) -> float:
    """Return a positive, finite `value` as a float, or raise an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (0 < float(value) < math.inf or (zero_ok and value == 0)):
        raise ValueError(f"{name} must be {'zero or ' * zero_ok}positive and finite, not {value}")
    return float(value)


def checked_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"device {str(device)!r} cannot be used: {reason}") from None


def require_memory(size: int, what: str, advice: str) -> None:
    """Refuse an allocation that the machine cannot hold, before the system kills the process."""
    if size < 2**26:  # asking takes longer than a small call does
        return
    import psutil

    available = psutil.virtual_memory().available
    if size > available:
        raise ValueError(
            f"{what} would take {size / 1e9:,.1f} GB of memory, "
            f"and {available / 1e9:,.1f} GB is available; {advice}"
        )


def first_few(items: Iterable[Any], count: int) -> str:
    """List the first of `count` items, for an error message."""
    shown = ", ".join(map(str, islice(items, 8)))
    return shown if count <= 8 else f"{shown} and {count - 8:,} more"

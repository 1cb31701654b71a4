"""When two names of columns, or two labels, are the same."""

import re
from collections.abc import Sequence
from typing import Any

from fastproto.utils.checks import first_few


def column_order(names: Sequence[str] | None, wanted: Sequence[str] | None) -> list[int] | None:
    """Return where each of the columns `wanted` is among `names`, or None to keep their order."""
    if not names or not wanted or list(names) == list(wanted):
        return None
    places = {name.casefold(): c for c, name in enumerate(names)}
    places |= {name: c for c, name in enumerate(names)}
    order = [places.get(name, places.get(name.casefold(), -1)) for name in wanted]
    missing = [repr(name) for name, place in zip(wanted, order, strict=True) if place < 0]
    if 0 < len(missing) < len(wanted):
        raise ValueError(f"the features lack the columns {first_few(missing, len(missing))}")
    return None if missing else order


def as_text(label: Any) -> str:
    if isinstance(label, bytes):
        return label.decode(errors="backslashreplace")
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def label_key(label: Any) -> str:
    """Return the text that 7, 7.0, "7.0" and "7.00e+00" share, or True and "TRUE"."""
    text = as_text(label)
    if re.fullmatch(r"-?(0|[1-9]\d*)\.0+", text):
        return text.partition(".")[0]
    if re.fullmatch(r"-?\d\.\d+[eE]\+\d\d", text):
        return as_text(float(text))
    return text.lower() if text.lower() in ("true", "false") else text

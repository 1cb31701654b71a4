"""When two names of columns, or two labels, are the same."""

import fnmatch
import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from fastproto.utils.checks import first_few


@functools.lru_cache(maxsize=2**14)
def plain_name(name: str) -> str:
    """Return a name in lower case with underscores: "Class Name" and "className" are one."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[\W_]+", "_", spaced).strip("_").lower()


def listed(names: Iterable[str]) -> str:
    quoted = list(map(repr, names))
    return first_few(quoted, len(quoted))


def find_name(wanted: str, names: Sequence[str]) -> str:
    """Return the name that the caller means, in whatever letter case the file has it."""
    found = [wanted] if wanted in names else [n for n in names if n.casefold() == wanted.casefold()]
    if len(found) != 1:
        raise ValueError(f"there is no one column called {wanted!r} among {listed(names)}")
    return found[0]


def find_names(patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return the names that the caller means by names, and by patterns such as "emb_*"."""
    found: list[str] = []
    for pattern in patterns:
        if pattern in names or not set(pattern) & set("*?["):
            found.append(find_name(pattern, names))
        elif matches := [n for n in names if fnmatch.fnmatchcase(n.casefold(), pattern.casefold())]:
            found += matches
        else:
            raise ValueError(f"no column matches {pattern!r} among {listed(names)}")
    return list(dict.fromkeys(found))


@functools.lru_cache(maxsize=2**14)
def stem(name: str) -> str | None:
    """Return what precedes the number in a name such as "emb_12", or None if it has no number."""
    found = re.fullmatch(r"(?!#|unnamed)(.*?)\d+\W*", name.casefold())
    return found and found[1]


def numbered_run(names: Iterable[str]) -> list[str]:
    """Return the most names that differ only by a number, such as f0, f1, f2."""
    stems = {name: stem(name) for name in names if stem(name) is not None}
    common = [each for each, count in Counter(stems.values()).most_common(1) if count > 1]
    return [name for name, each in stems.items() if each in common]


def column_order(names: Sequence[str] | None, wanted: Sequence[str] | None) -> list[int] | None:
    """Return where each of the columns `wanted` is among `names`, or None to match by place.

    Names match whatever their case and punctuation. Columns are matched by place only if one side
    has no names, or the two share none.

    Raises:
        ValueError: if only some of the columns are there, or a numbered run of them is longer.
    """
    if names is None or wanted is None or list(names) == list(wanted):
        return None
    places = {plain_name(name): c for c, name in enumerate(names) if name[:1] != "#"}
    places |= {name: c for c, name in enumerate(names) if not re.fullmatch(r"#\d+", name)}
    order = [places.get(name, places.get(plain_name(name), -1)) for name in wanted]
    if max(order, default=-1) < 0 or all(name[:1] == "#" for name in wanted):
        return None
    uses = Counter(order)
    if missing := [name for name, c in zip(wanted, order, strict=True) if c < 0 or uses[c] > 1]:
        raise ValueError(f"the features lack the columns {listed(missing)}, but have the others")
    stems = {stem(names[c]) for c in order}
    extra = [name for c, name in enumerate(names) if c not in uses and {stem(name)} == stems]
    if extra and stems != {None}:
        raise ValueError(
            f"the features have the columns {listed(extra)} beyond the {len(wanted)} expected; if "
            "they come from the same model, choose with feature_columns= (--feature-columns)"
        )
    return order


def as_text(label: Any) -> str:
    if isinstance(label, bytes):
        return label.decode(errors="backslashreplace")
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def label_key(label: Any) -> str:
    """Return the text that 7, 7.0, "7.0" and "7.00e+00" share, or True and "TRUE"."""
    text = as_text(label)
    if not text.isascii():  # macOS parts accents from their letters; web pages have no-break spaces
        return unicodedata.normalize("NFC", text).replace("\xa0", " ")
    if "." not in text:
        return text.lower() if text.lower() in ("true", "false") else text
    if re.fullmatch(r"-?(0|[1-9]\d*)\.0+", text):
        return text.partition(".")[0]
    return as_text(float(text)) if re.fullmatch(r"-?\d\.\d+[eE]\+\d\d", text) else text

"""What the name of a column or an array says about it, and what its text looks like."""

import functools
import re
from collections.abc import Callable, Collection, Sequence

from fastproto.io.names import plain_name
from fastproto.utils.checks import first_few

_MEANINGS = {
    "features": r"(all_)?(emb(ed|edding)?|feat(ure)?|vector)s?",
    "some features": r"((?!(has|is|n|num)_).*_)?(emb(ed|edding)?s?|feat(ure)?s|feature_vector)"
    r"(_(vectors?|values|list|array|json|str|b64|base64))?",
    "labels": r"(all_)?(labels?|class|targets?|category)(_?(name|text))?|y",
    "about labels": r"(.*_)?(labels?|class(es)?)(_.*)?|y_true|ground_truth",
    "id": r"(.*_)?(ids?|uu?id)|id_.*|(file|image|img)?_?(name|path)s?|files?|url"
    r"|(row|line|sample|item|record|user|image|doc)_?(id|n[or]|num(ber)?)",
    "index": r"idx|index|row|no|nr|unnamed_\d+|(index_)?level_\d+|index_\d+|",
    "part": r"split|set|subset|partition|fold|is_(train|test|val|valid)",
    "time": r"(.*_)?(timestamp|date|datetime)(_.*)?|.*ed_at",
    "group": r"(subject|patient|participant|person|donor|animal|speaker|user|session|recording"
    r"|trial|batch|group)(_n[or]|_num(ber)?)?",
    "count": r"(n|num)_.*|.*_count",
    # These may be measurements too.
    "moment": r"time|ts|year|month|day|start|end|frame",
    "code": r"(.*_)?(idx|index|key)|number|line|site|plate|run|visit|rep|device|camera|sample",
}
# In any notation, (0.5) and 1,234.5 too, so that one which cannot be read is refused by name.
NUMBER = re.compile(
    r"[-+−($€£]*((\d+([.,' \xa0]\d{3})*([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?) ?[-)%€]?",
    re.I,
)
# How a list begins: in brackets, as Python, NumPy, torch and R print one, or as bare numbers.
VECTOR = re.compile(
    r"(\w*\()?\[[\[\s]*(np\.\w+\(|tensor\()?[-+]?(\.?\d|nan)[^a-df-z]*?([,\])\s]|$)"
    r"|c?[({]\s*(np\.\w+\()?[-+]?[\d.][\d.e+-]*\)?,\s*[-+\d.n]"
    r"|([-+]?[\d.]+(e[-+]?\d+)?[,;|\s]+){2}[-+]?[\d.]",
    re.I,
)


@functools.lru_cache(maxsize=2**14)
def meaning(name: str) -> str | None:
    """Return the first of the meanings above that the name has."""
    plain = plain_name(name.rpartition("/")[2] if name.startswith("/") else name)
    return next((key for key, words in _MEANINGS.items() if re.fullmatch(words, plain)), None)


def named_features(names: Collection[str]) -> list[str]:
    """Return the names such as "embedding" or, failing those, such as "title_embedding"."""
    plain = [name for name in names if meaning(name) == "features"]
    return plain or [name for name in names if meaning(name) == "some features"]


def is_value(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or VECTOR.match(cell))


def only(what: str, candidates: Sequence[str], show: Callable[[str], str] = repr) -> str:
    """Return the one candidate for the "features" or the "labels", or say how to choose."""
    if len(candidates) != 1:
        found = first_few(map(show, candidates), len(candidates))
        found = f"could be any of {found}" if candidates else "were not found"
        option = "label_column" if what == "labels" else "feature_columns"
        raise ValueError(
            f"the {what} {found}; name them with {option}= (--{option.replace('_', '-')})"
        )
    return candidates[0]

"""Finding the features and the labels among a file's arrays."""

import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fastproto.utils.checks import first_few

Path = str | os.PathLike[str]
SAVED_GROUPS = "row_groups"  # the array in which a saved bank keeps them

_FEATURE_NAME = re.compile(r"(all_)?(feat(ure)?|emb(ed|edding)?|vector)s?|x")
_LABEL_NAME = re.compile(r"(all_)?(labels?|class|targets?|category)(_?(name|text))?|y")
_ID_NAME = re.compile(
    r"(.*_)?(ids?|idx|index|uu?id|key)(_.*)?|(row|line|sample|item|record|user|image|doc)_?(id|n[or]|num(ber)?)"
    r"|row|line|no|nr|number|unnamed_\d+|level_\d+|"
)


class BankArrays(NamedTuple):
    features: Any  # [n, D], [classes, rows, D] or {label: rows}
    labels: Any = None
    class_names: np.ndarray | None = None  # [C], which the labels index
    split: np.ndarray | None = None  # [C], likewise
    note: str | None = None  # on what the reader chose
    groups: Any = None  # [n]
    columns: list[str] | None = None  # [D], for a table with a column a feature
    ids: Any = None  # [n]
    model: str | None = None
    class_embeddings: dict[Any, Any] | None = None


class Choices(NamedTuple):
    """What the caller has settled about a file; `load` describes each."""

    label_column: str | None = None
    feature_columns: Sequence[str] | None = None
    decimal: str | None = None
    has_own_labels: bool = False
    group_column: str | None = None
    known_columns: Sequence[str] | None = None  # the features, if a table has them all

    @classmethod
    def checked(
        cls,
        label_column: str | None,
        feature_columns: str | Sequence[str] | None,
        decimal: str | None,
    ) -> Self:
        if decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
        columns = [feature_columns] if isinstance(feature_columns, str) else feature_columns
        return cls(label_column, columns, decimal)

    def for_table(self, names: Sequence[str]) -> Self:
        if self.feature_columns or not has_columns(names, self.known_columns):
            return self
        return self._replace(feature_columns=self.known_columns)


def has_columns(names: Sequence[str], wanted: Sequence[str] | None) -> bool:
    """Return whether to match columns by name, not by place. A part of them is an error."""
    if not wanted:
        return False
    found = set(names)
    missing = [name for name in wanted if name not in found]
    if missing and any(name in found and not name.startswith("#") for name in wanted):
        raise ValueError(f"the features lack the columns {listed(missing)}, but have the others")
    return not missing


@functools.lru_cache(maxsize=2**14)
def plain_name(name: str) -> str:
    """Return a name in lower case with underscores: "Class Name" and "className" are one."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[\W_]+", "_", spaced).strip("_").lower()


def names_features(name: str) -> bool:
    return bool(_FEATURE_NAME.fullmatch(plain_name(name)))


def names_labels(name: str) -> bool:
    return bool(_LABEL_NAME.fullmatch(plain_name(name)))


def names_ids(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(plain_name(name)))


def find_name(wanted: str, names: Sequence[str]) -> str:
    """Return the name that the caller means, in whatever letter case the file has it."""
    found = [wanted] if wanted in names else [n for n in names if n.casefold() == wanted.casefold()]
    if len(found) != 1:
        raise ValueError(f"there is no one column called {wanted!r} among {listed(names)}")
    return found[0]


def only_label(candidates: Sequence[str]) -> str:
    return _only("labels", candidates, "their column with label_column= (--label-column)")


def only_features(candidates: Sequence[str]) -> str:
    best = [name for name in candidates if names_features(name)] or candidates
    return _only("features", best, "them with feature_columns= (--feature-columns)")


def _only(what: str, candidates: Sequence[str], advice: str) -> str:
    if len(candidates) != 1:
        found = f"could be any of {listed(candidates)}" if candidates else "were not found"
        raise ValueError(f"the {what} {found}; name {advice}")
    return candidates[0]


def listed(names: Iterable[str]) -> str:
    quoted = list(map(repr, names))
    return first_few(quoted, len(quoted))


def from_object(stored: Any, choices: Choices) -> BankArrays:
    """Read an array, a pair, named arrays or {class: rows}, as various libraries save them."""
    if isinstance(stored, list | tuple):
        if len(stored) == 4 and isinstance(stored[2], Mapping):  # SimpleShot's
            return BankArrays(stored[2])
        if len(stored) == 2 and (_axes(stored[0]), _axes(stored[1])) == (2, 1):
            return BankArrays(*stored)
    if not isinstance(stored, Mapping):
        return BankArrays(stored)
    if "features" in stored:
        rest = dict(stored)
        ids, model, columns, vectors, names = (
            rest.pop(key, None)
            for key in (
                "ids",
                "model",
                "feature_names",
                "class_embeddings",
                "class_embedding_names",
            )
        )
        arrays = _from_named(
            rest,
            {name: _axes(value) for name, value in rest.items()},
            choices._replace(
                has_own_labels=choices.has_own_labels or set(rest) <= {"features", SAVED_GROUPS}
            ),
        )
        return arrays._replace(
            ids=ids,
            model=None if model is None else str(model),
            columns=None if columns is None else list(map(str, columns)),
            class_embeddings=None
            if names is None
            else dict(zip(names.tolist(), vectors, strict=True)),
        )
    axes = {name: _axes(value) for name, value in stored.items()}
    is_named = any(
        isinstance(name, str) and names_features(name) and len(name) > 1 for name in axes
    )
    is_by_class = len(axes) > 1 and set(axes.values()) == {2} and not is_named
    if (is_by_class and not choices.feature_columns) or not all(
        isinstance(name, str) for name in axes
    ):
        return BankArrays(stored)
    return _from_named(stored, axes, choices)


def _axes(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + _axes(value[0]) if value else 2  # an empty class still counts as rows
    return getattr(value, "ndim", 0)


def _from_named(arrays: Mapping[str, Any], axes: Mapping[str, int], choices: Choices) -> BankArrays:
    grouped = find_name(choices.group_column, [*arrays]) if choices.group_column else SAVED_GROUPS
    groups = arrays[grouped][:] if grouped in arrays else None
    names = [name for name in arrays if name != grouped]
    asked = [find_name(name, names) for name in choices.feature_columns or ()]
    chosen = only_features(asked or [n for n in names if axes[n] > 1 and not names_labels(n)])
    features, labels, label = arrays[chosen], None, None
    if choices.label_column is not None:
        label = find_name(choices.label_column, names)
    elif axes[chosen] == 2 and not choices.has_own_labels:
        per_row = [n for n in names if axes[n] == 1 and len(arrays[n]) == len(features)]
        others = [n for n in per_row if not names_ids(n) and n not in ("class_names", "split")]
        label = only_label([n for n in names if names_labels(n) and n != "class_name"] or others)
    if label is not None:
        labels = arrays[label][:]
    features = features[:]
    if chosen == "all_feats" and "count" in arrays and labels is not None:  # the rest is padding
        count = int(np.ravel(arrays["count"])[0])
        if not 0 < count <= len(features):
            raise ValueError(f"'count' is {count}, but 'all_feats' has {len(features)} rows")
        features, labels = features[:count], labels[:count]
        groups = None if groups is None else groups[:count]

    positions = np.arange(len(features)) if axes[chosen] == 3 else np.asarray(labels)
    by_class = {
        n: np.asarray(arrays[n][:]) for n in ("class_names", "split") if n in arrays and n != label
    }
    if choices.has_own_labels or (
        label is not None and choices.label_column and not names_labels(label)
    ):
        by_class = {}  # they describe other labels
    for name, values in by_class.items():
        whole = positions.dtype.kind in "iu" and values.ndim == 1
        if not whole or ((positions < 0) | (positions >= len(values))).any():
            raise ValueError(
                f"'{name}' must have one entry a class, and the labels must be integers that "
                f"index it, from 0 to {values.size - 1}"
            )
    is_usual = chosen == "features" and label in (None, "labels")
    note = (
        None
        if is_usual
        else f"features from {chosen!r}" + (f", labels from {label!r}" if label else "")
    )
    return BankArrays(
        features, labels, by_class.get("class_names"), by_class.get("split"), note, groups
    )

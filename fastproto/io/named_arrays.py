"""Which of a file's arrays are its features, its labels and its ids."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastproto.io import saved_bank
from fastproto.io.layouts import BankArrays, Choices
from fastproto.io.names import find_name, find_names, plain_name
from fastproto.io.vocabulary import meaning, named_features, only


def shape_of(value: Any) -> tuple[int, ...]:
    """Return the shape of an array, or of nested lists as their first items give it."""
    is_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    if is_objects or isinstance(value, list | tuple):
        return (len(value), *shape_of(value[0])) if len(value) else (0, 0)
    return tuple(getattr(value, "shape", ()))


def is_column(shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 or shape[1:] == (1,)


def from_object(stored: Any, choices: Choices) -> BankArrays:
    """Read an array, a pair, named arrays or {class: rows}, as various libraries save them."""
    if isinstance(stored, list | tuple):
        if len(stored) == 4 and isinstance(stored[2], Mapping):  # SimpleShot's
            return BankArrays(stored[2])
        if len(stored) == 2 and len(shape_of(stored[0])) > 1 and is_column(shape_of(stored[1])):
            stored = {"features": stored[0], "labels": stored[1]}
    if not isinstance(stored, Mapping) or not all(isinstance(name, str) for name in stored):
        return BankArrays(stored)
    shapes = {name: shape_of(value) for name, value in stored.items()}
    is_named = any(meaning(name) in ("features", "labels") and len(name) > 1 for name in shapes)
    tails = [shape[1:] for shape in shapes.values() if shape != (0, 0)]
    is_by_class = len(shapes) > 1 and len(set(tails)) == 1 == len(tails[0])
    if is_by_class and not (is_named or choices.patterns):
        return BankArrays(stored)
    return _assemble(stored, *_find_roles(shapes, choices), choices)


def _find_roles(shapes: dict[str, Any], choices: Choices) -> tuple[str, str | None, list[str]]:
    """Return the names of the features, of the labels, and of the arrays that identify the rows."""
    asked = choices.label_column if choices.needs_labels else None, choices.id_column
    label, ids, group = (x and find_name(x, [*shapes]) for x in (*asked, choices.group_column))
    free = {n: meaning(n) for n in shapes if n not in (label, ids, group, *saved_bank.EXTRAS)}
    named = named_features(free)
    matrices = [n for n in free if shapes[n] and not is_column(shapes[n]) and free[n] != "labels"]
    matrices = [name for name in matrices if name in ("x", "X")] or matrices
    features = only("features", find_names(choices.patterns, [*shapes]) or named or matrices)
    rows = shapes[features][:1]
    per_row = [n for n in free if n != features and shapes[n] in (rows, (*rows, 1))]
    keys = [ids] if ids else [name for name in per_row if free[name] in ("id", "index")]
    # Labels also tell [n, tokens, D] from [classes, rows, D], even where they are not needed.
    if label is None and (choices.needs_labels or len(shapes[features]) > 2):
        found = [n for n in free if free[n] == "labels" and (n != "class_name" or n in per_row)]
        others = [n for n in per_row if free[n] not in ("id", "index", "part", "time", "count")]
        label = only("labels", found or others) if found or others else None
    return features, label, sorted(keys, key=lambda name: plain_name(name) not in ("id", "ids"))


def _assemble(
    arrays: Mapping[str, Any], name: str, label: str | None, keys: list[str], choices: Choices
) -> BankArrays:
    shape = shape_of(arrays[name])
    if len(shape) < 2:
        raise ValueError(f"{name!r} must have shape [n, D], not {list(shape)}")
    count = shape[0]
    if name == "all_feats" and "count" in arrays:  # the rest is padding
        count = int(np.ravel(arrays["count"])[0])
        if not 0 < count <= shape[0]:
            raise ValueError(f"'count' is {count}, but 'all_feats' has {shape[0]} rows")

    def unpadded(key: str | None) -> Any:
        values = arrays.get(key) if key else None
        return values if values is None or count == shape[0] else values[:count]

    group = choices.group_column and find_name(choices.group_column, [*arrays])
    sources = {"features": name, "labels": label, "ids": keys[0] if keys else None}
    note = [f"{role} from {key!r}" for role, key in sources.items() if key not in (None, role)]
    bank = BankArrays(
        unpadded(name),
        unpadded(label),
        groups=unpadded(group or saved_bank.GROUPS),
        ids=np.ravel(unpadded(keys[0])) if keys and (len(shape) == 2 or 1 in shape[1:]) else None,
        keys={key: unpadded(key) for key in keys},
        note="; ".join(note) or None,
    )
    if label is not None:
        bank = _matched_to_labels(bank, name, label)
    has_other_labels = choices.label_column and meaning(choices.label_column) != "labels"
    return saved_bank.with_extras(bank, arrays, choices.needs_labels and not has_other_labels)


def _matched_to_labels(bank: BankArrays, name: str, label: str) -> BankArrays:
    """Check that each label is that of one row or, beside [classes, rows, D], of one class."""
    shape, labelled = shape_of(bank.features), shape_of(bank.labels)
    if len(shape) == 3 and labelled in (shape[:2], (shape[0] * shape[1],)):
        rows = bank.features if hasattr(bank.features, "reshape") else np.array(bank.features)
        return bank._replace(features=rows.reshape(-1, shape[2]), labels=np.ravel(bank.labels))
    if not is_column(labelled):
        raise ValueError(f"{label!r} must hold one label a row, not have shape {list(labelled)}")
    if len(shape) != 3 or 1 in shape[1:]:
        return bank
    if not len(np.unique(bank.labels)) == labelled[0] == shape[0]:
        raise ValueError(
            f"{name!r} has shape {list(shape)}, so {shape[1]} vectors for each of {label!r}; "
            f"pool them to [n, D], or leave {label!r} out if it is [classes, rows, D]"
        )
    return bank._replace(labels=None, class_names=np.ravel(bank.labels))

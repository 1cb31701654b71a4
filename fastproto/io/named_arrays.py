"""Which of a file's arrays are its features, its labels and its ids."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastproto.io import saved_bank
from fastproto.io.layouts import BankArrays, Choices
from fastproto.io.names import find_name, find_names, plain_name
from fastproto.io.vocabulary import meaning, only


def shape_of(value: Any) -> tuple[int, ...]:
    """Return the shape of an array, or of nested lists as their first items give it."""
    if isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    ):
        return (len(value), *shape_of(value[0])) if len(value) else (0, 0)
    return tuple(getattr(value, "shape", ()))


def from_object(stored: Any, choices: Choices) -> BankArrays:
    """Read an array, a pair, named arrays or {class: rows}, as various libraries save them."""
    if isinstance(stored, list | tuple):
        if len(stored) == 4 and isinstance(stored[2], Mapping):  # SimpleShot's
            return BankArrays(stored[2])
        if len(stored) == 2 and len(shape_of(stored[0])) > 1 and _is_column(shape_of(stored[1])):
            stored = {"features": stored[0], "labels": stored[1]}
    if not isinstance(stored, Mapping) or not all(isinstance(name, str) for name in stored):
        return BankArrays(stored)
    shapes = {name: shape_of(value) for name, value in stored.items()}
    is_named = any(meaning(name) in ("features", "labels") and len(name) > 1 for name in shapes)
    widths = {shape[1] if len(shape) == 2 else None for shape in shapes.values()} - {0}
    if (
        len(shapes) > 1
        and len(widths) == 1
        and None not in widths
        and not (is_named or choices.patterns)
    ):
        return BankArrays(stored)
    return _from_named(stored, shapes, choices)


def _is_column(shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 or shape[1:] == (1,)


def _from_named(arrays: Mapping[str, Any], shapes: dict[str, Any], choices: Choices) -> BankArrays:
    asked = (
        choices.label_column if choices.needs_labels else None,
        choices.group_column,
        choices.id_column,
    )
    label, group, ids = (name and find_name(name, [*arrays]) for name in asked)
    free = [name for name in arrays if name not in (label, group, ids, *saved_bank.EXTRAS)]
    matrices = [n for n in free if shapes[n][1:] > (1,) or shapes[n][2:] if meaning(n) != "labels"]
    named = [n for n in free if meaning(n) == "features"] or [
        n for n in matrices if n in ("x", "X")
    ]
    chosen = only("features", find_names(choices.patterns, [*arrays]) or named or matrices)
    if len(shape := shapes[chosen]) < 2:
        raise ValueError(f"{chosen!r} must have shape [n, D], not {list(shape)}")
    per_row = [
        n for n in free if n != chosen and _is_column(shapes[n]) and shapes[n][0] == shape[0]
    ]
    keys = [ids] if ids else [name for name in per_row if meaning(name) in ("id", "index")]
    if label is None and (choices.needs_labels or len(shape) > 2):
        found = [n for n in free if meaning(n) == "labels" and (n != "class_name" or n in per_row)]
        found = found or [
            n for n in per_row if n not in keys and meaning(n) not in ("part", "count")
        ]
        label = only("labels", found) if found else None

    features, labels, class_names = (
        arrays[chosen][:],
        None if label is None else arrays[label][:],
        None,
    )
    if label and not _is_column(shapes[label]) and (len(shape) == 2 or shapes[label] != shape[:2]):
        raise ValueError(
            f"{label!r} must hold one label a row, not have shape {list(shapes[label])}"
        )
    if labels is not None and len(shape) == 3 and 1 not in shape[1:]:
        labels = np.ravel(labels)
        if len(labels) == shape[0] * shape[1]:
            features = np.reshape(features, (-1, shape[2]))
        elif len(set(labels.tolist())) == len(labels) == shape[0]:  # the classes' names
            labels, class_names = None, labels
        else:
            raise ValueError(
                f"{chosen!r} has shape {list(shape)}, so {shape[1]} vectors for each of {label!r}; "
                f"pool them to [n, D], or leave {label!r} out if it is [classes, rows, D]"
            )
    groups, columns = arrays.get(group or saved_bank.GROUPS), {name: arrays[name] for name in keys}
    if chosen == "all_feats" and "count" in arrays:  # the rest is padding
        if not 0 < (count := int(np.ravel(arrays["count"])[0])) <= shape[0]:
            raise ValueError(f"'count' is {count}, but 'all_feats' has {shape[0]} rows")
        features, labels, groups = (
            x if x is None else x[:count] for x in (features, labels, groups)
        )
        columns = {name: values[:count] for name, values in columns.items()}
    keys.sort(key=lambda name: plain_name(name) not in ("id", "ids"))
    sources = {"features": chosen, "labels": label, "ids": keys[0] if keys else None}
    note = "; ".join(
        f"{role} from {name!r}" for role, name in sources.items() if name not in (None, role)
    )
    own_ids = (
        np.ravel(columns[keys[0]]) if keys and (labels is not None or len(shape) == 2) else None
    )
    found_arrays = BankArrays(
        features, labels, class_names, None, groups, own_ids, columns, note=note or None
    )
    has_classes = choices.needs_labels and not (
        choices.label_column and meaning(label or "") != "labels"
    )
    return saved_bank.with_extras(found_arrays, arrays, has_classes)

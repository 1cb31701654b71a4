"""Numbering one model's features of some rows as another's are, so that they can share episodes."""

import copy

import numpy as np
import torch

from fastproto.data.bank import FeatureBank
from fastproto.data.labels import ClassIndex, match_labels
from fastproto.io.names import as_text
from fastproto.utils.checks import first_few


def renumbered(bank: FeatureBank, first: FeatureBank, split: str | None) -> FeatureBank:
    """Return `first` with `bank`'s features in its rows under test, which alone may be read.

    Rows are matched by their ids if both banks have them, and else by their order in each class.
    """
    if bank.grouping is not None and first.grouping is None:
        raise ValueError("it has groups and the first bank has none; put it first")
    ours, theirs = (
        each.select(split or each.usual_part("test") or "all") if each.split else each
        for each in (bank, first)
    )
    index = _in_order_of(theirs.index, ours.index)
    targets = theirs.index.rows()
    if ours.ids is None or theirs.ids is None:
        sources = _by_order(index, theirs.index)
    else:
        sources = _by_id(ours, index, theirs)
    result, rows = copy.copy(first), bank.table.rows
    if len(rows) != len(first.table.rows) or not np.array_equal(sources, targets):
        rows = rows.new_zeros(len(first.table.rows), bank.dim)
        rows.index_copy_(0, torch.from_numpy(targets).to(bank.device), bank.read(sources))
    result.table, result.columns = bank.table._replace(rows=rows), bank.columns
    result.model, result.class_embeddings = bank.model, bank.class_embeddings
    return result


def _in_order_of(first: ClassIndex, index: ClassIndex) -> ClassIndex:
    same = np.array_equal(first.names, index.names)
    places = np.arange(len(first)) if same else match_labels(first.names, index.names)
    if len(missing := np.flatnonzero(places < 0)):
        raise ValueError(
            f"it lacks the classes {first_few(map(first.name, missing), len(missing))}"
        )
    if len(extra := np.setdiff1d(np.arange(len(index)), places)):
        raise ValueError(
            f"it alone has the classes {first_few(map(index.name, extra), len(extra))}"
        )
    index = index.take(places)
    for c in np.flatnonzero(index.sizes != first.sizes)[:1]:
        raise ValueError(
            f"it has {index.sizes[c]:,} rows of the class {first.name(c)}, not {first.sizes[c]:,}"
        )
    return index


def _by_order(index: ClassIndex, first: ClassIndex) -> np.ndarray:
    rows = index.rows(), first.rows()
    ends = first.sizes.cumsum()
    interleave_alike = np.array_equal(rows[0].argsort(), rows[1].argsort())
    are_blocks = all(
        (each[ends - 1] - each[ends - first.sizes] < first.sizes).all() for each in rows
    )
    if not (interleave_alike or are_blocks):
        raise ValueError(
            "its rows are in another order; give both banks ids (--id-column) to match them by"
        )
    return rows[0]


def _by_id(bank: FeatureBank, index: ClassIndex, first: FeatureBank) -> np.ndarray:
    def keys(part: FeatureBank, classes: ClassIndex) -> list[tuple[int, str]]:
        """Each row's class and id, class after class."""
        ids = np.asarray(part.ids)[np.searchsorted(part.row_numbers, classes.rows())]
        positions = np.repeat(np.arange(len(classes)), classes.sizes)
        return list(zip(positions.tolist(), map(as_text, ids.tolist()), strict=True))

    own, wanted = keys(bank, index), keys(first, first.index)
    if own == wanted:
        return index.rows()
    row_of = dict(zip(own, index.rows().tolist(), strict=True))
    if len(row_of) < len(own) or len(set(wanted)) < len(wanted):
        raise ValueError("its ids are in another order, and several rows of a class share one")
    if missing := [f"{key[1]!r} of {index.name(key[0])}" for key in wanted if key not in row_of]:
        raise ValueError(f"it lacks the rows {first_few(missing, len(missing))}")
    return np.array([row_of[key] for key in wanted])

"""The rows that episodes are drawn from: their classes, and perhaps their groups."""

from typing import Any, NamedTuple, Self

import numpy as np

from fastproto.data.bank import FeatureBank
from fastproto.data.inputs import Banks
from fastproto.data.labels import ClassIndex, match_labels
from fastproto.utils.checks import first_few


class Side(NamedTuple):
    """The rows that may be supports, or those that may be queries."""

    classes: ClassIndex
    rows: int  # in the table, of any class
    groups: np.ndarray | None  # [rows], a number for each row's group

    def class_of_rows(self) -> np.ndarray:
        return self.classes.class_of_rows(self.rows)


class Population(NamedTuple):
    """Both sides have the same classes in the same order, and number their groups alike."""

    support: Side
    query: Side

    @classmethod
    def of_classes(cls, index: ClassIndex) -> Self:
        side = Side(index, int(index.sizes.sum()), None)
        return cls(side, side)

    @classmethod
    def of(cls, banks: Banks, split: str | None) -> Self:
        bank, pool = banks
        support = _side(bank if split is None else bank.select(split))
        if pool is None:
            return cls(support, support)
        query = _side(pool if split is None or pool.split is None else pool.select(split))
        query = query._replace(classes=_in_order_of(support.classes, query.classes))
        if bank.grouping is None and pool.grouping is None:
            return cls(support, query)
        if bank.grouping is None or pool.grouping is None:
            raise ValueError(
                "groups must be given for both the features and the query pool, or for neither: "
                "pass groups= and query_pool=(features, labels, groups) (--groups, --query-groups)"
            )
        known = match_labels(pool.grouping.names, bank.grouping.names, "group")
        numbers = np.where(known < 0, len(bank.grouping.names) + np.arange(len(known)), known)
        return cls(support, query._replace(groups=numbers[pool.grouping.codes]))

    @property
    def has_pool(self) -> bool:
        return self.query is not self.support

    @property
    def has_groups(self) -> bool:
        return self.support.groups is not None

    def has_groups_of(self, other: "Population") -> bool:
        pairs: Any = zip(self, other, strict=True)
        return all(np.array_equal(mine.groups, theirs.groups) for mine, theirs in pairs)

    def with_groups_of(self, other: "Population") -> "Population":
        support = self.support._replace(groups=other.support.groups)
        query = self.query._replace(groups=other.query.groups)
        return Population(support, query if self.has_pool else support)


def _side(bank: FeatureBank) -> Side:
    codes = None if bank.grouping is None else bank.grouping.codes
    return Side(bank.index, len(bank.table.rows), codes)


def _in_order_of(index: ClassIndex, pool: ClassIndex) -> ClassIndex:
    """Return the pool's classes as `index` orders them, with no rows for those that it lacks."""
    places = match_labels(pool.names, index.names, "class")
    if len(strays := np.flatnonzero(places < 0)):
        known = first_few(map(index.name, range(len(index))), len(index))
        raise ValueError(
            "the query pool has classes with no support: "
            f"{first_few(map(pool.name, strays), len(strays))}. Supports are drawn from {known}"
        )
    starts, sizes = np.zeros((2, len(index)), np.int64)
    starts[places], sizes[places] = pool.starts, pool.sizes
    return ClassIndex(index.names, starts, sizes, pool.members)

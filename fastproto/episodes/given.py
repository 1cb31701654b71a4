"""Episodes that the caller gave, and the checks that any replayed episodes must pass."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from fastproto.data.labels import ClassIndex
from fastproto.episodes.batch import EpisodeBatch
from fastproto.episodes.design import Design
from fastproto.episodes.population import Population, Side
from fastproto.episodes.source import EMPTY, Episodes, EpisodeSource, Part, positions_by


@dataclass(frozen=True, eq=False)
class GivenEpisodes(EpisodeSource):
    episodes: Episodes
    ways_of: np.ndarray  # [episodes]

    @classmethod
    def copy_of(cls, episodes: Episodes) -> Self:
        own = Episodes(*(x.copy() for x in episodes.arrays), padded=episodes.padded)
        (count, ways, supports), queries = own.support.shape, own.query.shape[2]
        ways_of = _count_ways(own) if own.padded else np.full(count, ways)
        design = Design(tuple(np.union1d(ways_of, ways).tolist()), supports, queries)
        outliers = 0 if own.outliers is None else own.outliers.shape[1]
        return cls(design, count, supports, queries, outliers, own, ways_of)

    @property
    def is_padded(self) -> bool:
        return self.episodes.padded

    def parts(self, first: int, last: int, may_pack: bool = False) -> list[Part]:
        return [self._part(first + some) for some in positions_by(self.ways_of[first:last])]

    def _part(self, numbers: np.ndarray) -> Part:
        ways = int(self.ways_of[numbers[0]])
        if not self.is_padded:
            slots = self.supports, self.queries, self.outliers
            return Part(numbers, ways, *slots, False, ways * self.queries)
        supports, queries = (
            1 + int(np.flatnonzero((rows[numbers, :ways] != EMPTY).any((0, 1)))[-1])
            for rows in self.episodes.arrays[:2]
        )
        return Part(numbers, ways, min(supports, self.supports), queries, self.outliers, True, None)

    def fetch(self, part: Part, device: torch.device) -> EpisodeBatch:
        numbers, (support, query, *outliers) = part.numbers, self.episodes.arrays
        arrays = [
            numbers,
            support[numbers, : part.ways, : part.supports],
            query[numbers, : part.ways, : part.queries],
            *(rows[numbers] for rows in outliers),
        ]
        return EpisodeBatch(*(torch.from_numpy(np.ascontiguousarray(x)).to(device) for x in arrays))

    def check_fits(self, population: Population) -> None:
        def filled(rows: np.ndarray) -> np.ndarray:
            return (rows != EMPTY) | (not self.is_padded)

        support, query, *outliers = self.episodes.arrays
        # An absent way has a class of its own, below 0.
        classes = np.tile(-1 - np.arange(self.ways), (self.count, 1))
        is_way = filled(support[..., 0])
        classes[is_way] = classes_of(support[..., 0][is_way], population.support)
        for rows, side in zip((support, query), population, strict=True):
            expected = np.broadcast_to(classes[..., None], rows.shape)
            check_classes(rows[filled(rows)], side, expected[filled(rows)])
        check_distinct(classes, population.support.classes)
        for rows in outliers:
            _check_unknown(rows, filled(rows), population.query, classes)
        check_groups_apart(self, population)

    def rows_used(self) -> tuple[np.ndarray, np.ndarray]:
        support, *queries = self.episodes.arrays
        support, query = np.unique(support), np.unique(np.concatenate(queries, axis=None))
        return support[support != EMPTY], query[query != EMPTY]


def _count_ways(episodes: Episodes) -> np.ndarray:
    """Return each padded episode's ways, having checked that it can be scored."""
    support, query, *outliers = (rows != EMPTY for rows in episodes.arrays)
    is_way = support[..., 0]
    if (~is_way & (support.any(2) | query.any(2))).any() or not query.any((1, 2)).all():
        raise ValueError("replay: each way needs its first support, and each episode a query")
    if (is_way[:, 1:] > is_way[:, :-1]).any() or not is_way[:, 1].all():
        raise ValueError("replay: each episode needs two ways or more, ahead of any empty ones")
    if not all(rows.any(1).all() for rows in outliers):
        raise ValueError("replay: where there are outliers, each episode needs one")
    return is_way.sum(1)


def _check_unknown(rows: np.ndarray, is_filled: np.ndarray, side: Side, known: np.ndarray) -> None:
    """Raise if an outlier is of one of its episode's `known` classes [episodes, ways]."""
    rows, episodes, count = rows[is_filled], np.nonzero(is_filled)[0], len(side.classes)
    classes, pairs = classes_of(rows, side), known + count * np.arange(len(known))[:, None]
    if (wrong := np.isin(classes + count * episodes, pairs[known >= 0])).any():
        raise ValueError(
            f"replay: row {rows[wrong][0]} is an outlier in episode {episodes[wrong][0]}, but its "
            f"label {side.classes.name(classes[wrong][0])} has supports there"
        )


def classes_of(members: np.ndarray, side: Side) -> np.ndarray:
    for extreme in (members.min(), members.max()):
        if not 0 <= extreme < side.rows:
            raise ValueError(
                f"replay: row index {extreme} is out of range for features with {side.rows} rows"
            )
    classes = side.class_of_rows().astype(np.int32)[members]
    if classes.min() < 0:
        raise ValueError(f"replay: row {members[classes < 0][0]} is not among the classes chosen")
    return classes


def check_classes(members: np.ndarray, side: Side, expected: np.ndarray) -> None:
    classes = classes_of(members, side)
    if (wrong := classes != expected).any():
        raise ValueError(
            f"replay: the labels do not match the episodes. Row {members[wrong][0]} has the label "
            f"{side.classes.name(classes[wrong][0])}, but is grouped with rows labelled "
            f"{side.classes.name(expected[wrong][0])}"
        )


def check_distinct(classes: np.ndarray, index: ClassIndex) -> None:
    ordered = np.sort(classes, axis=1)
    repeated = ordered[:, 1:][ordered[:, 1:] == ordered[:, :-1]]
    if len(repeated):
        raise ValueError(
            "replay: the labels do not match the episodes. Two ways of one episode would both "
            f"have the label {index.name(repeated[0])}"
        )


def check_groups_apart(source: EpisodeSource, population: Population) -> None:
    groups = [side.groups for side in population if side.groups is not None]
    for first, last in source.chunks() if groups else ():
        support, *queries = (x.reshape(len(x), -1) for x in source.rows(first, last).arrays)
        # One number for each pair of a group and an episode.
        pairs = []
        for rows, of_rows in zip((support, np.hstack(queries)), groups, strict=True):
            places = np.nonzero(rows != EMPTY)
            pairs.append(of_rows[rows[places]] * source.count + first + places[0])
        if (shared := np.isin(pairs[1], pairs[0])).any():
            raise ValueError(
                f"replay: episode {pairs[1][shared][0] % source.count} has supports and queries "
                "from one group; replay a result that was computed with these groups"
            )

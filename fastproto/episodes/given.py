"""Episodes that the caller gave, and the checks that any replayed episodes must pass."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fastproto.data.labels import ClassIndex
from fastproto.episodes.population import Population, Side
from fastproto.episodes.source import CPU, EMPTY, Episodes, EpisodeSource


@dataclass(frozen=True, eq=False)
class GivenEpisodes(EpisodeSource):
    episodes: Episodes

    @classmethod
    def copy_of(cls, episodes: Episodes) -> Self:
        own = Episodes(episodes.support.copy(), episodes.query.copy(), padded=episodes.padded)
        count, ways, supports = own.support.shape
        return cls(count, ways, supports, own.query.shape[2], own)

    @property
    def is_padded(self) -> bool:
        return self.episodes.padded

    def fetch(self, first: int, last: int, device: torch.device) -> tuple[Tensor, Tensor]:
        support = self.episodes.support[first:last, :, : self.supports].copy()
        query = self.episodes.query[first:last].copy()
        return torch.from_numpy(support).to(device), torch.from_numpy(query).to(device)

    def check_fits(self, population: Population) -> None:
        parts = self.episodes.support, self.episodes.query
        if self.is_padded and not (
            (parts[0][..., 0] != EMPTY).all() and (parts[1] != EMPTY).any((1, 2)).all()
        ):
            raise ValueError("replay: each way needs its first support, and each episode a query")
        firsts = classes_of(parts[0][..., :1], population.support)
        for members, side in zip(parts, population, strict=True):
            held = members != EMPTY if self.is_padded else ...
            check_classes(members[held], side, np.broadcast_to(firsts, members.shape)[held])
        check_distinct(firsts[..., 0], population.support.classes)
        check_groups_apart(self, population)

    def rows_used(self) -> tuple[np.ndarray, np.ndarray]:
        support, query = np.unique(self.episodes.support), np.unique(self.episodes.query)
        return support[support != EMPTY], query[query != EMPTY]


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
    for first, last in source.runs() if groups else ():
        # One number for each pair of a group and an episode.
        pairs = []
        for rows, of_rows in zip(source.fetch(first, last, CPU), groups, strict=True):
            places = np.nonzero(rows.numpy() != EMPTY)
            pairs.append(of_rows[rows.numpy()[places]] * source.count + first + places[0])
        if (shared := np.isin(pairs[1], pairs[0])).any():
            raise ValueError(
                f"replay: episode {pairs[1][shared][0] % source.count} has supports and queries "
                "from one group; replay a result that was computed with these groups"
            )

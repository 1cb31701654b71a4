"""A call's episodes, with all that a result has to say about them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastproto.episodes.design import Shot
from fastproto.episodes.population import Population
from fastproto.episodes.source import EpisodeSource


@dataclass(frozen=True)
class Protocol:
    source: EpisodeSource
    population: Population
    shots: tuple[Shot, ...]  # in the order asked
    classes: int  # that the episodes draw from
    split: str | None
    seed: int | None  # None for episodes that the caller gave
    remark: str | None = None  # on defaults that had to be lowered

    @property
    def slots(self) -> tuple[int, ...]:
        """The shots as numbers: "all" is the most supports that a way has."""
        return tuple(self.source.supports if k == "all" else k for k in self.shots)

    @property
    def asked_order(self) -> slice | np.ndarray:
        """What indexes figures for ascending shots into the order asked, if it can with no copy."""
        slots = self.slots
        return slice(None) if list(slots) == sorted(slots) else np.argsort(np.argsort(slots))

    @property
    def min_shots(self) -> int | None:
        return self.source.design.min_shots

    @property
    def dirichlet(self) -> float | None:
        return self.source.design.dirichlet

    @property
    def outliers(self) -> int | None:
        return self.source.design.outliers or None

    @property
    def is_regular(self) -> bool:
        """Whether episodes have one number of ways, shots from 1 up and no odd kind of query."""
        is_counted = all(k != "all" and k > 0 for k in self.shots)
        has_odd_queries = self.dirichlet is not None or self.source.outliers > 0
        return len(self.source.design.ways) == 1 and is_counted and not has_odd_queries

    def place_of(self, shot: Shot) -> int:
        if shot not in self.shots:
            raise ValueError(f"shot {shot!r} was not evaluated; the shots are {self.shots}")
        return self.shots.index(shot)

    def describe(self) -> str:
        source, design = self.source, self.source.design
        part = "" if self.split in (None, "all") else f"{self.split} "
        phrases = [
            "Meta-Dataset's protocol" * design.meta_dataset,
            f"{design.ways_name()} of {self.classes} {part}classes an episode",
            self._describe_queries(),
            "groups kept apart" * self.population.has_groups,
            f"{source.count:,} {'episode' if source.count == 1 else 'episodes'}",
            "replayed" if self.seed is None else f"seed {self.seed}",
        ]
        return ", ".join(filter(None, phrases))

    def _describe_queries(self) -> str:
        source, design, has_pool = self.source, self.source.design, self.population.has_pool
        if design.queries == "all":
            text = f"all their {'rows in the pool' if has_pool else 'other rows'} as queries"
        else:
            noun = "query" if design.queries == 1 else "queries"
            most = "up to " * (design.meta_dataset or (self.seed is None and source.is_padded))
            text = f"{most}{design.queries} {noun} a class{' from the pool' * has_pool}"
        if design.dirichlet is not None:
            text += f" on average, unbalanced by Dirichlet({design.dirichlet:g})"
        if design.outliers:
            return (
                f"{text}, outliers from {design.outliers} more class{'es' * (design.outliers > 1)}"
            )
        return text + ", with outliers" * (source.outliers > 0)

    def shot_names(self) -> list[str]:
        least, is_meta_dataset = self.source.design.min_shots, self.source.design.meta_dataset
        names = [str(k) if least in (None, k) else f"{least}-{k}" for k in self.shots]
        return ["varying" if name == "all" and is_meta_dataset else name for name in names]

    def to_dict(self) -> dict[str, Any]:
        design = self.source.design
        return {
            "shots": list(self.shots),
            "ways": design.ways[0] if len(design.ways) == 1 else list(design.ways),
            "queries": design.queries,
            "episodes": self.source.count,
            "seed": self.seed,
            "classes": self.classes,
            "split": self.split,
            "min_shots": design.min_shots,
            "query_pool": self.population.has_pool,
            "groups": self.population.has_groups,
            "dirichlet": self.dirichlet,
            "outliers": self.outliers,
            "protocol": "meta-dataset" if design.meta_dataset else None,
        }

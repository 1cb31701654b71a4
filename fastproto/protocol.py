"""From a call's arguments to its episodes: defaults fit the data; the rest is met or refused."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastproto.bank import FeatureBank
from fastproto.checks import first_few, shot_counts, whole_number
from fastproto.classes import ClassIndex
from fastproto.episodes import Episodes, EpisodeSource, GivenEpisodes, SampledEpisodes, random_key


class Default(int):
    """A default that can be told from the same number given by the caller."""


EPISODES, SEED = Default(10_000), Default(0)
MAX_SHOT, WAYS, QUERIES = 10, 5, 15


@dataclass(frozen=True)
class Protocol:
    source: EpisodeSource
    shots: tuple[int, ...]  # in the order asked
    classes: int  # that the episodes draw from
    split: str | None
    seed: int | None  # None for episodes that the caller gave
    remark: str | None = None  # on defaults that had to be lowered

    def describe(self) -> str:
        source = self.source
        part = "" if self.split in (None, "all") else f"{self.split} "
        origin = "replayed" if self.seed is None else f"seed {self.seed}"
        return (
            f"{source.ways} of {self.classes} {part}classes an episode, "
            f"{source.queries} {'query' if source.queries == 1 else 'queries'} a class, "
            f"{source.count:,} {'episode' if source.count == 1 else 'episodes'}, {origin}"
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "shots": list(self.shots),
            "ways": self.source.ways,
            "queries": self.source.queries,
            "episodes": self.source.count,
            "seed": self.seed,
            "classes": self.classes,
            "split": self.split,
        }


def sampled_protocol(
    bank: FeatureBank, shots: Any, ways: Any, queries: Any, episodes: Any, seed: Any, split: Any
) -> Protocol:
    split = bank.usual_part("test") if split is None else split
    index = (bank if split is None else bank.select(split)).index
    ways = choose_ways(index, ways)
    smallest = int(index.sizes.min())
    # The curve comes first: default queries give way to shots, down to one.
    least_queries = 1 if queries is None else whole_number("queries", queries)
    fitting = range(1, max(1, min(MAX_SHOT, smallest - least_queries)) + 1)
    counts = shot_counts(fitting if shots is None else shots)
    check_class_sizes(index, max(counts), least_queries)
    per_class = min(QUERIES, smallest - max(counts)) if queries is None else least_queries

    remark = None
    if (shots is None and len(counts) < MAX_SHOT) or (queries is None and per_class < QUERIES):
        name = index.name(int(index.sizes.argmin()))
        remark = f"Defaults were lowered to fit the smallest class: {name} has {smallest} rows."
    count, seed = int(whole_number("episodes", episodes)), int(whole_number("seed", seed, 0))
    source = SampledEpisodes(count, ways, max(counts), per_class, index, random_key(seed))
    return Protocol(source, counts, len(index), split, seed, remark)


def replayed_protocol(
    bank: FeatureBank,
    replay: Protocol | Episodes,
    shots: Any,
    ways: Any,
    queries: Any,
    episodes: Any,
    seed: Any,
    split: Any,
) -> Protocol:
    index = (bank if split is None else bank.select(split)).index
    if isinstance(replay, Episodes):
        given = GivenEpisodes.copy_of(replay)
        replay = Protocol(given, tuple(range(1, given.supports + 1)), len(index), split, None)
    source = replay.source
    for name, asked, fixed in (
        ("ways", replay.classes if ways == "all" else ways, source.ways),
        ("queries", queries, source.queries),
        ("episodes", episodes, source.count),
        ("seed", seed, replay.seed),
    ):
        if asked is not None and not isinstance(asked, Default) and asked != fixed:
            raise ValueError(f"{name}={asked!r} conflicts with replay, which has {name}={fixed}")
    counts = replay.shots if shots is None else shot_counts(shots)
    if max(counts) > source.supports:
        raise ValueError(
            f"shots={max(counts)} conflicts with replay, which has only {source.supports} supports"
        )
    source.check_fits(index, len(bank.table.rows))
    return replace(replay, source=source.with_supports(max(counts)), shots=counts)


def choose_ways(index: ClassIndex, ways: Any) -> int:
    classes = len(index)
    if classes < 2:
        raise ValueError(f"an episode needs two classes or more; there is only {index.name(0)}")
    if ways is None:
        return min(WAYS, classes)
    if isinstance(ways, str):
        if ways != "all":
            raise ValueError(f"ways must be an integer or 'all', not {ways!r}")
        return classes
    if whole_number("ways", ways, 2) > classes:
        raise ValueError(f"ways={ways} is more than the {classes} classes there are to draw from")
    return int(ways)


def check_class_sizes(index: ClassIndex, supports: int, queries: int) -> None:
    need = supports + queries
    small = np.flatnonzero(index.sizes < need)
    if len(small):
        listed = (f"class {index.name(c)} has {index.sizes[c]}" for c in small)
        advice = (
            f", or drop them with FeatureBank.drop_small_classes({need}) (--min-rows {need})"
            if len(small) < len(index)
            else f"; FeatureBank.drop_small_classes({need}) would leave no class"
        )
        raise ValueError(
            f"each class needs {need} rows (shots {supports} + queries {queries}), but "
            f"{first_few(listed, len(small))}. Ask for fewer shots or queries{advice}"
        )

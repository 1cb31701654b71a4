"""From a call's arguments to its episodes: defaults fit the data; the rest is met or refused."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fastproto.data.inputs import Banks
from fastproto.data.labels import ClassIndex
from fastproto.episodes.given import GivenEpisodes
from fastproto.episodes.groups import GroupSampler
from fastproto.episodes.options import ProtocolOptions
from fastproto.episodes.population import Population
from fastproto.episodes.sampled import SampledEpisodes, random_key
from fastproto.episodes.sizes import fit_sizes, shots_from
from fastproto.episodes.source import Episodes, EpisodeSource
from fastproto.utils.checks import whole_number


class Default(int):
    """A default that can be told from the same number given by the caller."""


EPISODES, SEED = Default(10_000), Default(0)
WAYS = 5
WHOLE_SET_EPISODES = 100  # each of which tests every row of every class


class Request(NamedTuple):
    """`evaluate`'s arguments, unchecked."""

    shots: Any
    ways: Any
    queries: Any
    episodes: Any
    seed: Any
    split: Any
    min_shots: Any = None


@dataclass(frozen=True)
class Protocol:
    source: EpisodeSource
    population: Population
    shots: tuple[int, ...]  # in the order asked
    classes: int  # that the episodes draw from
    split: str | None
    seed: int | None  # None for episodes that the caller gave
    min_shots: int | None = None
    remark: str | None = None  # on defaults that had to be lowered

    def describe(self) -> str:
        source, has_pool = self.source, self.population.has_pool
        part = "" if self.split in (None, "all") else f"{self.split} "
        if source.queries_asked == "all":
            queries = f"all their {'rows in the pool' if has_pool else 'other rows'} as queries"
        else:
            noun = "query" if source.queries == 1 else "queries"
            most = "up to " * (self.seed is None and source.is_padded)
            queries = f"{most}{source.queries} {noun} a class{' from the pool' * has_pool}"
        phrases = [
            f"{source.ways} of {self.classes} {part}classes an episode",
            queries,
            "groups kept apart" * self.population.has_groups,
            f"{source.count:,} {'episode' if source.count == 1 else 'episodes'}",
            "replayed" if self.seed is None else f"seed {self.seed}",
        ]
        return ", ".join(filter(None, phrases))

    def shot_names(self) -> list[str]:
        least = self.min_shots
        return [str(k) if least in (None, k) else f"{least}-{k}" for k in self.shots]

    def to_dict(self) -> dict[str, Any]:
        return {
            "shots": list(self.shots),
            "ways": self.source.ways,
            "queries": self.source.queries_asked,
            "episodes": self.source.count,
            "seed": self.seed,
            "classes": self.classes,
            "split": self.split,
            "min_shots": self.min_shots,
            "query_pool": self.population.has_pool,
            "groups": self.population.has_groups,
        }


def make_protocol(
    banks: Banks, options: ProtocolOptions, replay: Protocol | Episodes | None = None
) -> Protocol:
    given: Any = {"seed": SEED, **options}
    given["episodes"] = EPISODES if given.get("episodes") is None else given["episodes"]
    asked = Request(*map(given.get, Request._fields))
    if replay is None:
        return sampled_protocol(banks, asked)
    return replayed_protocol(banks, replay, asked)


def sampled_protocol(banks: Banks, asked: Request) -> Protocol:
    split = banks.support.usual_part("test") if asked.split is None else asked.split
    population = Population.of(banks, split)
    classes, takes_all = len(population.support.classes), _means_all("queries", asked.queries)
    ways = choose_ways(population.support.classes, asked.ways)
    group_sampler = _group_sampler_for(population, takes_all)
    least = None if asked.min_shots is None else whole_number("min_shots", asked.min_shots)
    counts, queries, remark = fit_sizes(
        population, group_sampler, asked.shots, asked.queries, least or 1, ways == classes
    )
    count, seed = whole_number("episodes", asked.episodes), whole_number("seed", asked.seed, 0)
    if isinstance(asked.episodes, Default) and takes_all and ways == classes:
        count = WHOLE_SET_EPISODES
    source = SampledEpisodes(
        int(count),
        ways,
        max(counts),
        queries,
        population,
        random_key(int(seed)),
        takes_all,
        least,
        group_sampler,
    )
    return Protocol(source, population, counts, classes, split, int(seed), least, remark)


def replayed_protocol(banks: Banks, replay: Protocol | Episodes, asked: Request) -> Protocol:
    population = Population.of(banks, asked.split)
    if isinstance(replay, Episodes):
        given, classes = GivenEpisodes.copy_of(replay), len(population.support.classes)
        replay = Protocol(
            given, population, tuple(range(1, given.supports + 1)), classes, asked.split, None
        )
    source = replay.source
    for name, value, fixed in (
        ("ways", replay.classes if asked.ways == "all" else asked.ways, source.ways),
        ("queries", asked.queries, source.queries_asked),
        ("episodes", asked.episodes, source.count),
        ("seed", asked.seed, replay.seed),
        ("min_shots", asked.min_shots, replay.min_shots),
    ):
        if value is not None and not isinstance(value, Default) and value != fixed:
            raise ValueError(f"{name}={value!r} conflicts with replay, which has {name}={fixed}")
    counts = replay.shots if asked.shots is None else shots_from(replay.min_shots or 1, asked.shots)
    if max(counts) > source.supports:
        raise ValueError(
            f"shots={max(counts)} conflicts with replay, which has only {source.supports} supports"
        )
    source.check_fits(population)
    if replay.population.has_groups and not population.has_groups:
        population = population.with_groups_of(replay.population)
    source = source.with_supports(max(counts))
    return replace(replay, source=source, population=population, shots=counts)


def choose_ways(index: ClassIndex, ways: Any) -> int:
    classes = len(index)
    if classes < 2:
        raise ValueError(f"an episode needs two classes or more; there is only {index.name(0)}")
    if ways is None:
        return min(WAYS, classes)
    if _means_all("ways", ways):
        return classes
    if whole_number("ways", ways, 2) > classes:
        raise ValueError(f"ways={ways} is more than the {classes} classes there are to draw from")
    return int(ways)


def _means_all(name: str, value: Any) -> bool:
    if isinstance(value, str) and value != "all":
        raise ValueError(f"{name} must be an integer or 'all', not {value!r}")
    return isinstance(value, str)


def _group_sampler_for(population: Population, takes_all: bool) -> GroupSampler | None:
    group_sampler = GroupSampler(population) if population.has_groups else None
    if group_sampler is None or not group_sampler.shared_groups:
        return None
    if takes_all:
        raise ValueError(
            "queries='all' would put every group among the queries; with groups, give a number of "
            "queries, or a query pool that shares no group with the features"
        )
    group_sampler.check_two_groups_a_class()
    return group_sampler

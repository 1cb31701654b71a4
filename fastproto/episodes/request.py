"""From a call's options to its protocol: defaults fit the data; the rest is met or refused."""

import functools
from dataclasses import replace
from typing import Any

from fastproto.data.inputs import Banks
from fastproto.episodes.design import Design, Shot, choose_shots, choose_ways, means_all, most_shots
from fastproto.episodes.given import GivenEpisodes
from fastproto.episodes.groups import GroupSampler, TooFewGroupsError
from fastproto.episodes.options import ProtocolOptions
from fastproto.episodes.population import Population
from fastproto.episodes.protocol import Protocol
from fastproto.episodes.sampled import SampledEpisodes, random_key
from fastproto.episodes.shapes import META_QUERIES, META_WAYS
from fastproto.episodes.sizes import check_sizes, fit_sizes
from fastproto.episodes.source import Episodes
from fastproto.utils.checks import real_number, whole_number

EPISODES = 10_000
WHOLE_SET_EPISODES = 100  # each of which uses every row of every class
_TRIAL_WAYS = (
    50_000  # that groups are tried on at least, so that a short run has a long one's sizes
)


def make_protocol(
    banks: Banks, options: ProtocolOptions, replay: Protocol | Episodes | None = None
) -> Protocol:
    """Return the episodes that the options ask for. One that is missing or None is the default."""
    asked = {name: value for name, value in options.items() if value is not None or name == "seed"}
    return _sampled(banks, asked) if replay is None else _replayed(banks, asked, replay)


def _sampled(banks: Banks, asked: dict[str, Any]) -> Protocol:
    split = asked["split"] if "split" in asked else banks.support.usual_part("test")
    population = Population.of(banks, split)
    seed = whole_number("seed", asked.get("seed", 0), 0)
    count = whole_number("episodes", asked.get("episodes", EPISODES))
    classes, key = len(population.support.classes), random_key(seed)
    outliers = whole_number("outliers", asked.get("outliers", 0), 0)
    shots: tuple[Shot, ...]
    if "protocol" in asked:
        design = _meta_dataset(population, asked, outliers)
        shots, group_sampler, remark = ("all",), None, None
    else:
        asked_shots, queries, design = _checked(population, asked, outliers)
        group_sampler = _group_sampler_for(population, queries == "all")
        allow = functools.partial(_groups_allow, group_sampler, population, key, count)
        shots, design, remark = fit_sizes(population, design, asked_shots, queries, allow)
        takes_whole_classes = design.all_shots or design.queries == "all"
        if "episodes" not in asked and takes_whole_classes and design.ways == (classes - outliers,):
            count = WHOLE_SET_EPISODES
    source = SampledEpisodes.of(design, population, key, count, group_sampler)
    check_sizes(population, design, source.queries)
    return Protocol(source, population, shots, classes, split, seed, remark)


def _checked(
    population: Population, asked: dict[str, Any], outliers: int
) -> tuple[tuple[Shot, ...] | None, Any, Design]:
    """Return the shots and the queries, or None for a default, and the design without them."""
    ways = choose_ways(population.support.classes, asked.get("ways"), outliers)
    least = whole_number("min_shots", asked["min_shots"]) if "min_shots" in asked else None
    alpha = real_number("dirichlet", asked["dirichlet"]) if "dirichlet" in asked else None
    shots = choose_shots(asked["shots"], least) if "shots" in asked else None
    queries = asked.get("queries")
    if queries is not None and not means_all("queries", queries):
        queries = whole_number("queries", queries)
    if queries == "all" and alpha is not None:
        raise ValueError("dirichlet cannot be combined with queries='all', which leaves no choice")
    if queries == "all" and "all" in (shots or ()) and not population.has_pool:
        raise ValueError(
            "shots='all' and queries='all' cannot both have every row; give a number of queries, "
            "or a query_pool"
        )
    return shots, queries, Design(ways, 1, 1, least, dirichlet=alpha, outliers=outliers)


def _meta_dataset(population: Population, asked: dict[str, Any], outliers: int) -> Design:
    if not isinstance(asked["protocol"], str) or asked["protocol"] != "meta-dataset":
        raise ValueError(f"protocol must be 'meta-dataset' or None, not {asked['protocol']!r}")
    given: list[str] = [
        name for name in ("ways", "shots", "min_shots", "queries", "dirichlet") if name in asked
    ]
    given += ["query_pool"] * population.has_pool + ["groups"] * population.has_groups
    if given:
        raise ValueError(
            f"protocol='meta-dataset' cannot be combined with {' or '.join(given)}: it draws its "
            "own ways, and its shots and queries from the sizes of whole classes"
        )
    classes = len(population.support.classes)
    ways = tuple(k for k in META_WAYS if k + outliers <= classes)
    if not ways:
        raise ValueError(
            f"protocol='meta-dataset' needs {META_WAYS[0] + outliers} classes or more"
            f"{f' with outliers={outliers}' * (outliers > 0)}, and there are {classes}"
        )
    return Design(ways, 1, META_QUERIES, all_shots=True, outliers=outliers, meta_dataset=True)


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


def _groups_allow(
    sampler: GroupSampler | None, population: Population, key: int, count: int, design: Design
) -> bool:
    """Return whether the groups can be divided in each of the run's episodes."""
    if sampler is None or design.queries == "all":
        return True
    if design.dirichlet is None:
        # One division that suits all the classes at once suits any of them.
        if sampler.allows(design.shots, design.queries):
            return True
        if design.ways[0] + design.outliers == len(population.support.classes):
            return False
    count = max(count, _TRIAL_WAYS // design.ways[-1])
    trial = SampledEpisodes.of(
        design._replace(all_shots=False), population, key, count, sampler.hasty()
    )
    try:
        for chunk in trial.chunks():
            trial.rows(*chunk)
    except TooFewGroupsError:
        return False
    return True


def _replayed(banks: Banks, asked: dict[str, Any], replay: Protocol | Episodes) -> Protocol:
    population = Population.of(banks, asked.get("split"))
    if isinstance(replay, Episodes):
        given, classes = GivenEpisodes.copy_of(replay), len(population.support.classes)
        every_shot = tuple(range(1, given.supports + 1))
        replay = Protocol(given, population, every_shot, classes, asked.get("split"), None)
    source, design = replay.source, replay.source.design
    _check_no_conflict(asked, replay)
    shots = choose_shots(asked["shots"], design.min_shots) if "shots" in asked else replay.shots
    supports = min(design.shots, source.supports)
    if most_shots(shots) > supports:
        raise ValueError(
            f"shots={most_shots(shots)} conflicts with replay, which has only {supports} supports"
            + " for certain" * ("all" in replay.shots)
        )
    if "all" in shots and "all" not in replay.shots and replay.seed is not None:
        raise ValueError(f"shots='all' conflicts with replay, which has only {supports} supports")
    source.check_fits(population)
    if replay.population.has_groups and not population.has_groups:
        population = population.with_groups_of(replay.population)
    source = source if "all" in shots else source.with_supports(most_shots(shots))
    return replace(replay, source=source, population=population, shots=shots)


def _check_no_conflict(asked: dict[str, Any], replay: Protocol) -> None:
    design, fixed = replay.source.design, replay.to_dict() | {"outliers": replay.outliers or 0}
    if "ways" in asked and means_all("ways", asked["ways"]):
        asked = asked | {"ways": replay.classes - design.outliers}
    elif "ways" in asked:
        ways = choose_ways(replay.population.support.classes, asked["ways"])
        asked = asked | {"ways": ways[0] if len(ways) == 1 else list(ways)}
    for name in ProtocolOptions.__annotations__:
        if name not in ("shots", "split") and asked.get(name) not in (None, fixed[name]):
            raise ValueError(
                f"{name}={asked[name]!r} conflicts with replay, which has {name}={fixed[name]}"
            )

"""How many supports and queries the classes can give."""

from typing import Any

import numpy as np

from fastproto.data.labels import ClassIndex
from fastproto.episodes.groups import GroupSampler
from fastproto.episodes.population import Population
from fastproto.utils.checks import first_few, shot_counts, whole_number

MAX_SHOT, QUERIES = 10, 15


def fit_defaults(
    rows: int,
    usual_shots: int,
    usual_queries: int,
    shots: int | None = None,
    queries: int | None = None,
    least_queries: int = 1,
) -> tuple[int, int]:
    """Return the shots and queries for a class of `rows`. Those that are given stay as they are.

    The curve comes first: default queries give way to default shots, down to `least_queries`.
    """
    if shots is None:
        shots = max(1, min(usual_shots, rows - (queries or least_queries)))
    return shots, queries or max(1, min(usual_queries, rows - shots))


def fit_sizes(
    population: Population,
    group_sampler: GroupSampler | None,
    shots: Any,
    asked: Any,
    least_shots: int,
    is_all_ways: bool,
) -> tuple[tuple[int, ...], int, str | None]:
    """Return the shots, the query slots a class, and a remark if a default had to be lowered.

    `asked` is the queries: a number, "all" or None.
    """
    index, pool = population.support.classes, population.query.classes
    takes_all, shared = isinstance(asked, str), not population.has_pool
    is_free = asked is None
    least_queries = 1 if is_free or takes_all else whole_number("queries", asked)

    # The curve comes first: default queries give way to shots, down to one.
    usual_shots = max(MAX_SHOT, least_shots)
    by_rows = min(usual_shots, int(index.sizes.min()) - shared * least_queries)
    counts = () if shots is None else shots_from(least_shots, shots)
    if not counts:
        fitting = (
            k
            for k in range(by_rows, 0, -1)
            if not group_sampler or group_sampler.allows(k, least_queries)
        )
        most = next(fitting, by_rows)
        counts = shot_counts(range(least_shots, max(least_shots, most) + 1))
    supports = max(counts)
    if shared:
        check_room(index, supports, least_queries)
    else:
        check_room(index, supports, 0)
        # Among all the classes, one with no test rows is still a rival to the rest.
        _check_pool_sizes(pool, 0 if takes_all and is_all_ways else least_queries)

    queries = int(pool.sizes.max()) if takes_all else least_queries
    room = min(QUERIES, int(pool.sizes.min()) - shared * supports)
    if is_free:
        queries = next(
            (
                n
                for n in range(room, 0, -1)
                if not group_sampler or group_sampler.allows(supports, n)
            ),
            1,
        )

    remark = None
    if (shots is None and supports < by_rows) or (is_free and queries < room):
        remark = "Defaults were lowered to fit the classes' groups."
    elif (few_shots := shots is None and supports < usual_shots) or (is_free and queries < QUERIES):
        tight = index if few_shots else pool
        where, smallest = " in the pool" * (tight is not index), int(tight.sizes.argmin())
        remark = (
            "Defaults were lowered to fit the smallest class: "
            f"{tight.name(smallest)} has {tight.sizes[smallest]} rows{where}."
        )
    return counts, queries, remark


def _check_pool_sizes(pool: ClassIndex, queries: int) -> None:
    if len(small := np.flatnonzero(pool.sizes < queries)):
        listed = (f"class {pool.name(c)} has {pool.sizes[c]}" for c in small)
        raise ValueError(
            f"each class needs {queries} or more rows in the query pool, but "
            f"{first_few(listed, len(small))}. ways='all' with queries='all' takes what there is"
        )


def shots_from(least: int, shots: Any) -> tuple[int, ...]:
    counts = shot_counts(shots)
    if min(counts) < least:
        raise ValueError(f"shots={min(counts)} is below min_shots={least}")
    return counts


def check_room(index: ClassIndex, supports: int, queries: int) -> None:
    need, reason = supports + queries, f"shots {supports}" + f" + queries {queries}" * (queries > 0)
    small = np.flatnonzero(index.sizes < need)
    if len(small):
        listed = (f"class {index.name(c)} has {index.sizes[c]}" for c in small)
        advice = (
            f", or drop them with FeatureBank.drop_small_classes({need}) (--min-rows {need})"
            if len(small) < len(index)
            else f"; FeatureBank.drop_small_classes({need}) would leave no class"
        )
        raise ValueError(
            f"each class needs {need} rows ({reason}), but {first_few(listed, len(small))}. "
            f"Ask for fewer shots or queries{advice}"
        )

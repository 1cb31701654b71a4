"""How many supports and queries the classes can give."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from fastproto.data.labels import ClassIndex
from fastproto.episodes.design import Design, Shot, most_shots
from fastproto.episodes.population import Population
from fastproto.episodes.shapes import most_queries
from fastproto.utils.checks import first_few

MAX_SHOT, QUERIES = 10, 15
_FOLDS = 5  # under shots="all", default queries hold out no more than one fold of so many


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
    design: Design,
    shots: tuple[Shot, ...] | None,
    queries: int | Literal["all"] | None,
    groups_allow: Callable[[Design], bool],
) -> tuple[tuple[Shot, ...], Design, str | None]:
    """Return the shots, the design with its sizes, and a remark if a default had to be lowered."""
    index, pool = population.support.classes, population.query.classes
    shared, least_shots = not population.has_pool, design.min_shots or 1
    usual_shots, least_queries = max(MAX_SHOT, least_shots), queries if type(queries) is int else 1
    is_by_groups, tight = False, None

    def highest(most: int, design_at: Callable[[int], Design], otherwise: int) -> int:
        return next((n for n in range(most, 0, -1) if groups_allow(design_at(n))), otherwise)

    if shots is None:
        kept = shared * most_queries(design, least_queries)
        by_rows, _ = fit_defaults(int(index.sizes.min()), usual_shots, QUERIES, least_queries=kept)
        most = highest(by_rows, lambda k: design._replace(shots=k, queries=least_queries), by_rows)
        shots = tuple(range(least_shots, max(least_shots, most) + 1))
        is_by_groups, tight = most_shots(shots) < by_rows, index if most < usual_shots else None
    design = design._replace(shots=most_shots(shots), all_shots="all" in shots)

    if queries is None:
        rows, taken = int(pool.sizes.min()), shared * design.shots
        usual = min(QUERIES, rows // _FOLDS) if design.all_shots and shared else QUERIES
        _, by_rows = fit_defaults(rows, usual_shots, usual, shots=taken)
        while by_rows > 1 and most_queries(design, by_rows) > rows - taken:
            by_rows -= 1
        queries = highest(by_rows, lambda n: design._replace(queries=n), 1)
        is_by_groups |= queries < by_rows
        tight = pool if tight is None and queries < QUERIES else tight

    remark = None
    if is_by_groups:
        remark = "Defaults were lowered to fit the classes' groups."
    elif tight is not None:
        where, smallest = " in the pool" * (tight is not index), int(tight.sizes.argmin())
        remark = (
            "Defaults were lowered to fit the smallest class: "
            f"{tight.name(smallest)} has {tight.sizes[smallest]} rows{where}."
        )
    return shots, design._replace(queries=queries), remark


def check_sizes(population: Population, design: Design, queries: int) -> None:
    """Raise unless each class has rows for the design, in which a way has `queries` at most."""
    index, pool = population.support.classes, population.query.classes
    cause = (
        f", the most that dirichlet={design.dirichlet:g} gives a class" if design.dirichlet else ""
    )
    if design.queries == "all" or design.meta_dataset:
        # Among all the classes, one with no test rows is still a rival to the rest.
        queries = 0 if population.has_pool and design.ways == (len(index),) else 1
    check_room(index, design.shots, 0 if population.has_pool else queries, cause)
    if population.has_pool and len(small := np.flatnonzero(pool.sizes < queries)):
        listed = (f"class {pool.name(c)} has {pool.sizes[c]}" for c in small)
        raise ValueError(
            f"each class needs {queries} or more rows in the query pool{cause}, but "
            f"{first_few(listed, len(small))}. ways='all' with queries='all' takes what there is"
        )


def check_room(index: ClassIndex, supports: int, queries: int, cause: str = "") -> None:
    need = supports + queries
    reason = f"shots {supports}" + f" + queries {queries}{cause}" * (queries > 0)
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

"""Refusing set-ups in which a query has been seen before, as a support or by a transform."""

from collections.abc import Iterator

import numpy as np

from fastproto.data.fingerprints import (
    CHANCE_ROWS,
    copy_counts,
    fingerprint,
    is_discrete,
    shared_share,
)
from fastproto.data.inputs import Banks
from fastproto.episodes.population import Population

_MOST_SHARED = 0.05  # of a pool; real test sets repeat a few percent of their training rows
_MOST_COPIES = 0.2  # of the rows of an average class


def refuse_fitted_on(name: str, share: float) -> None:
    if share:
        raise ValueError(
            f"{name} would be tested on rows that it was fitted on (about {share:.0%} of the "
            "rows under test), which inflates the score. Fit it on a base of other classes, or use "
            "episode-est or episode-lda, which are fitted on each episode's own supports"
        )


def check_queries_are_new(banks: Banks, population: Population) -> None:
    """Raise ValueError if many queries could meet copies of themselves among the supports."""
    if banks.pool is None:
        if not population.has_groups:  # which are the way to keep copies apart
            _check_few_copies(banks, population)
        return
    supports, queries = (
        fingerprint(bank, side.classes.rows(), tested=side is population.query, sampled=True)
        for bank, side in zip((banks.support, banks.pool), population, strict=True)
    )
    if share := shared_share(supports, queries, _MOST_SHARED):
        raise ValueError(
            f"the query pool holds rows of the features (about {share:.0%} of the pool), so "
            "queries would be their own supports. Remove them, or leave out query_pool= "
            "(--query-pool) to draw distinct supports and queries from one set"
        )


def _check_few_copies(banks: Banks, population: Population) -> None:
    index, random = population.support.classes, np.random.default_rng(0)

    def sample(classes: int, rows: int) -> Iterator[np.ndarray]:
        """Yield up to this many row numbers, for each of up to this many classes."""
        for c in range(0, len(index), -(-len(index) // classes)):
            size = index.sizes[c]
            places = index.starts[c] + random.choice(size, min(size, rows), False, shuffle=False)
            yield places if index.members is None else index.members[places]

    # A first look at a few rows keeps the check out of a short call's time.
    first = banks.support.read(np.concatenate([*sample(5, 64)]))
    if len(first) - len(copy_counts(first)) < 3 or is_discrete(first):
        return
    counts = [copy_counts(banks.support.read(rows)) for rows in sample(32, 1024)]
    # One common row a class, such as all zeros, is no sign that the rows were duplicated.
    copies = np.array([x.sum() - len(x) - (x.max() - 1) for x in counts])
    share = np.mean(copies / [x.sum() for x in counts])  # episodes draw all classes equally often
    if copies.sum() > CHANCE_ROWS and share > _MOST_COPIES:
        raise ValueError(
            f"rows under test occur more than once in their class (about {share:.0%} are copies), "
            "so queries would be their own supports. Remove the copies, or give each row and its "
            "copies one group, with groups= (--groups)"
        )

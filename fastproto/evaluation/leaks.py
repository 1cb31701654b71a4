"""Refusing set-ups in which a query has been seen before, as a support or by a transform."""

import numpy as np

from fastproto.data.fingerprints import (
    CHANCE_ROWS,
    fingerprint,
    hash_rows,
    is_discrete,
    shared_share,
)
from fastproto.data.inputs import Banks
from fastproto.episodes.population import Population


def refuse_fitted_on(name: str, share: float) -> None:
    if share:
        raise ValueError(
            f"{name} would be tested on rows that it was fitted on (at least {share:.0%} of the "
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
    if share := shared_share(supports, queries):
        raise ValueError(
            f"the query pool holds rows of the features (at least {share:.0%} of the pool), so "
            "queries would be their own supports. Remove them, or leave out query_pool= "
            "(--query-pool) to draw distinct supports and queries from one set"
        )


def _check_few_copies(banks: Banks, population: Population) -> None:
    bank, index = banks.support, population.support.classes
    # A first look at a few rows of a few classes keeps the check out of a short call's time.
    random, places = np.random.default_rng(0), []
    for c in range(0, len(index), -(-len(index) // 4)):
        size = index.sizes[c]
        places.append(index.starts[c] + random.choice(size, min(size, 64), False, shuffle=False))
    some = np.concatenate(places)
    sample = bank.read(some if index.members is None else index.members[some])
    if len(sample) - len(set(hash_rows(sample).tolist())) < 3 or is_discrete(sample):
        return
    classes = np.repeat(np.arange(len(index)), index.sizes)
    _, copies = np.unique(bank.hash_rows(index.rows()).cpu().numpy() + classes, return_counts=True)
    # One common row a class, such as all zeros, is no sign that the rows were duplicated.
    repeated = int((copies > 1).sum())
    if repeated > max(CHANCE_ROWS, len(index), len(copies) / 4):
        raise ValueError(
            f"{repeated:,} of the {len(copies):,} distinct rows under test occur more than once in "
            "their class, so queries would be their own supports. Remove the copies, or give each "
            "row and its copies one group, with groups= (--groups)"
        )

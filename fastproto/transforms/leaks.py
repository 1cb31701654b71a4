"""Telling whether a transform was fitted on the rows that it is about to be tested on."""

import functools

import numpy as np
from torch import Tensor

from fastproto.data.bank import FeatureBank, transformed
from fastproto.data.fingerprints import Fingerprints, fingerprint, shared_share
from fastproto.transforms.base import Chain, Transform


def fitted_share(transform: Transform, bank: FeatureBank, rows: np.ndarray | None = None) -> float:
    """Return about what share of a bank's rows, or of `rows`, the transform was fitted on.

    It is 0 for the few duplicates that real data has. Each fitted step is held against the rows as
    they are at every stage before it, since it may have been fitted without the earlier steps.
    """
    numbers, steps = bank.row_numbers if rows is None else rows, transform.steps

    @functools.cache
    def after(count: int) -> Fingerprints:
        def read(some: np.ndarray) -> Tensor:
            return transformed(Chain(*steps[:count]), bank.read(some)).rows

        return fingerprint(bank, numbers, tested=True, read=read if count else None)

    stages = [(step, count) for place, step in enumerate(steps) for count in range(place + 1)]
    shares = [
        shared_share(step.fingerprints, after(count))
        for step, count in [(transform, 0), *stages]
        if len(step.fitted_rows)
    ]
    return max(shares, default=0.0)

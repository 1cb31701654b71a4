"""Telling whether a transform was fitted on the rows that it is about to be tested on."""

import torch
from torch import Tensor

_MOST_KEPT = 2**20
# Up to this many shared rows, or this share of the tested ones, pass as chance duplicates.
_CHANCE_ROWS, _CHANCE_SHARE = 10, 0.02
_MOST_COPIES = 4  # a row that recurs more often is a common value, such as all zeros


def fingerprints(hashes: Tensor) -> Tensor:
    """Return the distinct hashes in order; of very many, the smallest, which are a fair sample."""
    return hashes.unique()[:_MOST_KEPT].clone()


def check_not_fitted_on(name: str, fitted: Tensor, tested_hashes: Tensor) -> None:
    fitted = fitted.to(tested_hashes.device)
    tested, copies = tested_hashes.unique(return_counts=True)
    if len(fitted) >= _MOST_KEPT:
        tested, copies = tested[tested <= fitted[-1]], copies[tested <= fitted[-1]]
    shared = int(torch.isin(tested[copies <= _MOST_COPIES], fitted, assume_unique=True).sum())
    by_chance = shared <= _CHANCE_ROWS or shared < _CHANCE_SHARE * len(tested)
    if shared and (not by_chance or 2 * shared > min(len(tested), len(fitted))):
        raise ValueError(
            f"{name} would be tested on rows that it was fitted on ({shared / len(tested):.0%} of "
            "the rows under test), which inflates the score. Fit it on a base of other classes, or "
            "use episode-est or episode-lda, which are fitted on each episode's own supports"
        )

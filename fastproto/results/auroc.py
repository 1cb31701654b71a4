"""How well a head's novelty tells an episode's outliers from its other queries."""

import math

import numpy as np
import torch
from torch import Tensor

from fastproto.episodes.batch import EpisodeBatch
from fastproto.episodes.source import EMPTY


def episode_aurocs(batch: EpisodeBatch, novelty: Tensor) -> np.ndarray:
    """Return float64 [shots, E]: the chance that an outlier is more novel than a known query.

    `novelty` is [E, query slots + outlier slots, shots]. A tie counts as half.
    """
    assert batch.outliers is not None
    is_known, is_outlier = batch.query.flatten(1) != EMPTY, batch.outliers != EMPTY
    known, outliers = novelty.permute(2, 0, 1).split([is_known.shape[1], is_outlier.shape[1]], 2)
    ranked = known.masked_fill(~is_known, math.inf).contiguous().sort().values
    outliers, count = outliers.contiguous(), is_known.sum(1, keepdim=True)
    below = torch.searchsorted(ranked, outliers)
    not_above = torch.searchsorted(ranked, outliers, right=True).minimum(count)
    wins = ((below + not_above) * is_outlier).sum(2)
    return wins.cpu().numpy() / (2 * count[:, 0] * is_outlier.sum(1)).cpu().numpy()

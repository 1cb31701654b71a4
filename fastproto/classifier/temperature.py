"""The temperature at which the softmax is as sure as it is right, on rows that it has not seen.

The evidence is gaps [n, C]: a row's squared distance to each class, less that to its own, which is
marked by NaN.
"""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastproto.classifier.centroids import Centroids
from fastproto.data.bank import FeatureBank
from fastproto.data.stats import Moments
from fastproto.transforms import Chain

MOST_ROWS = 2048  # of evidence; one number is fitted
_FOLDS = 10


def gaps_left_out(centroids: Centroids, rows: Tensor, classes: Tensor) -> Tensor:
    """Return the gaps of rows that are in `centroids`, as if each in turn were not."""
    counts = centroids.counts[classes].double()
    usable = counts > 1
    rows, classes, counts = rows[usable], classes[usable, None], counts[usable, None]
    if not len(rows):
        return torch.empty(0, 0)
    distances = centroids.ready_for(rows).distances(rows).double()
    # Leaving a row out stretches its squared distance by (n / (n - 1))^2. A mean of n - 1 rows is
    # noisier than its rivals', though, and a new row would be nearer by (n^2 - 1) / n^2.
    return _as_gaps(distances, classes, distances.gather(1, classes) * (counts + 1) / (counts - 1))


def gaps_by_folds(chain: Chain, bank: FeatureBank) -> Tensor:
    """Return the gaps of some rows, under a `chain` that is fitted without them.

    A fitted transform tells its own rows apart far better than new ones, and leaving a row out of
    its class's mean would not undo that.
    """
    index, gaps, room = bank.index, [], MOST_ROWS
    rows, classes = index.rows(), index.class_of_rows(len(bank.table.rows))
    folds = np.full(len(classes), -1)
    # A fold takes about the same share of every class, but never a class's only row.
    places = np.arange(len(rows)) - np.repeat(index.sizes.cumsum() - index.sizes, index.sizes)
    folds[rows] = np.where(np.repeat(index.sizes, index.sizes) > 1, places % _FOLDS, -1)
    for fold in range(folds.max() + 1):
        held = rows[folds[rows] == fold]
        held = held[:: math.ceil(len(held) / MOST_ROWS)]
        rest = copy.copy(bank)
        rest.index = index.without(folds == fold)
        after = Moments(rest, chain.completed(Moments(rest)))
        centroids = Centroids(after.means * after.counts[:, None], after.counts.long())
        own, tested = torch.from_numpy(classes[held, None]).to(after.device), after.read(held)
        distances = centroids.ready_for(tested).distances(tested).double()
        # The fold took more rows from some classes than others, leaving their means noisier.
        spread = (distances.gather(1, own) / (1 + 1 / after.counts[own])).mean()
        distances -= spread * (
            1 / after.counts - 1 / torch.from_numpy(index.sizes).to(after.counts)
        )
        gaps.append(_as_gaps(distances, own, distances.gather(1, own)))
        if (room := room - len(held)) < MOST_ROWS / 2:
            break
    return torch.cat(gaps) if gaps else torch.empty(0, 0)


def _as_gaps(distances: Tensor, classes: Tensor, own: Tensor) -> Tensor:
    return distances.sub_(own).scatter_(1, classes, math.nan)


def fit_temperature(evidence: Sequence[Tensor]) -> float | None:
    """Return the temperature of least log loss, or None if the evidence says nothing."""
    parts = [gaps.cpu().nan_to_num(math.inf, math.inf) for gaps in evidence if gaps.numel()]
    parts = [gaps for gaps in parts if gaps[0].isfinite().any()]
    if not parts:
        return None
    nearest = torch.cat([gaps.amin(1) for gaps in parts])
    scale = nearest.abs().mean().item()
    if scale == 0:
        return None
    # Platt's prior: one row in n + 2 belongs to its nearest rival. So with no mistakes among the
    # rows, the answer is as sure as their number allows, and no surer.
    expected = nearest.sum().item() / scale / (len(nearest) + 2)
    # The row's own class joins at a gap of 0.
    scaled = [
        torch.nn.functional.pad(gaps / scale, (0, 1)).clamp_(max=1e12).float() for gaps in parts
    ]
    low, high = math.log(1e-3), math.log(1e5)  # of scale / temperature
    for _ in range(20):  # the mean gap under the softmax falls as it sharpens
        middle = (low + high) / 2
        mean_gap = sum(_mean_gaps(gaps, math.exp(middle)) for gaps in scaled)
        low, high = (middle, high) if mean_gap > expected else (low, middle)
    return scale / math.exp(low)


def _mean_gaps(gaps: Tensor, sharpness: float) -> float:
    return (gaps * -sharpness).softmax(1).mul_(gaps).sum(1).double().sum().item()


def guess_temperature(centroids: Centroids) -> float:
    """Return a tenth of the usual squared distance between neighbouring classes."""
    means = centroids.means[centroids.counts > 0][:MOST_ROWS]
    distances = centroids.ready_for(means).distances(means)
    nearest = distances.where(distances > 0, math.inf).amin(1).median().item()
    return nearest / 10 if math.isfinite(nearest) else 1.0

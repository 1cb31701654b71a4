"""Cross-validation of any method on its own training rows."""

import math
import zlib
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.classifier.calibration import MOST_ROWS, Evidence, held_out, logit_spread, mixtures
from fastproto.classifier.predictor import Predictor
from fastproto.data.bank import FeatureBank
from fastproto.utils.progress import report_progress

Fit = Callable[[np.ndarray], Predictor]  # on the rows with these numbers

_FEW_ROWS = 400  # which get ten folds, and not five
_MIXED_ROWS = 512
_GAIN_FROM_ROWS = (
    0.2  # a class's lead over the logits' spread grows about as this power of its rows
)


class Block(NamedTuple):
    """Rows as they were given."""

    rows: Tensor  # [n, D]
    labels: np.ndarray  # [n], places among the classes
    keys: np.ndarray  # int64 [n], a hash of the row or of its group; equal keys share a fold

    @classmethod
    def of(cls, bank: FeatureBank, places: np.ndarray) -> Self:
        """Return a bank's rows, whose classes have these `places`."""
        numbers = bank.row_numbers
        labels = places[bank.index.class_of_rows(len(bank.table.rows))[numbers]]
        if bank.grouping is None:
            return cls(bank.features, labels, bank.hash_rows(numbers).cpu().numpy())
        keys = np.array([zlib.crc32(str(name).encode()) for name in bank.grouping.names.tolist()])
        return cls(bank.features, labels, keys[bank.grouping.codes[numbers]])

    @property
    def order(self) -> np.ndarray:
        """The rows' numbers by label and key, which is the same in whatever order they came."""
        return np.lexsort((self.keys, self.labels))

    def take(self, numbers: np.ndarray) -> "Block":
        rows = self.rows[torch.from_numpy(numbers).to(self.rows.device)]
        return Block(rows, self.labels[numbers], self.keys[numbers])


def cross_validate(block: Block, fit: Fit, whole: Predictor) -> Evidence:
    """Return the evidence of some folds, each under a `fit` on the other rows.

    A head's logits change their scale with its number of rows, by as much as three times from
    one row a class to two. A fold's are therefore brought to the scale of the `whole` fit's.
    """
    order, parts = block.order, list[Evidence]()
    folds = _folds(block.labels[order], block.keys[order])
    probes = mixtures(block.take(spaced(order, _MIXED_ROWS)).rows)
    spread = logit_spread(whole, probes)
    count = min(folds.max() + 1, max(1, MOST_ROWS // max(1, np.sum(folds == 0))))
    for fold in range(count):
        report_progress("cross-validating", fold, count)
        if (predictor := _attempt(fit, order[folds != fold])) is not None:
            found = held_out(predictor, *block.take(spaced(order[folds == fold]))[:2])
            sharpening = np.mean(folds != fold).item() ** -_GAIN_FROM_ROWS
            scale = spread / logit_spread(predictor, probes) / sharpening
            parts.append(found._replace(gaps=found.gaps * scale))
    evidence = Evidence.joined(parts)
    if len(parts) < count or count < 3:
        return evidence
    # Rows look less familiar to a model with fewer rows, by about 1 / rows. The first folds
    # under a still smaller fit show by how much, and so what the whole fit would say.
    kept = ~np.isin(folds, (0, 1))
    if (predictor := _attempt(fit, order[kept])) is None:
        return evidence
    tested = np.concatenate([order[folds == fold] for fold in (0, 1)])
    smaller = held_out(predictor, *block.take(tested)[:2]).novelty
    fold_fit, small_fit = 1 / np.mean(folds != 0), 1 / np.mean(kept)
    rise = _rise_of_upper_half(evidence.novelty[: len(tested)], smaller)
    shift = rise * float((fold_fit - 1) / (small_fit - fold_fit))
    return evidence._replace(novelty=evidence.novelty - shift)


def _attempt(fit: Fit, numbers: np.ndarray) -> Predictor | None:
    try:
        return fit(numbers)
    except ValueError:  # too few rows are left for the method, as for knn(k=5)
        return None


def spaced(numbers: np.ndarray, most: int = MOST_ROWS) -> np.ndarray:
    """Return at most so many of the numbers, at even steps."""
    return numbers[:: math.ceil(len(numbers) / most)]


def _rise_of_upper_half(before: Tensor, after: Tensor) -> float:
    both = before + after
    return (after - before)[both >= both.median()].mean().item()


def _folds(labels: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the fold [n] of rows that are sorted by label and key, or -1 for none.

    A fold takes about the same share of every class. It takes all of a class's rows that have one
    key or none of them, and never the whole class.
    """
    starts_class = np.append(True, labels[1:] != labels[:-1])
    ranks = np.cumsum(starts_class | np.append(True, keys[1:] != keys[:-1]))
    starts, classes = np.flatnonzero(starts_class), np.cumsum(starts_class) - 1
    ranks -= ranks[starts][classes]
    has_several = np.maximum.reduceat(ranks, starts)[classes] > 0
    return np.where(has_several, ranks % (10 if len(labels) <= _FEW_ROWS else 5), -1)

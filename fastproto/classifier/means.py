"""Learning prototypes by keeping only the classes' sums, under a transform that stays as it is."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.classifier.calibration import MOST_ROWS, Calibration, Evidence, guess
from fastproto.classifier.fast_predictors import make_predictor
from fastproto.classifier.folds import Block
from fastproto.classifier.predictor import Predictor
from fastproto.classifier.supports import Supports
from fastproto.data.bank import FeatureBank, transformed
from fastproto.data.stats import Moments
from fastproto.heads import Prototype
from fastproto.transforms import Chain
from fastproto.transforms.leaks import fitted_share


class Sample(NamedTuple):
    """The transformed rows with the smallest hashes: the same in whatever order they came."""

    rows: Tensor
    classes: Tensor
    hashes: Tensor

    def take(self, which: Tensor) -> "Sample":
        return Sample(*(x[which] for x in self))

    def joined(self, other: "Sample") -> "Sample":
        both = Sample(*map(torch.cat, zip(self, other, strict=True)))
        return both.take(both.hashes.argsort(stable=True)[:MOST_ROWS])


@dataclass(frozen=True, eq=False)
class Means:
    """Its size does not grow with the rows."""

    chain: Chain  # fitted, once there are rows
    sums: Tensor  # float64 [C, d]
    counts: np.ndarray  # int64 [C]
    sample: Sample  # of rows that the chain was not fitted on
    folds: Evidence  # from the rows that it was fitted on

    head = Prototype()
    class_embeddings = None

    @classmethod
    def start(cls, given: Chain, bank: FeatureBank) -> Self:
        """Return no classes yet, under `given` with any unfitted steps fitted on the bank."""
        chain = copy.deepcopy(given).completed(Moments(bank)).to(bank.device)
        rows = transformed(chain, bank.read(bank.index.rows()[:1])).rows[:0]
        numbers = rows.new_empty(0, dtype=torch.int64)
        sample, folds = Sample(rows, numbers, numbers), Evidence.joined([])
        return cls(chain, rows.double(), np.zeros(0, np.int64), sample, folds)

    @property
    def device(self) -> torch.device:
        return self.sums.device

    def added(self, bank: FeatureBank, places: np.ndarray) -> Self:
        after = Moments(bank, self.chain if self.chain.steps else None, self.device)
        if not after.means.isfinite().all():
            raise ValueError("the transform gave values that are NaN or infinite")
        counts, own = self.counts.copy(), torch.from_numpy(places).to(self.device)
        counts[places] += bank.counts
        sums = self.sums.index_add(0, own, after.means * after.counts[:, None])
        grown = replace(self, sums=sums, counts=counts)
        if fitted_share(self.chain, bank) == 0:
            numbers = bank.row_numbers
            hashes, chosen = bank.hash_rows(numbers).topk(min(len(bank), MOST_ROWS), largest=False)
            numbers = numbers[chosen.cpu().numpy()]
            classes = places[bank.index.class_of_rows(len(bank.table.rows))[numbers]]
            sample = after.read(numbers), torch.from_numpy(classes), hashes
            return replace(
                grown, sample=self.sample.joined(Sample(*(x.to(self.device) for x in sample)))
            )
        if len(self.folds.gaps) > MOST_ROWS / 2:
            return grown
        # Leaving a row out of its mean would not undo what the chain has learned from it.
        rows = Supports(self.chain, self.head, len(counts), (Block.of(bank, places),))
        return replace(grown, folds=Evidence.joined([self.folds, rows.cross_validate()]))

    def renumbered(self, places: np.ndarray, classes: int) -> Self:
        """Return this with class c at places[c], and without those at -1."""
        if classes == len(places):
            return self
        sums, counts = self.sums.new_zeros(classes, self.sums.shape[1]), np.zeros(classes, np.int64)
        kept, moved = np.flatnonzero(places >= 0), torch.from_numpy(places).to(self.device)
        sums[moved[moved >= 0]], counts[places[kept]] = self.sums[moved >= 0], self.counts[kept]
        sample = self.sample._replace(classes=moved[self.sample.classes])
        return replace(self, sums=sums, counts=counts, sample=sample.take(sample.classes >= 0))

    @property
    def prototypes(self) -> Tensor:
        """[C, d]; NaN for a class with no rows."""
        return self.sums / torch.from_numpy(self.counts).to(self.device)[:, None]

    @cached_property
    def predictor(self) -> Predictor:
        return self._predictor(self.chain)

    @cached_property
    def calibration(self) -> Calibration:
        predictor = self._predictor(Chain())  # the sample and the means are transformed already
        evidence = Evidence.joined([self.folds, self._left_out(predictor)])
        if calibration := Calibration.of(evidence, by_log_loss=True):
            return calibration
        return guess(predictor, self.prototypes[predictor.places.tolist()])

    def _predictor(self, chain: Chain) -> Predictor:
        places = np.flatnonzero(self.counts)
        means = self.prototypes[None, torch.from_numpy(places).to(self.device)]
        centre = means.mean(1, keepdim=True)
        state = {"centre": centre, "means": means.sub_(centre)}
        return make_predictor(chain, self.head, state, places, len(self.counts))

    def _left_out(self, predictor: Predictor) -> Evidence:
        """Return the evidence of the sample's rows, as if each in turn were not in its mean."""
        counts = torch.from_numpy(self.counts).to(self.sums)[self.sample.classes]
        (rows, classes, _), counts, parts = self.sample.take(counts > 1), counts[counts > 1], []
        # Leaving a row out stretches its squared distance by (n / (n - 1))^2. A mean of n - 1 rows
        # is noisier than its rivals', though, and a new row would be nearer by (n^2 - 1) / n^2.
        stretch = (counts + 1) / (counts - 1)
        for span, table in predictor.chunks(rows):
            logits, own = predictor.logits(table).double(), classes[span, None]
            logits.scatter_(1, own, logits.gather(1, own) * stretch[span, None])
            parts.append(Evidence.of(logits, classes[span], -logits.amax(1)))
        return Evidence.joined(parts)

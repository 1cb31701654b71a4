"""Learning by keeping every row, so that any method can be fitted again on those that remain."""

import copy
import functools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fastproto.classifier.calibration import Calibration, Evidence, guess
from fastproto.classifier.fast_predictors import make_predictor
from fastproto.classifier.folds import Block, cross_validate, spaced
from fastproto.classifier.predictor import Predictor
from fastproto.data.arrays import join_rows
from fastproto.data.bank import FeatureBank, transformed
from fastproto.data.stats import Moments
from fastproto.heads import ClassPrior, Head, Kernel, Pipeline, Prototype, Support
from fastproto.kernels.linalg import without_autocast
from fastproto.transforms import Chain, Transform
from fastproto.transforms.leaks import fitted_share
from fastproto.utils.checks import require_memory
from fastproto.utils.memory import chunk_length


@dataclass(frozen=True, eq=False)
class Supports:
    """A method and all of its rows. What is fitted does not depend on the order they came in."""

    chain: Chain  # as it was given: the steps that are not fitted are fitted on the rows
    head: Head
    classes: int = 0
    blocks: tuple[Block, ...] = ()
    class_embeddings: Tensor | None = None  # [classes, D]

    @property
    def device(self) -> torch.device:
        return self.blocks[0].rows.device

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(np.concatenate([x.labels for x in self.blocks]), minlength=self.classes)

    def added(self, bank: FeatureBank, places: np.ndarray) -> Self:
        rows, labels, keys = Block.of(bank, places)
        rows = rows.to(self.device if self.blocks else rows.device, copy=True)
        return replace(self, blocks=(*self.blocks, Block(rows, labels, keys)))

    def renumbered(self, places: np.ndarray, classes: int) -> Self:
        """Return this with class c at places[c], and without the rows of those at -1."""
        blocks = [x._replace(labels=places[x.labels]) for x in self.blocks]
        if (places < 0).any():
            blocks = [x.take(np.flatnonzero(x.labels >= 0)) for x in blocks]
        return replace(self, classes=classes, blocks=tuple(blocks))

    def whole(self) -> Block:
        if len(self.blocks) == 1:
            return self.blocks[0]
        rows, labels, keys = zip(*self.blocks, strict=True)
        return Block(join_rows(rows), np.concatenate(labels), np.concatenate(keys))

    @cached_property
    def predictor(self) -> Predictor:
        block = self.whole()
        return self._fit(self.chain, block, block.order)

    @cached_property
    def calibration(self) -> Calibration:
        if calibration := Calibration.of(self.cross_validate()):
            return calibration
        block = self.whole()
        return guess(self.predictor, block.take(spaced(block.order)).rows)

    def cross_validate(self) -> Evidence:
        block = self.whole()
        fit = functools.partial(self._fit, _blind_to(block.rows, self.chain), block)
        return cross_validate(block, fit, self.predictor)

    def _fit(self, chain: Chain, block: Block, numbers: np.ndarray) -> Predictor:
        """Fit `chain` and the head on the rows of `block` with these numbers."""
        places, labels = np.unique(block.labels[numbers], return_inverse=True)
        device, head = block.rows.device, self.head if len(places) > 1 else Prototype()
        if not chain.is_fitted:
            chain = chain.completed(Moments(FeatureBank(block.take(numbers).rows, labels)))
        chain, names = chain.to(device), None
        if self.class_embeddings is not None and len(places) > 1:
            names = self.class_embeddings[places.tolist()].to(device)
            head, names = ClassPrior(head), transformed(chain, names).rows[None].double()
        features = _transformed_rows(chain, block.rows, numbers)
        _require_room(self.head, len(numbers), device)
        support = Support(features[None], torch.from_numpy(labels[None]).to(device), len(places))
        with without_autocast(device):
            state = head.fit(replace(support, class_embeddings=names))
        state = {name: value.detach() for name, value in state.items()}
        return make_predictor(chain, head, state, places, self.classes)


def unfitted(step: Transform) -> Transform:
    """Return a copy of a step that has forgotten what it learned."""
    step = copy.deepcopy(step)
    for name in step.learns:
        setattr(step, name, getattr(step, name).new_empty(0))
    return step


def _blind_to(rows: Tensor, chain: Chain) -> Chain:
    """Return the chain with its steps unfitted from the first that was fitted on these rows.

    A transform tells its own rows apart far better than new ones.
    """
    if not any(len(step.fitted_rows) for step in chain.steps):
        return chain
    bank, steps = FeatureBank(rows), chain.steps
    seen = (fitted_share(Chain(*steps[: end + 1]), bank) > 0 for end in range(len(steps)))
    return Chain(*(unfitted(step) if was else step for step, was in zip(steps, seen, strict=True)))


def _transformed_rows(chain: Chain, rows: Tensor, numbers: np.ndarray) -> Tensor:
    """Return those rows after the chain, in float64, with no other copy of them all."""
    width = transformed(chain, rows[:1]).rows.shape[1]
    if rows.is_cpu:
        require_memory(20 * len(numbers) * width, "fitting", "use fewer rows, or the method l2")
    found = rows.new_empty(len(numbers), width, dtype=torch.float64)
    step = chunk_length(8 * rows.shape[1], rows.device)
    chunks = torch.from_numpy(numbers).to(rows.device).split(step)
    for some, part in zip(chunks, found.split(step), strict=True):
        part.copy_(transformed(chain, rows[some]).rows)
    return found


def _require_room(head: Head, rows: int, device: torch.device) -> None:
    if device.type == "cpu" and type(head.head if type(head) is Pipeline else head) is Kernel:
        require_memory(24 * rows**2, f"a kernel on {rows:,} rows", "use the method auto")

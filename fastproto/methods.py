"""A method: transforms of the whole bank, then perhaps one fitted on each episode, then a head."""

import copy
import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastproto.bank import FeatureBank, as_bank
from fastproto.episodes import EpisodeSource
from fastproto.heads import Baseline, BaselinePlusPlus, Head, Logistic, Ridge
from fastproto.names import Named, build_steps
from fastproto.stats import Moments
from fastproto.transforms import L2, Chain, Transform
from fastproto.transforms.base import KINDS
from fastproto.transforms.leaks import check_not_fitted_on
from fastproto.transforms.per_episode import EpisodeEST, EpisodeLDA, EpisodeProjection


class _Prototype(Named):
    kind = "prototype"


_HEADS = {head.kind: head for head in (_Prototype, Baseline, BaselinePlusPlus, Ridge, Logistic)}
_STEPS = {**KINDS, EpisodeEST.kind: EpisodeEST, EpisodeLDA.kind: EpisodeLDA, **_HEADS}


@dataclass(frozen=True)
class Method:
    transform: Chain
    projection: EpisodeProjection | None = None
    then_l2: bool = False
    head: Head | None = None  # None is the prototype classifier

    @property
    def name(self) -> str:
        steps = [*self.transform.steps, self.projection, L2() if self.then_l2 else None, self.head]
        return "+".join(step.name for step in steps if step is not None) or "none"


_PLAIN = Method(Chain())


def make_method(transform: Any, head: Any = "prototype") -> Method:
    """Return the method for a name, a transform, a head, or a sequence of those in order."""
    if transform is None and head == "prototype":
        return _PLAIN  # building modules would show in a call of a millisecond
    steps = _steps_of(transform)
    if head != "prototype":
        heads = build_steps(head, _HEADS) if isinstance(head, str) else [head]
        if len(heads) != 1 or not isinstance(heads[0], Head | _Prototype):
            raise TypeError(
                f"head must be one of {', '.join(_HEADS)}, or from fp.heads; got {head!r}"
            )
        steps += heads
    name, parts = "+".join(step.name for step in steps), []

    def take(kind: Any) -> Any:
        return steps.pop(0) if steps and isinstance(steps[0], kind) else None

    while (part := take(Transform)) is not None:
        parts.append(part)
    projection, then_l2, last = take(EpisodeProjection), take(L2), take(Head | _Prototype)
    if steps:
        raise ValueError(
            f"{name!r} is out of order: a method is any transforms, then perhaps episode-est or "
            "episode-lda with or without l2, then at most one head"
        )
    return Method(
        Chain(*parts), projection, then_l2 is not None, last if isinstance(last, Head) else None
    )


def _steps_of(given: Any) -> list[Any]:
    if given is None:
        return []
    if isinstance(given, str):
        return build_steps(given, _STEPS)
    if isinstance(given, Named):
        return [given]
    if isinstance(given, tuple | list | torch.nn.Sequential):
        return [step for part in given for step in _steps_of(part)]
    raise TypeError(f"a method is made of names, transforms and heads, not {type(given).__name__}")


def _holds_labels(value: Any) -> bool:
    return isinstance(value, os.PathLike) or np.ndim(next(iter(value), [])) == 0


class Transformer:
    """Applies transforms to a bank's tested rows, fitting them on the base where they need it."""

    def __init__(self, bank: FeatureBank, source: EpisodeSource, base: Any) -> None:
        self._bank, self._source, self._given_base = bank, source, base
        self._fitted: dict[str, Transform] = {}

    @property
    def has_base(self) -> bool:
        return self._given_base is not None or "train" in (self._bank.split or {}).values()

    def fit(self, chain: Chain) -> tuple[Chain, str | None]:
        """Return the chain with every step fitted, on other rows, and a note on any fitting."""
        self._check(chain, _PLAIN.transform)
        fitted, note = (chain, None) if chain.is_fitted else self._fit(chain)
        for place, step in enumerate(chain.steps):
            self._check(step, Chain(*fitted.steps[:place]))
        return fitted, note

    def apply(self, chain: Chain) -> FeatureBank:
        return self._bank.map_rows(chain, self._tested) if chain.steps else self._bank

    def _fit(self, chain: Chain) -> tuple[Chain, str]:
        if not self.has_base:
            raise ValueError(
                f"{chain.name} must be fitted on other classes than those it is tested on, and "
                "there is no base. Pass base= (--base), a fitted transform or a bank with a split; "
                "l2, episode-est and episode-lda need none"
            )
        base, steps, shareable = self._base, [], True
        check_not_fitted_on(chain.name, base.hashes.unique(), self._hashes)
        for place, step in enumerate(chain.steps):
            if step.is_fitted:
                shareable = shareable and not step.learns
                steps.append(step)
                continue
            key = Chain(*chain.steps[: place + 1]).name if shareable else ""
            if not key or key not in self._fitted:
                moments = base.after(Chain(*steps)) if steps else base
                self._fitted[key] = copy.deepcopy(step).fit_moments(moments)
            steps.append(self._fitted[key])
        origin = "base" if self._given_base is not None else "train"
        return Chain(
            *steps
        ), f"Fitted on {base.classes:,} {origin} classes, by {base.algebra.name}."

    @cached_property
    def _base(self) -> Moments:
        given: Any = self._bank if self._given_base is None else self._given_base
        is_pair = isinstance(given, tuple | list) and len(given) == 2 and _holds_labels(given[1])
        base = as_bank(*given) if is_pair else as_bank(given)
        if base.dim != self._bank.dim:
            raise ValueError(
                f"base has width {base.dim}, but the features have width {self._bank.dim}"
            )
        return Moments(base.as_base(), device=self._bank.device)

    @cached_property
    def _tested(self) -> np.ndarray:
        return self._source.rows_used()

    @cached_property
    def _hashes(self) -> Tensor:
        return self._bank.hash_rows(self._tested)

    def _check(self, transform: Transform, before: Chain) -> None:
        if len(transform.fitted_rows):
            hashes = self.apply(before).hash_rows(self._tested) if before.steps else self._hashes
            check_not_fitted_on(transform.name, transform.fitted_rows, hashes)

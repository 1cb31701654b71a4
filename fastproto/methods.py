"""A method: transforms of the whole bank, then perhaps one fitted on each episode, then a head."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastproto.episodes.source import EpisodeSource
from fastproto.heads import Baseline, BaselinePlusPlus, Head, Logistic, Ridge
from fastproto.inputs import Banks, as_second_bank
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
    def is_fused(self) -> bool:
        """Whether nothing is fitted on an episode, so that one kernel scores it at every shot."""
        return self.projection is None and self.head is None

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


class Transformer:
    """Applies transforms to a bank's tested rows, fitting them on the base where they need it."""

    def __init__(self, banks: Banks, source: EpisodeSource, base: Any) -> None:
        self._banks, self._bank, self._source, self._given_base = banks, banks.support, source, base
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

    def apply(self, chain: Chain) -> Banks:
        if not chain.steps:
            return self._banks
        bank, *pools = (
            bank.map_rows(chain, rows)
            for bank, rows in zip(self._banks, self._tested, strict=False)
            if bank
        )
        return Banks(bank, pools[0] if pools else None)

    def _fit(self, chain: Chain) -> tuple[Chain, str]:
        if not self.has_base:
            raise ValueError(
                f"{chain.name} must be fitted on other classes than those it is tested on, and "
                "there is no base. Pass base= (--base), a fitted transform or a bank with a split; "
                "l2, episode-est and episode-lda need none"
            )
        base = self._base
        for hashes in self._hashes:
            check_not_fitted_on(chain.name, base.hashes.unique(), hashes)
        origin = "base" if self._given_base is not None else "train"
        note = f"Fitted on {base.classes:,} {origin} classes, by {base.algebra.name}."
        return chain.completed(base, self._fitted), note

    @cached_property
    def _base(self) -> Moments:
        given = self._bank if self._given_base is None else self._given_base
        return Moments(
            as_second_bank("base", given, self._bank).as_base(), device=self._bank.device
        )

    @cached_property
    def _tested(self) -> list[np.ndarray]:
        """The rows under test in each bank."""
        supports, queries = self._source.rows_used()
        if self._banks.pool is not None:
            return [supports, queries]
        return [supports if supports is queries else np.union1d(supports, queries)]

    @cached_property
    def _hashes(self) -> list[Tensor]:
        return self._hash(self._banks)

    def _hash(self, banks: Banks) -> list[Tensor]:
        return [
            bank.hash_rows(rows) for bank, rows in zip(banks, self._tested, strict=False) if bank
        ]

    def _check(self, transform: Transform, before: Chain) -> None:
        if len(transform.fitted_rows):
            for hashes in self._hash(self.apply(before)) if before.steps else self._hashes:
                check_not_fitted_on(transform.name, transform.fitted_rows, hashes)

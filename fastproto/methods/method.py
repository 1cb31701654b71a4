"""A method: transforms of the whole bank, then perhaps one fitted on each episode, then a head."""

from dataclasses import dataclass
from typing import Any

import torch

from fastproto.heads import Baseline, BaselinePlusPlus, Head, Logistic, Ridge
from fastproto.transforms import L2, Chain, Transform
from fastproto.transforms.base import KINDS
from fastproto.transforms.per_episode import EpisodeEST, EpisodeLDA, EpisodeProjection
from fastproto.utils.names import Named, build_steps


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

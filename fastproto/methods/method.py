"""A method: transforms of the whole bank, then any that are fitted on each episode, then a head."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

import torch

from fastproto.heads import EpisodeTransform, Function, Head, Pipeline, Prototype
from fastproto.heads.function import HeadFunction
from fastproto.transforms import L2, Chain, Transform
from fastproto.transforms.per_episode import EpisodeL2
from fastproto.utils.names import Named, build_steps, kinds_of

HeadLike: TypeAlias = str | Head | HeadFunction
MethodLike: TypeAlias = "HeadLike | Transform | EpisodeTransform | Iterable[MethodLike] | None"


@dataclass(frozen=True)
class Method:
    transform: Chain
    head: Head  # with any per-episode transforms, as a Pipeline

    @property
    def is_fused(self) -> bool:
        """Whether it ends in plain prototypes, with nothing else fitted on an episode."""
        return type(self.head) is Prototype

    @property
    def transductive(self) -> bool:
        return self.head.transductive

    @property
    def name(self) -> str:
        steps: list[Named] = [*self.transform.steps, *[self.head] * (not self.is_fused)]
        return "+".join(step.name for step in steps) or "none"


_PLAIN = Method(Chain(), Prototype())


def make_method(transform: MethodLike, head: HeadLike = "prototype") -> Method:
    """Return the method for a name, a transform, a head, or a sequence of those in order."""
    has_head = not (isinstance(head, str) and head == "prototype")
    if transform is None and not has_head:
        return _PLAIN  # building modules would show in a call of a millisecond
    steps = _steps_of(transform) + ([_head_of(head)] if has_head else [])
    name = "+".join(step.name for step in steps)
    last = steps.pop() if steps and isinstance(steps[-1], Head) else Prototype()
    of_bank: list[Transform] = []
    of_episode: list[EpisodeTransform] = []
    for step in steps:
        if isinstance(step, Transform) and not of_episode:
            of_bank.append(step)
        elif isinstance(step, EpisodeTransform):
            of_episode.append(step)
        elif type(step) is L2:
            of_episode.append(EpisodeL2(follows=of_episode[-1]))
        else:
            raise ValueError(
                f"{name!r} is out of order: a method is any transforms of the bank, then any "
                "episode- transforms and l2, then at most one head"
            )
    assert isinstance(last, Head)
    return Method(Chain(*of_bank), Pipeline(of_episode, last) if of_episode else last)


def _head_of(given: HeadLike) -> Named:
    steps = build_steps(given, kinds_of(Head)) if isinstance(given, str) else _steps_of(given)
    if len(steps) != 1 or not isinstance(steps[0], Head):
        raise TypeError(
            f"head must be one of {', '.join(kinds_of(Head))}, a Head, or a function of "
            f"(support, labels, query, ways); got {given!r}"
        )
    return steps[0]


def _steps_of(given: MethodLike) -> list[Named]:
    if given is None:
        return []
    if isinstance(given, str):
        return build_steps(given)
    if isinstance(given, Named):
        return [given]
    if isinstance(given, tuple | list | torch.nn.Sequential):
        return [step for part in given for step in _steps_of(part)]
    if isinstance(given, type):
        raise TypeError(f"{given.__name__} is a class; pass an instance, {given.__name__}()")
    if callable(given):
        return [Function(given)]
    raise TypeError(f"a method is made of names, transforms and heads, not {type(given).__name__}")

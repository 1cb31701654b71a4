"""The set-up that `evaluate`, `compare` and `diagnose` share: banks, episodes and a base."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias

import torch
from numpy.typing import ArrayLike

from fastproto.data.bank import FeatureBank
from fastproto.data.inputs import Banks
from fastproto.episodes.options import ProtocolOptions
from fastproto.episodes.protocol import (
    EPISODES,
    SEED,
    Protocol,
    Request,
    replayed_protocol,
    sampled_protocol,
)
from fastproto.episodes.source import Episodes
from fastproto.evaluation.bank_transforms import BankTransforms
from fastproto.evaluation.runner import Extras, score
from fastproto.methods.method import Method
from fastproto.results.result import Result

Features: TypeAlias = ArrayLike | Mapping[Any, ArrayLike] | FeatureBank | os.PathLike[str]
Labels: TypeAlias = ArrayLike | os.PathLike[str]


class Options(ProtocolOptions, total=False):
    """The protocol's options, and those that hold data or say how to compute.

    Quoted types keep their short names in `help`.
    """

    base: Annotated[
        "Features | tuple[Features, Labels] | None",
        "Other classes, to fit transforms on, in any form that `features` takes or as (features, "
        "labels). The default is the bank's own train classes, if it has a split.",
    ]
    query_pool: Annotated[
        "Features | tuple[Features, Labels] | tuple[Features, Labels, Labels] | None",
        "Other rows of the same classes, from which all the queries come. It takes what `base` "
        "takes, or (features, labels, groups).",
    ]
    groups: Annotated[
        "Labels | Mapping[Any, ArrayLike] | None",
        "Each row's patient, speaker or the like; for a table, a column's name. No group has both "
        "a support and a query in one episode.",
    ]
    replay: Annotated[
        Result | Episodes | None, "An earlier result, or row numbers, whose episodes to use."
    ]
    interval: Annotated[
        Literal["fresh", "episodes"] | None,
        "'fresh' adds the interval for fresh rows of these classes, and shows it; 'episodes' is "
        "the papers' interval.",
    ]
    device: Annotated[
        str | torch.device | None, "Where to compute. The default is where the features are."
    ]


class Experiment:
    """A bank and its episodes, on which any number of methods can be run."""

    def __init__(
        self, features: Features, labels: Labels | None, options: Options, by_class: bool = False
    ) -> None:
        interval: str | None = options.get("interval")
        if interval is None:
            interval = getattr(options.get("replay"), "interval", "episodes")
        self.extras = Extras.checked(interval, by_class)
        self.banks = Banks.of(
            features,
            labels,
            options.get("groups"),
            options.get("query_pool"),
            options.get("device"),
        )
        self.protocol = _protocol(self.banks, options)
        self.transforms = BankTransforms(self.banks, self.protocol.source, options.get("base"))

    def run(self, methods: Sequence[Method]) -> list[Result]:
        # Fitting everything first finds a bad method before any time goes into episodes.
        fitted = [self.transforms.fit(method.transform) for method in methods]
        return [
            score(self.transforms.apply(chain), self.protocol, method, note, self.extras)
            for method, (chain, note) in zip(methods, fitted, strict=True)
        ]


def with_defaults(options: Options, **defaults: Any) -> Options:
    """Return the options, with `defaults` in place of those that are missing or None."""
    given: Any = dict(options) | {k: v for k, v in defaults.items() if options.get(k) is None}
    return given


def _protocol(banks: Banks, options: Options) -> Protocol:
    given: Any = {"seed": SEED, **with_defaults(options, episodes=EPISODES)}
    for name in ProtocolOptions.__annotations__:
        if given.get(name) is not None and name not in Request._fields:
            raise ValueError(f"{name}= is not implemented by the sampler")
    asked, replay = Request(*map(given.get, Request._fields)), options.get("replay")
    if replay is None:
        return sampled_protocol(banks, asked)
    if not isinstance(replay, Result | Episodes):
        raise TypeError(f"replay must be a result or Episodes, not {type(replay).__name__}")
    return replayed_protocol(
        banks, replay.protocol if isinstance(replay, Result) else replay, asked
    )

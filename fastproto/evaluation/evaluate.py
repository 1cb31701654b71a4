"""The accuracy-by-shot curve of a bank of features."""

from collections.abc import Iterable
from typing import Any, Literal

import torch

from fastproto.data.inputs import Banks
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
from fastproto.heads import Head
from fastproto.methods.method import make_method
from fastproto.results.result import Result


def evaluate(
    features: Any,
    labels: Any = None,
    *,
    shots: int | Iterable[int] | None = None,
    ways: int | Literal["all"] | None = None,
    queries: int | Literal["all"] | None = None,
    episodes: int = EPISODES,
    seed: int = SEED,
    split: str | None = None,
    transform: Any = None,
    base: Any = None,
    head: str | Head = "prototype",
    device: str | torch.device | None = None,
    replay: Result | Episodes | None = None,
    query_pool: Any = None,
    groups: Any = None,
    min_shots: int | None = None,
    interval: Literal["fresh", "episodes"] | None = None,
    by_class: bool = False,
) -> Result:
    """Measure a classifier's accuracy at each number of labelled rows a class.

    Defaults are lowered to what the bank allows. A value that you give is met or refused.

    Args:
        features: [classes, rows, D]; [n, D] with `labels`; {label: rows}; a FeatureBank; or a path.
        labels: [n] integers or strings, in any order.
        shots: labelled rows a class, one count or several. The default is 1 to 10.
        ways: classes an episode, or "all". The default is 5.
        queries: test rows a class, or "all". The default is 15.
        episodes: how many to draw. The default is 100 where `ways` and `queries` are both "all".
        seed: gives the same episodes on every device.
        split: "train", "val", "test" or "all". The default is "test" if the bank has a split.
        transform: a fitted transform, or one to fit on `base`, or a name such as "est+l2".
        base: other classes, in any form that `features` takes or as a (features, labels) pair.
            The default is the bank's own train classes, if it has a split.
        head: "prototype", "baseline", "baseline++", "ridge", "logistic", or one of `fp.heads`.
        device: where to compute. The default is where the features are.
        replay: an earlier result, or row numbers, whose episodes to use.
        query_pool: other rows of the same classes, from which all the queries come. It takes what
            `base` takes, or (features, labels, groups).
        groups: each row's patient, speaker or the like; for a path, a column's name. No group has
            both a support and a query in one episode.
        min_shots: gives each class of an episode its own number of supports, from this to `shots`.
        interval: "fresh" adds the interval for fresh rows of these classes, and shows it. The
            default is a replayed result's, and otherwise "episodes".
        by_class: adds accuracy by class and the confusion matrix, as the result's `by_class`.
    """
    method = make_method(transform, head)
    extras = Extras.checked(
        getattr(replay, "interval", "episodes") if interval is None else interval, by_class
    )
    banks = Banks.of(features, labels, groups, query_pool, device)
    protocol = make_protocol(
        banks, replay, Request(shots, ways, queries, episodes, seed, split, min_shots)
    )
    transforms = BankTransforms(banks, protocol.source, base)
    chain, note = transforms.fit(method.transform)
    return score(transforms.apply(chain), protocol, method, note, extras)


def make_protocol(banks: Banks, replay: Any, asked: Request) -> Protocol:
    if replay is None:
        return sampled_protocol(banks, asked)
    if not isinstance(replay, Result | Episodes):
        raise TypeError(f"replay must be a result or Episodes, not {type(replay).__name__}")
    return replayed_protocol(
        banks, replay.protocol if isinstance(replay, Result) else replay, asked
    )

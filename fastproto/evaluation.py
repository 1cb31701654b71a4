"""The accuracy-by-shot curve of a bank of features."""

from collections.abc import Iterable
from typing import Any, Literal

import torch

from fastproto.bank import FeatureBank, as_bank
from fastproto.episodes import Episodes
from fastproto.heads import Head
from fastproto.methods import Transformer, make_method
from fastproto.protocol import EPISODES, SEED, Protocol, replayed_protocol, sampled_protocol
from fastproto.results import Result
from fastproto.scoring import score


def evaluate(
    features: Any,
    labels: Any = None,
    *,
    shots: int | Iterable[int] | None = None,
    ways: int | Literal["all"] | None = None,
    queries: int | None = None,
    episodes: int = EPISODES,
    seed: int = SEED,
    split: str | None = None,
    transform: Any = None,
    base: Any = None,
    head: str | Head = "prototype",
    device: str | torch.device | None = None,
    replay: Result | Episodes | None = None,
) -> Result:
    """Measure a classifier's accuracy at each number of labelled rows a class.

    Defaults are lowered to what the bank allows. A value that you give is met or refused.

    Args:
        features: [classes, rows, D]; [n, D] with `labels`; {label: rows}; a FeatureBank; or a path.
        labels: [n] integers or strings, in any order.
        shots: labelled rows a class, one count or several. The default is 1 to 10.
        ways: classes an episode, or "all". The default is 5.
        queries: test rows a class. The default is 15.
        episodes: how many to draw.
        seed: gives the same episodes on every device.
        split: "train", "val", "test" or "all". The default is "test" if the bank has a split.
        transform: a fitted transform, or one to fit on `base`, or a name such as "est+l2".
        base: other classes, in any form that `features` takes or as a (features, labels) pair.
            The default is the bank's own train classes, if it has a split.
        head: "prototype", "baseline", "baseline++", "ridge", "logistic", or one of `fp.heads`.
        device: where to compute. The default is where the features are.
        replay: an earlier result, or row numbers, whose episodes to use.
    """
    method = make_method(transform, head)
    bank, protocol = set_up(
        features, labels, device, replay, shots, ways, queries, episodes, seed, split
    )
    transformer = Transformer(bank, protocol.source, base)
    chain, note = transformer.fit(method.transform)
    return score(transformer.apply(chain), protocol, method, note)


def set_up(
    features: Any, labels: Any, device: Any, replay: Any, *asked: Any
) -> tuple[FeatureBank, Protocol]:
    """Return a call's bank and episodes. `asked` is shots, ways, queries, episodes, seed, split."""
    bank = as_bank(features, labels)
    if device is not None:
        bank = bank.to(device)
    if replay is None:
        return bank, sampled_protocol(bank, *asked)
    if not isinstance(replay, Result | Episodes):
        raise TypeError(f"replay must be a result or Episodes, not {type(replay).__name__}")
    earlier = replay.protocol if isinstance(replay, Result) else replay
    return bank, replayed_protocol(bank, earlier, *asked)

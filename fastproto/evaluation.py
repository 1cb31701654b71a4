"""The accuracy-by-shot curve of a bank of features."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import torch

from fastproto.arrays import as_table
from fastproto.bank import FeatureBank, as_bank
from fastproto.checks import require_memory
from fastproto.episodes import Episodes
from fastproto.kernels import backend_for
from fastproto.protocol import EPISODES, SEED, Protocol, replayed_protocol, sampled_protocol
from fastproto.ranks import my_runs, sum_over_ranks
from fastproto.results import Result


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
    device: str | torch.device | None = None,
    replay: Result | Episodes | None = None,
) -> Result:
    """Measure the prototype classifier's accuracy at each number of labelled rows a class.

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
        device: where to compute. The default is where the features are.
        replay: an earlier result, or row numbers, whose episodes to use.
    """
    bank = as_bank(features, labels)
    if device is not None:
        bank = bank.to(device)
    asked = (shots, ways, queries, episodes, seed, split)
    if replay is None:
        protocol = sampled_protocol(bank, *asked)
    elif isinstance(replay, Result | Episodes):
        earlier = replay.protocol if isinstance(replay, Result) else replay
        protocol = replayed_protocol(bank, earlier, *asked)
    else:
        raise TypeError(f"replay must be a result or Episodes, not {type(replay).__name__}")
    return _run(bank, protocol)


def _run(bank: FeatureBank, protocol: Protocol) -> Result:
    source, shots = protocol.source, tuple(sorted(protocol.shots))
    _check_room(bank, protocol)
    backend = backend_for(bank.device)
    step = backend.episodes_per_call(source.ways, shots, source.queries, bank.dim)
    correct = np.zeros((len(shots), source.count), np.int32)
    # Summing only at the end keeps the loss independent of `step`, and so of the thread count.
    loss = np.zeros(correct.shape)
    order = np.argsort(protocol.shots)
    for first, last in my_runs(source.count, step):
        scores = backend.score_episodes(bank.table, *source.fetch(first, last, bank.device), shots)
        correct[order, first:last], loss[order, first:last] = (x.cpu().numpy() for x in scores)
    sum_over_ranks(torch.from_numpy(correct), torch.from_numpy(loss))
    mean_loss = loss.mean(1) / (source.ways * source.queries)
    if not np.isfinite(mean_loss).all():
        as_table(bank.table.rows)  # names the rows, if they changed after the bank checked them
        raise ValueError(f"the features are too large for {bank.device} to square; rescale them")
    return Result(protocol, correct, mean_loss, f"{backend.name} on {bank.device}")


def _check_room(bank: FeatureBank, protocol: Protocol) -> None:
    source, shots = protocol.source, len(protocol.shots)
    results = source.count * (12 * shots + 8)
    require_memory(results, f"the results of {source.count:,} episodes", "ask for fewer episodes")
    if bank.device.type == "cpu":
        at_once = min(torch.get_num_threads(), source.count)
        prototypes = at_once * source.ways * (shots + 3) * (bank.dim + 128) * 4
        what = f"the prototypes of {source.ways:,} ways at {shots:,} shots"
        require_memory(results + prototypes, what, "ask for fewer ways, or fewer shots in one call")

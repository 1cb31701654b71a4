"""Running one method over a protocol's episodes."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.data.arrays import as_table
from fastproto.data.inputs import Banks
from fastproto.episodes.protocol import Protocol
from fastproto.episodes.sampled import random_key
from fastproto.episodes.source import EMPTY
from fastproto.heads.base import Draws
from fastproto.kernels import Workload, backend_for
from fastproto.kernels.linalg import float64_home, without_autocast
from fastproto.methods.method import Method
from fastproto.methods.scoring import fit_and_score
from fastproto.results.confusion import ConfusionTally
from fastproto.results.interval import InfluenceTally
from fastproto.results.result import Counts, Result
from fastproto.utils.checks import require_memory
from fastproto.utils.distributed import my_runs, sum_over_ranks
from fastproto.utils.progress import report_progress


class Extras(NamedTuple):
    """What is wanted beyond the counts and the loss. Both take each query's guess."""

    fresh_interval: bool = False
    by_class: bool = False

    @classmethod
    def checked(cls, interval: Any, by_class: Any = False) -> Self:
        if not isinstance(interval, str) or interval not in ("fresh", "episodes"):
            raise ValueError(f"interval must be 'fresh' or 'episodes', not {interval!r}")
        return cls(interval == "fresh", bool(by_class))


# From the first episode's number and the rows, to `Backend.score_episodes`' totals and guesses.
RunScorer = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor, Any]]


def score(
    banks: Banks, protocol: Protocol, method: Method, note: str | None, extras: Extras
) -> Result:
    """Score banks to which the method's `transform` has been applied."""
    source, shots = protocol.source, tuple(sorted(protocol.shots))
    banks = banks if method.is_fused else banks.to(float64_home(banks.support.device))
    device, order = banks.support.device, np.argsort(protocol.shots)
    step, score_run = (_fused if method.is_fused else _fitted)(banks, protocol, method, any(extras))
    correct = np.zeros((len(shots), source.count), np.int32)
    # Summing only at the end keeps the loss independent of `step`, and so of the thread count.
    loss = np.zeros(correct.shape)
    decisions = np.zeros(source.count, np.int64) if source.is_padded else None
    influence = InfluenceTally(protocol, device) if extras.fresh_interval else None
    confusion = ConfusionTally(protocol, device) if extras.by_class else None
    for first, last in my_runs(source.count, step):
        report_progress(f"scoring {method.name}", first, source.count)
        support, query = source.fetch(first, last, device)
        *sums, guesses = score_run(first, support, query)
        correct[order, first:last], loss[order, first:last] = (x.cpu().numpy() for x in sums)
        if decisions is not None:
            decisions[first:last] = (query != EMPTY).sum((1, 2)).cpu().numpy()
        if influence is not None:
            influence.add(first, guesses)
        if confusion is not None:
            confusion.add(support, query, guesses)
        del support, query, guesses  # so that the next run takes their memory
    sum_over_ranks(*(torch.from_numpy(x) for x in (correct, loss, decisions) if x is not None))
    out_of = source.ways * source.queries if decisions is None else decisions
    mean_loss = loss.mean(1) / out_of if decisions is None else (loss / decisions).mean(1)
    if not np.isfinite(mean_loss).all():
        for bank in filter(None, () if method.transform.steps else banks):
            as_table(bank.table.rows)  # names the rows, if they changed after they were checked
        raise ValueError(f"the method {method.name} overflowed on these features; rescale them")
    counts = Counts(correct, out_of, influence.finish() if influence else None)
    by_class = confusion.finish() if confusion else None
    backend = f"{backend_for(device).name} on {device}"
    return Result(protocol, counts, mean_loss, by_class, backend, method.name, note)


def _fused(banks: Banks, protocol: Protocol, method: Method, guess: bool) -> tuple[int, RunScorer]:
    """Return how many episodes to take at a time, and how to score them."""
    source, shots, device = protocol.source, tuple(sorted(protocol.shots)), banks.support.device
    at_once = min(torch.get_num_threads(), source.count) * source.ways
    each = (len(shots) + 3) * (banks.support.dim + 128) + 8 * source.queries * (
        1 + guess * len(shots)
    )
    _require_room(protocol, device, 4 * at_once * each)
    classes, pool_classes = (side.classes.on(device) for side in protocol.population)
    work = Workload(source.count, source.ways, shots, source.queries, guess, classes, pool_classes)
    plan = backend_for(device).plan(work, banks.support.dim)

    def score_run(first: int, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor, Any]:
        guesses = query.new_empty((*query.shape, len(shots)), dtype=torch.int32) if guess else None
        tables = banks.support.table, banks.query.table
        return *plan.score(*tables, support, query, shots, guesses), guesses

    return plan.step, score_run


def _fitted(banks: Banks, protocol: Protocol, method: Method, guess: bool) -> tuple[int, RunScorer]:
    source, dim, device = protocol.source, banks.support.dim, banks.support.device
    ways, supports = source.ways, source.ways * source.supports
    each = 8 * (
        6 * supports * (min(supports, dim) + ways) + 3 * ways * (dim + ways * source.queries)
    )
    step = max(1, min(source.count, (2**26 if device.type == "cpu" else 2**30) // each))
    _require_room(protocol, device, step * each + 24 * supports * dim)

    def score_run(first: int, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor, Any]:
        numbers = torch.arange(first, first + len(query), device=device)
        options = source.is_padded, method, Draws(random_key(protocol.seed or 0, 0, 0), numbers)
        with without_autocast(device):
            by_shot = [
                fit_and_score(banks, support[..., :k], query, *options)
                for k in sorted(protocol.shots)
            ]
        correct, loss, guesses = zip(*by_shot, strict=True)
        return torch.stack(correct), torch.stack(loss), torch.stack(guesses, 3) if guess else None

    return step, score_run


def _require_room(protocol: Protocol, device: torch.device, working: int) -> None:
    source = protocol.source
    results = source.count * (12 * len(protocol.shots) + 8)
    require_memory(results, f"the results of {source.count:,} episodes", "ask for fewer episodes")
    if device.type == "cpu":
        what = f"an episode of {source.ways:,} ways and {source.supports:,} shots"
        require_memory(results + working, what, "ask for fewer ways, or fewer shots")

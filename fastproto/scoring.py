"""Running one method over a protocol's episodes."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.arrays import as_table
from fastproto.checks import require_memory
from fastproto.confusion import ConfusionTally
from fastproto.episodes.protocol import Protocol
from fastproto.episodes.sampled import random_key
from fastproto.episodes.source import EMPTY
from fastproto.fitting import fit_and_score
from fastproto.heads.base import Draws
from fastproto.influence import InfluenceTally
from fastproto.inputs import Banks
from fastproto.kernels import backend_for
from fastproto.kernels.linalg import float64_home, without_autocast
from fastproto.methods import Method
from fastproto.progress import report_progress
from fastproto.ranks import my_runs, sum_over_ranks
from fastproto.results import Counts, Result


class Extras(NamedTuple):
    """What is wanted beyond the counts and the loss. Both take each query's guess."""

    fresh_interval: bool = False
    by_class: bool = False

    @classmethod
    def checked(cls, interval: Any, by_class: Any = False) -> Self:
        if not isinstance(interval, str) or interval not in ("fresh", "episodes"):
            raise ValueError(f"interval must be 'fresh' or 'episodes', not {interval!r}")
        return cls(interval == "fresh", bool(by_class))


def score(
    banks: Banks, protocol: Protocol, method: Method, note: str | None, extras: Extras
) -> Result:
    """Score banks to which the method's `transform` has been applied."""
    source, shots = protocol.source, tuple(sorted(protocol.shots))
    banks = banks if method.is_fused else banks.to(float64_home(banks.support.device))
    device, order = banks.support.device, np.argsort(protocol.shots)
    step = _episodes_per_call(banks, protocol, method.is_fused, any(extras))
    correct = np.zeros((len(shots), source.count), np.int32)
    # Summing only at the end keeps the loss independent of `step`, and so of the thread count.
    loss = np.zeros(correct.shape)
    decisions = np.zeros(source.count, np.int64) if source.is_padded else None
    influence = InfluenceTally(protocol, device) if extras.fresh_interval else None
    confusion = ConfusionTally(protocol, device) if extras.by_class else None
    for first, last in my_runs(source.count, step):
        report_progress(f"scoring {method.name}", first, source.count)
        support, query = source.fetch(first, last, device)
        *sums, guesses = _score_run(banks, protocol, method, first, support, query, any(extras))
        correct[order, first:last], loss[order, first:last] = (x.cpu().numpy() for x in sums)
        if decisions is not None:
            decisions[first:last] = (query != EMPTY).sum((1, 2)).cpu().numpy()
        if influence is not None:
            influence.add(first, guesses)
        if confusion is not None:
            confusion.add(support, query, guesses)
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


def _score_run(
    banks: Banks,
    protocol: Protocol,
    method: Method,
    first: int,
    support: Tensor,
    query: Tensor,
    guess: bool,
) -> tuple[Tensor, Tensor, Any]:
    """Return what `Backend.score_episodes` does, and the guesses if they are wanted."""
    shots, device = tuple(sorted(protocol.shots)), query.device
    if method.is_fused:
        guesses = query.new_empty((*query.shape, len(shots)), dtype=torch.int32) if guess else None
        tables = banks.support.table, banks.query.table
        return *backend_for(device).score_episodes(*tables, support, query, shots, guesses), guesses
    numbers = torch.arange(first, first + len(query), device=device)
    draws, is_padded = (
        Draws(random_key(protocol.seed or 0, 0, 0), numbers),
        protocol.source.is_padded,
    )
    with without_autocast(device):
        each = [
            fit_and_score(banks, support[..., :k], query, is_padded, method, draws) for k in shots
        ]
    correct, loss, guessed = zip(*each, strict=True)
    return torch.stack(correct), torch.stack(loss), torch.stack(guessed, 3) if guess else None


def _episodes_per_call(banks: Banks, protocol: Protocol, is_fused: bool, guess: bool) -> int:
    """Return how many episodes to take at a time, once it is known that memory holds them."""
    source, shots = protocol.source, tuple(sorted(protocol.shots))
    results = source.count * (12 * len(shots) + 8)
    require_memory(results, f"the results of {source.count:,} episodes", "ask for fewer episodes")
    ways, dim, device = source.ways, banks.support.dim, banks.support.device
    on_cpu, guesses = device.type == "cpu", guess * ways * source.queries * len(shots)
    if is_fused:
        step = backend_for(device).episodes_per_call(ways, shots, source.queries, dim)
        at_once = min(torch.get_num_threads(), source.count)
        step = min(
            step, max(at_once, (2**20 if on_cpu else 2**24) // (guesses or 1)) if guess else step
        )
        size = 4 * at_once * (ways * (len(shots) + 3) * (dim + 128) + 6 * guesses)
    else:
        supports = ways * source.supports
        each = 8 * (
            6 * supports * (min(supports, dim) + ways) + 3 * ways * (dim + ways * source.queries)
        )
        step = max(1, (2**26 if on_cpu else 2**30) // each)
        size = step * each + 24 * supports * dim
    if on_cpu:
        what = f"an episode of {ways:,} ways and {source.supports:,} shots"
        require_memory(results + size, what, "ask for fewer ways, or fewer shots")
    return step

"""Running one method over a protocol's episodes."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fastproto.arrays import as_table
from fastproto.bank import FeatureBank
from fastproto.checks import require_memory
from fastproto.episodes import random_key
from fastproto.heads.base import Draws
from fastproto.kernels import Table, backend_for
from fastproto.kernels.linalg import float64_home, without_autocast
from fastproto.methods import Method
from fastproto.progress import report_progress
from fastproto.protocol import Protocol
from fastproto.ranks import my_runs, sum_over_ranks
from fastproto.results import Result
from fastproto.span import EpisodeRows
from fastproto.transforms import L2


def score(bank: FeatureBank, protocol: Protocol, method: Method, note: str | None) -> Result:
    """Score a bank to which the method's `transform` has been applied."""
    source, shots = protocol.source, tuple(sorted(protocol.shots))
    is_fused = method.projection is None and method.head is None
    bank = bank if is_fused else bank.to(float64_home(bank.device))
    backend = backend_for(bank.device)
    step = _episodes_per_call(bank, protocol, is_fused)
    correct = np.zeros((len(shots), source.count), np.int32)
    # Summing only at the end keeps the loss independent of `step`, and so of the thread count.
    loss = np.zeros(correct.shape)
    order = np.argsort(protocol.shots)
    for first, last in my_runs(source.count, step):
        report_progress(f"scoring {method.name}", first, source.count)
        support, query = source.fetch(first, last, bank.device)
        if is_fused:
            scores = backend.score_episodes(bank.table, support, query, shots)
        else:
            draws = Draws(random_key(protocol.seed or 0, 0, 0), first)
            with without_autocast(bank.device):
                each = [_fit_and_score(bank, support[..., :k], query, method, draws) for k in shots]
            scores = torch.stack([x for x, _ in each]), torch.stack([x for _, x in each])
        correct[order, first:last], loss[order, first:last] = (x.cpu().numpy() for x in scores)
    sum_over_ranks(torch.from_numpy(correct), torch.from_numpy(loss))
    mean_loss = loss.mean(1) / (source.ways * source.queries)
    if not np.isfinite(mean_loss).all():
        if not method.transform.steps:
            as_table(bank.table.rows)  # names the rows, if they changed after they were checked
        raise ValueError(f"the method {method.name} overflowed on these features; rescale them")
    return Result(
        protocol, correct, mean_loss, f"{backend.name} on {bank.device}", method.name, note
    )


def _fit_and_score(
    bank: FeatureBank, support_rows: Tensor, query_rows: Tensor, method: Method, draws: Draws
) -> tuple[Tensor, Tensor]:
    """Return each episode's correct queries and summed loss, at one shot."""
    episodes, ways, k = support_rows.shape
    support, query = (
        EpisodeRows(bank.table.rows, rows.flatten(1).contiguous())
        for rows in (support_rows, query_rows)
    )
    if method.projection is not None:
        directions = method.projection.directions(support, ways)
        rows = torch.cat([support.project(directions), query.project(directions)], 1)
        both = EpisodeRows.holding(L2()(rows) if method.then_l2 else rows)
        parts = both.numbers.tensor_split([ways * k], 1)
        support, query = (both._replace(numbers=part.contiguous()) for part in parts)
    if method.head is None:
        backend = backend_for(bank.device)
        table = Table(support.table, backend.peak_magnitude(support.table))
        numbers = (rows.numbers.view(episodes, ways, -1) for rows in (support, query))
        correct, loss = backend.score_episodes(table, next(numbers), next(numbers), (k,))
        return correct[0], loss[0]
    logits = method.head.logits(support, query, ways, draws).mT.contiguous()
    labels = torch.arange(logits.shape[2], device=logits.device) // query_rows.shape[2]
    losses = cross_entropy(logits, labels.expand(episodes, -1), reduction="none")
    return (logits.max(1).indices == labels).sum(1), losses.sum(1)


def _episodes_per_call(bank: FeatureBank, protocol: Protocol, is_fused: bool) -> int:
    """Return how many episodes to take at a time, once it is known that memory holds them."""
    source, shots = protocol.source, tuple(sorted(protocol.shots))
    results = source.count * (12 * len(shots) + 8)
    require_memory(results, f"the results of {source.count:,} episodes", "ask for fewer episodes")
    ways, on_cpu = source.ways, bank.device.type == "cpu"
    if is_fused:
        step = backend_for(bank.device).episodes_per_call(ways, shots, source.queries, bank.dim)
        at_once = min(torch.get_num_threads(), source.count)
        size = 4 * at_once * ways * (len(shots) + 3) * (bank.dim + 128)
    else:
        supports = ways * source.supports
        each = 8 * (
            6 * supports * (min(supports, bank.dim) + ways)
            + 3 * ways * (bank.dim + ways * source.queries)
        )
        step = max(1, (2**26 if on_cpu else 2**30) // each)
        size = step * each + 24 * supports * bank.dim
    if on_cpu:
        what = f"an episode of {ways:,} ways and {source.supports:,} shots"
        require_memory(results + size, what, "ask for fewer ways, or fewer shots")
    return step

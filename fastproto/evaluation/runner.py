"""Running one method over a protocol's episodes."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch

from fastproto.data.arrays import as_table
from fastproto.data.inputs import Banks
from fastproto.episodes.batch import EpisodeBatch
from fastproto.episodes.protocol import Protocol
from fastproto.episodes.source import EMPTY
from fastproto.kernels import Workload
from fastproto.kernels.linalg import float64_home
from fastproto.methods.method import Method
from fastproto.methods.scorer import make_scorer
from fastproto.results.confusion import ConfusionTally
from fastproto.results.interval import InfluenceTally
from fastproto.results.result import Counts, Result
from fastproto.utils.checks import require_memory
from fastproto.utils.distributed import my_runs, sum_over_ranks
from fastproto.utils.progress import report_progress


class Extras(NamedTuple):
    """What is wanted beyond the counts and the loss. Both take each query's predict."""

    fresh_interval: bool = False
    by_class: bool = False

    @classmethod
    def checked(cls, interval: Any, by_class: Any = False) -> Self:
        if not isinstance(interval, str) or interval not in ("fresh", "episodes"):
            raise ValueError(f"interval must be 'fresh' or 'episodes', not {interval!r}")
        return cls(interval == "fresh", bool(by_class))


class Runner(NamedTuple):
    protocol: Protocol
    extras: Extras

    def score(
        self,
        banks: Banks,
        method: Method,
        note: str | None = None,
        class_embeddings: torch.Tensor | None = None,
    ) -> Result:
        return score(banks, self.protocol, method, note, self.extras)


def score(
    banks: Banks, protocol: Protocol, method: Method, note: str | None, extras: Extras
) -> Result:
    """Score banks to which the method's `transform` has been applied."""
    source, shots = protocol.source, tuple(sorted(protocol.shots))
    banks = banks if method.is_fused else banks.to(float64_home(banks.support.device))
    device, order = banks.support.device, np.argsort(protocol.shots)
    classes, pool_classes = (side.classes.on(device) for side in protocol.population)
    sizes = source.count, source.ways, shots, source.queries
    work = Workload(*sizes, any(extras), classes, pool_classes, source.is_padded)
    scorer = make_scorer(method, banks, work, protocol.seed or 0)
    _require_room(protocol, device, scorer.working_bytes)
    correct = np.zeros((len(shots), source.count), np.int32)
    # Summing only at the end keeps the loss independent of `step`, and so of the thread count.
    loss = np.zeros(correct.shape)
    decisions = np.zeros(source.count, np.int64) if source.is_padded else None
    influence = InfluenceTally(protocol, device) if extras.fresh_interval else None
    confusion = ConfusionTally(protocol, device) if extras.by_class else None
    for first, last in my_runs(source.count, scorer.step):
        report_progress(f"scoring {method.name}", first, source.count)
        support, query = source.fetch(first, last, device)
        batch = EpisodeBatch(torch.arange(first, last, device=device), support, query)
        *sums, predictions, _ = scorer.score(batch)
        correct[order, first:last], loss[order, first:last] = (x.cpu().numpy() for x in sums)
        if decisions is not None:
            decisions[first:last] = (query != EMPTY).sum((1, 2)).cpu().numpy()
        if influence is not None and predictions is not None:
            influence.add(first, predictions)
        if confusion is not None and predictions is not None:
            confusion.add(support, query, predictions)
        del batch, support, query, predictions  # so that the next run takes their memory
    sum_over_ranks(*(torch.from_numpy(x) for x in (correct, loss, decisions) if x is not None))
    out_of = source.ways * source.queries if decisions is None else decisions
    mean_loss = loss.mean(1) / out_of if decisions is None else (loss / decisions).mean(1)
    if np.isnan(mean_loss).any():
        for bank in filter(None, () if method.transform.steps else banks):
            as_table(bank.table.rows)  # names the rows, if they changed after they were checked
        raise ValueError(f"the method {method.name} overflowed on these features; rescale them")
    counts = Counts(correct, out_of, influence.finish() if influence else None)
    by_class = confusion.finish() if confusion else None
    backend = f"{scorer.backend} on {device}"
    return Result(protocol, counts, mean_loss, by_class, backend, method.name, note)


def _require_room(protocol: Protocol, device: torch.device, working: int) -> None:
    source = protocol.source
    results = source.count * (12 * len(protocol.shots) + 8)
    require_memory(results, f"the results of {source.count:,} episodes", "ask for fewer episodes")
    if device.type == "cpu":
        what = f"an episode of {source.ways:,} ways and {source.supports:,} shots"
        require_memory(results + working, what, "ask for fewer ways, or fewer shots")

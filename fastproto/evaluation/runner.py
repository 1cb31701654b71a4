"""Running methods over a protocol's episodes."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.data.arrays import as_table
from fastproto.data.inputs import Banks
from fastproto.episodes.batch import EpisodeBatch, Scores
from fastproto.episodes.protocol import Protocol
from fastproto.episodes.source import CPU, EMPTY, Part
from fastproto.kernels import Workload
from fastproto.kernels.linalg import float64_home
from fastproto.methods.method import Method
from fastproto.methods.scorer import Scorer, make_scorer
from fastproto.results.auroc import episode_aurocs
from fastproto.results.confusion_tally import ConfusionTally
from fastproto.results.interval_tally import IntervalTally
from fastproto.results.result import Counts, Result
from fastproto.utils.checks import require_memory
from fastproto.utils.distributed import rank_chunks, sum_over_ranks
from fastproto.utils.memory import chunk_length
from fastproto.utils.progress import progress_if_slow, report_progress


class Extras(NamedTuple):
    """What is wanted beyond the counts and the loss. Both take each query's prediction."""

    fresh_interval: bool = False
    by_class: bool = False

    @classmethod
    def checked(cls, interval: Any, by_class: Any = False) -> Self:
        if not isinstance(interval, str) or interval not in ("fresh", "episodes"):
            raise ValueError(f"interval must be 'fresh' or 'episodes', not {interval!r}")
        return cls(interval == "fresh", bool(by_class))


class Runner:
    """Scores any number of methods on one protocol. They share its sampling and its interval."""

    def __init__(self, protocol: Protocol, extras: Extras) -> None:
        self._protocol, self._extras, count = protocol, extras, protocol.source.count
        self._result_bytes = count * (20 * len(protocol.shots) + 16)
        what = f"the results of {count:,} episodes"
        require_memory(self._result_bytes, what, "ask for fewer episodes")
        self._parts: list[Part] = []
        self._interval: IntervalTally | None = None
        # A plain call reads its episodes once, which is faster a chunk at a time.
        self._keeps = False
        self._kept: dict[tuple[int, torch.device], EpisodeBatch] = {}

    @progress_if_slow()
    def score(
        self,
        banks: Banks,
        method: Method,
        note: str | None = None,
        class_embeddings: Tensor | None = None,
    ) -> Result:
        """Score banks, and any class embeddings, after the method's `transform`."""
        protocol = self._protocol
        if 0 in protocol.shots and class_embeddings is None:
            raise ValueError("shots must be at least 1, unless class_embeddings= is given")
        banks = banks if method.is_fused else banks.to(float64_home(banks.support.device))
        device = banks.support.device
        self._prepare(device)
        totals, done, routes = _Totals(protocol, self._parts), 0, set()
        hits = self._interval.new_hits() if self._interval else None
        confusion = ConfusionTally(protocol, device) if self._extras.by_class else None
        for place, part in enumerate(self._parts):
            # In a part whose ways have few supports, several shots may come to the same.
            slots = [min(k, part.supports) for k in sorted(protocol.slots)]
            shots = tuple(dict.fromkeys(slots))
            scorer = self._scorer(banks, method, part, shots, class_embeddings)
            routes.add(scorer.backend)
            for first, batch in self._batches(place, scorer.step, device):
                report_progress(f"scoring {method.name}", done + first, protocol.source.count)
                scores = scorer.score(batch)
                if len(shots) < len(slots):
                    scores = _at_shots(scores, np.searchsorted(shots, slots).tolist())
                totals.add(part.take(first, first + len(batch.episodes)), batch, scores)
                if self._interval and hits is not None and scores.predictions is not None:
                    self._interval.add(hits, place, first, scores.predictions)
                if confusion and scores.predictions is not None:
                    confusion.add(batch, scores.predictions)
                del batch, scores  # so that the next chunk takes their memory
            done += len(part.numbers)
        counts, loss = totals.finish()
        if np.isnan(loss).any():
            for bank in filter(None, () if method.transform.steps else banks):
                as_table(bank.table.rows)  # names the rows, if they changed after they were checked
            raise ValueError(f"the method {method.name} overflowed on these features; rescale them")
        if self._interval and hits is not None:
            counts = counts._replace(influence=self._interval.influence(hits, method.transductive))
        by_class = confusion.finish() if confusion else None
        backend = f"{' and '.join(sorted(routes))} on {device}"
        return Result(
            protocol, counts, loss, by_class, backend, method.name, note, method.transductive
        )

    def _prepare(self, device: torch.device) -> None:
        source, is_first = self._protocol.source, not self._parts
        if is_first:
            self._parts = source.parts(0, source.count, may_pack=device == CPU)
        size = sum(8 * len(part.numbers) * part.slots for part in self._parts)
        is_reread = not is_first or (self._extras.fresh_interval and device == CPU)
        self._keeps = is_reread and size <= chunk_length(1, device)
        if is_first and self._extras.fresh_interval:
            on_host = functools.partial(self._fetch, device=CPU)
            self._interval = IntervalTally(self._protocol, self._parts, on_host)

    def _scorer(
        self, banks: Banks, method: Method, part: Part, shots: tuple[int, ...], names: Tensor | None
    ) -> Scorer:
        protocol, device = self._protocol, banks.support.device
        classes, pool_classes = (side.classes.on(device) for side in protocol.population)
        work = Workload(
            len(part.numbers),
            part.ways,
            shots,
            part.queries,
            any(self._extras),
            classes,
            pool_classes,
            is_padded=part.is_padded,
            outliers=part.outliers,
            is_packed=part.is_packed,
            mean_queries=(part.total_queries or 0) / part.ways,
        )
        scorer = make_scorer(method, banks, work, protocol.seed or 0, names)
        if device == CPU:
            what = f"an episode of {part.ways:,} ways and {part.supports:,} shots"
            size = self._result_bytes + scorer.working_bytes
            require_memory(size, what, "ask for fewer ways, or fewer shots")
        return scorer

    def _batches(
        self, part: int, step: int, device: torch.device
    ) -> Iterator[tuple[int, EpisodeBatch]]:
        for first, last in rank_chunks(len(self._parts[part].numbers), step):
            yield first, self._fetch(part, first, last, device)

    def _fetch(self, part: int, first: int, last: int, device: torch.device) -> EpisodeBatch:
        source = self._protocol.source
        if not self._keeps:
            return source.fetch(self._parts[part].take(first, last), device)
        if (part, device) not in self._kept:
            self._kept[part, device] = source.fetch(self._parts[part], device)
        return self._kept[part, device].part(slice(first, last))


def _at_shots(scores: Scores, places: list[int]) -> Scores:
    by_query = (None if x is None else x[..., places] for x in scores[2:])
    return Scores(scores.correct[places], scores.loss[places], *by_query)


class _Totals:
    """Each episode's figures [shots, episodes], with the shots in ascending order.

    Summing only at the end keeps the loss independent of the chunks, and so of the thread count.
    """

    def __init__(self, protocol: Protocol, parts: list[Part]) -> None:
        shape = len(protocol.shots), protocol.source.count
        self._asked_order = protocol.asked_order
        self._correct, self._loss = np.zeros(shape, np.int32), np.zeros(shape)
        self._auroc = np.zeros(shape) if protocol.source.outliers else None
        self._queries: int | np.ndarray = np.zeros(shape[1], np.int64)
        if len(parts) == 1 and parts[0].total_queries is not None:
            self._queries = parts[0].total_queries

    def add(self, part: Part, batch: EpisodeBatch, scores: Scores) -> None:
        first, last = part.numbers[0], part.numbers[-1] + 1
        at = slice(first, last) if last - first == len(part.numbers) else part.numbers
        self._correct[:, at], self._loss[:, at] = (x.cpu().numpy() for x in scores[:2])
        if self._auroc is not None and scores.novelty is not None:
            self._auroc[:, at] = episode_aurocs(batch, scores.novelty)
        if isinstance(self._queries, np.ndarray):
            total = part.total_queries or (batch.query != EMPTY).sum((1, 2)).cpu().numpy()
            self._queries[at] = total

    def finish(self) -> tuple[Counts, np.ndarray]:
        """Return the counts and the mean loss, with the shots in the order asked."""
        arrays = self._correct, self._loss, self._auroc, self._queries
        sum_over_ranks(*(torch.from_numpy(x) for x in arrays if isinstance(x, np.ndarray)))
        self._loss /= self._queries
        order = self._asked_order
        auroc = None if self._auroc is None else self._auroc[order]
        return Counts(self._correct[order], self._queries, None, auroc), self._loss.mean(1)[order]

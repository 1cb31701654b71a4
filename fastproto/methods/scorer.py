"""Choosing how a method scores chunks of episodes: by one fused kernel, or through its head."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastproto.data.inputs import Banks
from fastproto.episodes.batch import EpisodeBatch, Scores
from fastproto.episodes.sampled import random_key
from fastproto.episodes.source import EMPTY
from fastproto.heads import ClassPrior
from fastproto.kernels import ClassTensors, Plan, Workload, backend_for
from fastproto.kernels.linalg import without_autocast
from fastproto.methods.method import Method
from fastproto.methods.sweep import Names, Sweep
from fastproto.utils.memory import chunk_length


class Scorer(NamedTuple):
    score: Callable[[EpisodeBatch], Scores]  # for any number of episodes, of the workload's ways
    step: int  # episodes to give it at a time
    working_bytes: int  # that it needs for so many
    backend: str  # the route that it takes, for the result to name


def make_scorer(
    method: Method, banks: Banks, work: Workload, seed: int, class_embeddings: Tensor | None = None
) -> Scorer:
    """Return the fastest scorer for banks that have been through the method's `transform`.

    `class_embeddings` [classes, D] are in the order of `work.classes`.
    """
    backend, dim, head, names = (
        backend_for(banks.support.device),
        banks.support.dim,
        method.head,
        None,
    )
    plan = None
    if class_embeddings is not None:
        names = Names(
            class_embeddings.to(banks.support.device),
            _class_of_rows(work.classes, len(banks.support.table.rows)),
        )
        head = ClassPrior(head)
    elif method.is_fused and not work.outliers:
        plan = backend.plan(work, dim)
    elif steps := head.kernel_steps(work.ways, work.shots, dim):
        plan = backend.plan_method(steps, work, dim)
    sweep = Sweep(head, method.head.is_built_in, banks, work, random_key(seed, 0, 0), names)
    if plan is not None and (plan.gives_novelty or not work.outliers):
        at_once = min(torch.get_num_threads(), work.episodes) * work.ways
        shots = len(work.shots)
        each = (shots + 3) * (dim + 128) + 8 * work.queries * (1 + work.predict * shots)
        score = functools.partial(_by_kernel, plan, banks, work)
        if work.outliers or not method.is_fused:
            score = functools.partial(_with_declined, score, sweep)
        return Scorer(score, plan.step, 4 * at_once * each, plan.route or backend.name)
    supports = min(work.ways * work.shots[-1], len(banks.support.table.rows))
    queries = min(work.ways * work.queries + work.outliers, len(banks.query.table.rows))
    step = chunk_length(sweep.episode_bytes(supports, queries), banks.support.device)
    # An inductive head's queries are chunked, so only a transductive one must hold them all.
    least = sweep.episode_bytes(supports, queries * head.transductive)
    route = f"torch with {backend.name}"
    return Scorer(functools.partial(_by_head, sweep), min(step, work.episodes), least, route)


def _with_declined(
    by_kernel: Callable[[EpisodeBatch], Scores], sweep: Sweep, batch: EpisodeBatch
) -> Scores:
    """A kernel gives a loss of NaN where it cannot vouch for a shot, which the head then scores."""
    scores = by_kernel(batch)
    declined = scores.loss.isnan()
    if len(episodes := declined.any(0).nonzero()[:, 0]):
        redone, cells = _by_head(sweep, batch.part(episodes)), declined[:, episodes]
        for whole, part in zip(scores[:2], redone[:2], strict=True):
            whole[:, episodes] = part.to(whole.dtype).where(cells, whole[:, episodes])
        for every, some in zip(scores[2:], redone[2:], strict=True):
            if every is not None and some is not None:
                by_episode = cells.T.reshape(len(episodes), *[1] * (some.ndim - 2), -1)
                every[episodes] = some.where(by_episode, every[episodes])
    return scores


def _by_kernel(plan: Plan, banks: Banks, work: Workload, batch: EpisodeBatch) -> Scores:
    shots = work.shots
    predictions = batch.new_predictions(len(shots)) if work.predict else None
    arguments = banks.support.table, banks.query.table, batch.support, batch.query, shots
    score = plan.score if batch.truth is None else functools.partial(plan.score, truth=batch.truth)
    if batch.outliers is None:
        return Scores(*score(*arguments, predictions), predictions)
    slots = batch.query[0].numel() + batch.outliers.shape[1]
    novelty = batch.query.new_zeros((len(batch.query), slots, len(shots)), dtype=torch.float64)
    return Scores(*score(*arguments, predictions, batch.outliers, novelty), predictions, novelty)


def _by_head(sweep: Sweep, batch: EpisodeBatch) -> Scores:
    supports, queries = batch.support[0].numel(), batch.query[0].numel()
    if sweep.is_padded:
        supports, queries = (
            int((x != EMPTY).sum((1, 2)).max()) for x in batch[1:3] if x is not None
        )
    queries += 0 if batch.outliers is None else batch.outliers.shape[1]
    step = chunk_length(sweep.episode_bytes(supports, queries), batch.query.device)
    with without_autocast(batch.query.device):
        parts = [
            sweep(batch.part(slice(first, first + step)))
            for first in range(0, len(batch.query), step)
        ]
    return Scores.joined(parts)


def _class_of_rows(classes: ClassTensors, rows: int) -> Tensor:
    members, starts, sizes = classes
    labels = torch.repeat_interleave(sizes)
    places = (
        torch.arange(len(labels), device=labels.device) + (starts - sizes.cumsum(0) + sizes)[labels]
    )
    return labels.new_zeros(rows).scatter_(
        0, places if members is None else members[places], labels
    )

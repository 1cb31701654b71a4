"""Choosing how a method scores chunks of episodes."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from fastproto.data.inputs import Banks
from fastproto.episodes.batch import EpisodeBatch, Scores
from fastproto.episodes.sampled import random_key
from fastproto.heads.base import Draws
from fastproto.kernels import Workload, backend_for
from fastproto.kernels.linalg import without_autocast
from fastproto.methods.method import Method
from fastproto.methods.scoring import fit_and_score


class Scorer(NamedTuple):
    score: Callable[[EpisodeBatch], Scores]  # for any number of episodes, of the workload's ways
    step: int  # episodes to give it at a time
    working_bytes: int  # that it needs for so many
    backend: str  # the route that it takes, for the result to name


def make_scorer(method: Method, banks: Banks, work: Workload, seed: int) -> Scorer:
    """`banks` have been through the method's `transform`."""
    device, dim = banks.support.device, banks.support.dim
    backend, ways, shots = backend_for(device), work.ways, work.shots
    if method.is_fused:
        at_once = min(torch.get_num_threads(), work.episodes) * ways
        each = (len(shots) + 3) * (dim + 128) + 8 * work.queries * (1 + work.predict * len(shots))
        plan = backend.plan(work, dim)

        def score_fused(batch: EpisodeBatch) -> Scores:
            shape = (*batch.query.shape, len(shots))
            predictions = batch.query.new_empty(shape, dtype=torch.int32) if work.predict else None
            tables = banks.support.table, banks.query.table
            totals = plan.score(*tables, batch.support, batch.query, shots, predictions)
            return Scores(*totals, predictions)

        return Scorer(score_fused, plan.step, 4 * at_once * each, backend.name)
    supports = ways * shots[-1]
    each = 8 * (6 * supports * (min(supports, dim) + ways) + 3 * ways * (dim + ways * work.queries))
    step = max(1, min(work.episodes, (2**26 if device.type == "cpu" else 2**30) // each))

    def score_fitted(batch: EpisodeBatch) -> Scores:
        options = work.is_padded, method, Draws(random_key(seed, 0, 0), batch.episodes)
        with without_autocast(device):
            by_shot = [
                fit_and_score(banks, batch.support[..., :k], batch.query, *options) for k in shots
            ]
        correct, loss, predictions = zip(*by_shot, strict=True)
        return Scores(torch.stack(correct), torch.stack(loss), torch.stack(predictions, 3))

    return Scorer(score_fitted, step, step * each + 24 * supports * dim, backend.name)

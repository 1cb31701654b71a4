"""Every op in plain torch: the kernels' specification, and the path for devices without kernels."""

import functools
import math

import torch
from torch import Tensor

from fastproto.kernels import reference_descent, reference_loss, reference_regression
from fastproto.kernels.batch import Batch
from fastproto.kernels.linalg import Algebra
from fastproto.kernels.operands import (
    CentredSums,
    Centres,
    ClassTensors,
    Gradients,
    LinearHeads,
    Plan,
    Step,
    Table,
    Workload,
)
from fastproto.kernels.reference_descent import Descent
from fastproto.kernels.splitmix import high_bits, random_word, shuffle
from fastproto.utils.memory import chunk_length


class Backend:
    """The reference back end. The others override its ops with kernels."""

    name = "torch reference"

    def peak_magnitude(self, rows: Tensor) -> float:
        """Return the largest magnitude in `rows`, which is not finite if any element is not."""
        return torch.linalg.vector_norm(rows, math.inf).item()

    def plan(self, work: Workload, dim: int) -> Plan:
        """Return how to score a workload: in steps that bound memory and the wait for Ctrl-C."""
        _, ways, shots, queries, *_ = work
        each = ways * ((shots[-1] + queries) * dim + ways * queries)
        return Plan(self.score_episodes, chunk_length(8 * each, work.classes.sizes.device))

    def plan_method(self, steps: tuple[Step, ...], work: Workload, dim: int) -> Plan | None:
        """Return one kernel for per-episode transforms and a head, or None if there is none.

        Its `score` is called as `score_episodes` is. The steps' torch code is its specification.
        A loss of NaN declines that shot of that episode, and leaves it to the torch code.
        """
        return None

    def sample_episodes(
        self,
        classes: ClassTensors,
        key: int,
        first: int,
        support: Tensor,
        query: Tensor,
        stream: int = 0,
    ) -> None:
        """Fill `support` [episodes, ways, shots] and `query` [episodes, ways, queries] with rows.

        Episode e depends on `key` and `first + e` alone. Its word 0 shuffles the classes, and its
        word 1 + w the rows of way w. Queries are drawn first, so more shots only add supports.
        Another `stream` picks the same classes, and shuffles their rows with the next `ways` words.
        """
        episodes, ways, queries = query.shape
        numbers = torch.arange(first, first + episodes, device=query.device)[:, None]
        words = torch.arange(ways + 1, device=query.device)
        words[1:] += stream * ways
        keys = random_word(random_word(key, numbers), words)
        chosen = shuffle(keys[:, :1], len(classes.sizes), ways)
        picks = shuffle(keys[:, 1:, None], classes.sizes[chosen, None], queries + support.shape[2])
        rows = classes.starts[chosen, None] + picks
        if classes.members is not None:
            rows = classes.members[rows]
        query.copy_(rows[..., :queries])
        support.copy_(rows[..., queries:])

    def renumber(
        self, labels: Tensor, query_labels: Tensor | None
    ) -> tuple[Tensor, Tensor | None, int]:
        return reference_loss.renumber(labels, query_labels)

    def add_class_sums(self, rows: Tensor, classes: Tensor, sums: Tensor) -> None:
        """Add each row to its class's row of the contiguous float64 `sums`."""
        sums.index_add_(0, classes, rows.double())

    def add_scatter(
        self, algebra: Algebra, rows: Tensor, classes: Tensor, about: Centres, total: Tensor
    ) -> None:
        """Add e^T e to at least the lower triangle of the float64 `total`, for residuals e."""
        with algebra.working(len(total)):
            places, sums = algebra.array(classes), algebra.array(total)
            residuals = algebra.array(about.rows)[places]
            residuals -= algebra.array(rows if rows.itemsize > 2 else rows.float())
            if about.scales is not None:
                residuals *= algebra.array(about.scales)[places][:, None]
            sums += residuals.T @ residuals

    def centred_sums(self, rows: Tensor, labels: Tensor, ways: int) -> CentredSums:
        """`rows` [E, S, D] may be of any floating type, and `labels` is [E, S]."""
        centre = rows.mean(1, keepdim=True, dtype=torch.float64)
        centred = rows - centre
        sums = centred.new_zeros(len(rows), ways, rows.shape[2])
        sums.scatter_add_(1, labels[..., None].expand_as(rows), centred)
        return CentredSums(centre, sums, centred.mT @ centred)

    def hash_rows(self, rows: Tensor) -> Tensor:
        """Return an int64 hash of each row's values as float32. Saved transforms hold these."""
        return random_word(0, self._weigh_bits(rows, _multipliers(rows.shape[1], rows.device)))

    def _weigh_bits(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        bits = rows.float().contiguous().view(torch.int32).long()
        return bits.bitwise_and_(2**32 - 1).mul_(multipliers).sum(1)

    def multiply_supports(self, rows: Tensor, directions: Tensor | None) -> Tensor:
        """Return the float64 products [E, S, c] of `rows` [E, S, D], of any floating type, with
        `directions` [E, c, D], or else with themselves.
        """
        rows = rows.double()
        return rows @ (rows if directions is None else directions).mT

    def mix_supports(self, rows: Tensor, mixes: Tensor) -> Tensor:
        """Return the float64 `mixes` [E, c, S] times those rows."""
        return mixes @ rows.double()

    def episode_products(
        self, table: Tensor, pool: Tensor, support: Tensor, query: Tensor, centred: bool
    ) -> tuple[Tensor, Tensor]:
        """Return float64 products [E, S, S + Q] of the supports with the supports and then the
        queries, and the queries' squared lengths [E, Q].

        `support` [E, S] indexes `table`, and `query` [E, Q] `pool`; both are contiguous int64 with
        no empty slot, and Q may be 0. With `centred`, rows are less the episode's first support.
        """
        rows = torch.cat(
            [torch.embedding(table, support), torch.embedding(pool, query)], 1
        ).double()
        rows = rows - rows[:, :1] if centred else rows
        count = support.shape[1]
        return rows[:, :count] @ rows.mT, rows[:, count:].square().sum(2)

    def train_heads(
        self, features: Tensor, labels: Tensor, weights: Tensor, order: Tensor, descent: Descent
    ) -> None:
        reference_descent.train_heads(features, labels, weights, order, descent)

    def solve_softmax(
        self, rows: Tensor, labels: Tensor, penalty: float, start: Tensor
    ) -> tuple[Tensor, bool]:
        return reference_regression.solve(rows, labels, penalty, start)

    def score_linear(
        self,
        pool: Tensor,
        query: Tensor,
        heads: LinearHeads,
        predictions: Tensor | None = None,
        truth: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`score_episodes`, for linear heads."""
        weight, bias, centre, length_offset = heads
        (episodes, shots, ways, dim), indices = weight.shape, query.flatten(1)
        labels = _labels(query, truth)
        correct, loss = indices.new_zeros(episodes, shots), bias.new_zeros(episodes, shots)
        step = chunk_length(8 * episodes * (2 * dim + 3 * shots * ways), query.device)
        for first in range(0, labels.shape[1], step):
            part = slice(first, first + step)
            rows, present = pool[indices[:, part]] - centre[:, None], indices[:, part, None] >= 0
            if length_offset:
                rows /= rows.norm(dim=2, keepdim=True) + length_offset
            logits = (rows @ weight.flatten(1, 2).mT).unflatten(2, (shots, ways)) + bias[:, None]
            chosen, own = logits.max(3).indices, labels[:, part, None].expand(-1, -1, shots)
            correct += ((chosen == own) & present).sum(1)
            loss -= logits.log_softmax(3).gather(3, own[..., None])[..., 0].where(present, 0).sum(1)
            if predictions is not None:
                predictions.flatten(1, 2)[:, part] = chosen
        return correct.T, loss.T

    def score_episodes(
        self,
        table: Table,
        pool: Table,
        support: Tensor,
        query: Tensor,
        shots: tuple[int, ...],
        predictions: Tensor | None = None,
        truth: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the correct queries and the summed loss, each [shots, episodes].

        `support` numbers rows of `table`, and `query` rows of `pool`, which has the same type and
        width. Both are contiguous int64, with -1 in an empty slot, which a way's first support is
        not. `shots` ascends to the last size of `support`. `predictions`, int32 [episodes, ways,
        queries, shots], receives each query's nearest way, and holds anything for an empty slot.
        `truth` is as in `EpisodeBatch`.
        """
        dtype = torch.float32 if query.device.type == "mps" else torch.float64
        scale = 2.0 ** -math.frexp(max(table.peak, pool.peak))[1]
        supports, held = table.rows[support].to(dtype) * scale, (support >= 0)[..., None]
        # Sums in float32 would lose the digits under a shared offset; a median shuns outliers.
        narrow = dtype == torch.float32
        centre = supports[:, :, 0].median(1).values[:, None, None] if narrow else 0.0
        sums, counts = ((supports - centre) * held).cumsum(2), held.cumsum(2).mT
        queries = (pool.rows[query].to(dtype) * scale - centre).flatten(1, 2)
        labels = _labels(query, truth)
        present, correct, loss = query.flatten(1) >= 0, [], []
        for place, k in enumerate(shots):
            distances = _distances(queries, sums[:, :, k - 1], counts[..., k - 1].mT)
            logits = (distances.amin(2, keepdim=True) - distances) / scale / scale
            nearest = distances.argmin(2)
            correct.append(((nearest == labels) & present).sum(1))
            own = logits.log_softmax(2).gather(2, labels[..., None])
            loss.append(-own[..., 0].where(present, 0).sum(1))
            if predictions is not None:
                predictions[..., place] = nearest.view(query.shape)
        return torch.stack(correct), torch.stack(loss)


@functools.lru_cache(maxsize=16)
def _multipliers(dim: int, device: torch.device) -> Tensor:
    return high_bits(random_word(0, torch.arange(dim, device=device)), 33)


def _labels(query: Tensor, truth: Tensor | None) -> Tensor:
    """Return each query slot's way, [episodes, slots]."""
    episodes, ways, queries = query.shape
    if truth is not None:
        return truth.flatten(1).long().clamp(0, ways - 1)
    return (torch.arange(ways * queries, device=query.device) // queries).expand(episodes, -1)


def _distances(queries: Tensor, sums: Tensor, counts: Tensor) -> Tensor:
    """Return squared distances [episodes, n, ways] to sums over `counts` [episodes, 1, ways]."""
    distances = queries.new_zeros(())
    for k in counts.unique().tolist():
        # k * query against the sums keeps exact ties exact, which dividing by k would not.
        lengths = torch.cdist(k * queries, sums, compute_mode="donot_use_mm_for_euclid_dist")
        distances = torch.where(counts == k, lengths.square() / k**2, distances)
    return distances


class LossKernels(Backend):
    """A back end that also has kernels for the op that `reference_loss` specifies."""

    def forward(self, batch: Batch, saved: Tensor, output: Tensor, accuracy: Tensor | None) -> None:
        """Fill `output`, `accuracy` and the state `saved` for backward; refuse bad labels."""
        raise NotImplementedError

    def backward(self, batch: Batch, saved: Tensor, grad: Tensor, gradients: Gradients) -> None:
        """Fill the contiguous `gradients`. The temperature's starts as a zero for each query."""
        raise NotImplementedError

"""Every op in plain torch: the kernels' specification, and the path for devices without kernels."""

import functools
import math

import torch
from torch import Tensor

from fastproto.kernels import reference_descent, reference_loss
from fastproto.kernels.batch import Batch
from fastproto.kernels.linalg import Algebra, exact_product_dtype
from fastproto.kernels.operands import (
    Centres,
    ClassTensors,
    Gathered,
    Gradients,
    Plan,
    Step,
    Table,
    Workload,
)
from fastproto.kernels.reference_descent import Descent
from fastproto.kernels.splitmix import high_bits, random_word, shuffle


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
        return Plan(self.score_episodes, max(1, 2**24 // each))

    def plan_method(self, steps: tuple[Step, ...], work: Workload, dim: int) -> Plan | None:
        """Return one kernel for per-episode transforms and a head, or None if there is none.

        Its `score` is called as `score_episodes` is. The steps' torch code is its specification.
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

    def renumber(self, labels: Tensor, asked: Tensor | None) -> tuple[Tensor, Tensor | None, int]:
        return reference_loss.renumber(labels, asked)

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

    def hash_rows(self, rows: Tensor) -> Tensor:
        """Return an int64 hash of each row's values as float32. Saved transforms hold these."""
        return random_word(0, self._weigh_bits(rows, _multipliers(rows.shape[1], rows.device)))

    def _weigh_bits(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        bits = rows.float().contiguous().view(torch.int32).long()
        return bits.bitwise_and_(2**32 - 1).mul_(multipliers).sum(1)

    def project(self, table: Tensor, numbers: Tensor, directions: Tensor) -> Tensor:
        """Return table[numbers] [episodes, n, D] times directions [episodes, c, D], transposed."""
        dtype = torch.promote_types(table.dtype, exact_product_dtype(table.device))
        step = max(1, 2**24 // (numbers.shape[1] * table.shape[1]))
        parts = zip(numbers.split(step), directions.split(step), strict=True)
        return torch.cat([table[some].to(dtype) @ given.to(dtype).mT for some, given in parts])

    def multiply_supports(self, supports: Gathered, directions: Tensor | None) -> Tensor:
        """Return their products [episodes, rows, c] with `directions`, or else with themselves."""
        if directions is None:
            return supports.map(lambda rows: rows @ rows.mT)
        return supports.map(lambda rows, given: rows @ given.mT, directions)

    def episode_products(
        self, table: Tensor, pool: Tensor, support: Tensor, query: Tensor, centred: bool
    ) -> tuple[Tensor, Tensor]:
        """Return float64 products [E, S, S + Q] of the supports with the supports and then the
        queries, and the queries' squared lengths [E, Q].

        `support` [E, S] indexes `table`, and `query` [E, Q] `pool`; both are contiguous int64 with
        no empty slot, and Q may be 0. With `centred`, rows are less the episode's first support.
        """
        rows = torch.cat([table[support].double(), pool[query].double()], 1)
        rows = rows - rows[:, :1] if centred else rows
        count = support.shape[1]
        return rows[:, :count] @ rows.mT, rows[:, count:].square().sum(2)

    def mix_supports(self, supports: Gathered, mixes: Tensor) -> Tensor:
        """Return `mixes` [episodes, c, rows] times the supports."""
        return supports.map(lambda rows, mix: mix @ rows, mixes)

    def train_heads(
        self, features: Tensor, labels: Tensor, weights: Tensor, order: Tensor, descent: Descent
    ) -> None:
        reference_descent.train_heads(features, labels, weights, order, descent)

    def score_episodes(
        self,
        table: Table,
        pool: Table,
        support: Tensor,
        query: Tensor,
        shots: tuple[int, ...],
        predictions: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the correct queries and the summed loss, each [shots, episodes].

        `support` numbers rows of `table`, and `query` rows of `pool`, which has the same type and
        width. Both are contiguous int64, with -1 in an empty slot, which a way's first support is
        not. `shots` ascends to the last size of `support`. `predictions`, int32 [episodes, ways,
        queries, shots], receives each query's nearest way, and holds anything for an empty slot.
        """
        dtype = torch.float32 if query.device.type == "mps" else torch.float64
        scale = 2.0 ** -math.frexp(max(table.peak, pool.peak))[1]
        supports, held = table.rows[support].to(dtype) * scale, (support >= 0)[..., None]
        # Sums in float32 would lose the digits under a shared offset; a median shuns outliers.
        narrow = dtype == torch.float32
        centre = supports[:, :, 0].median(1).values[:, None, None] if narrow else 0.0
        sums, counts = ((supports - centre) * held).cumsum(2), held.cumsum(2).mT
        queries = (pool.rows[query].to(dtype) * scale - centre).flatten(1, 2)
        labels = torch.arange(queries.shape[1], device=query.device) // query.shape[2]
        present, correct, loss = query.flatten(1) >= 0, [], []
        for place, k in enumerate(shots):
            distances = _distances(queries, sums[:, :, k - 1], counts[..., k - 1].mT)
            logits = (distances.amin(2, keepdim=True) - distances) / scale / scale
            nearest = distances.argmin(2)
            correct.append(((nearest == labels) & present).sum(1))
            own = logits.log_softmax(2).gather(2, labels.expand(len(logits), -1)[..., None])
            loss.append(-own[..., 0].where(present, 0).sum(1))
            if predictions is not None:
                predictions[..., place] = nearest.view(query.shape)
        return torch.stack(correct), torch.stack(loss)


@functools.lru_cache(maxsize=16)
def _multipliers(dim: int, device: torch.device) -> Tensor:
    return high_bits(random_word(0, torch.arange(dim, device=device)), 33)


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

"""Calls into the C++ kernels of csrc/."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch  # before the extension, which then shares torch's OpenMP runtime
from torch import Tensor

from fastproto import _native
from fastproto.kernels.batch import Batch, checked_temperature
from fastproto.kernels.linalg import Algebra
from fastproto.kernels.operands import (
    Centres,
    ClassTensors,
    Gathered,
    Gradients,
    Plan,
    Table,
    Workload,
)
from fastproto.kernels.reference import LossKernels
from fastproto.kernels.reference_descent import Descent
from fastproto.kernels.tabulating import tabulating_step

INSTRUCTION_SETS = {kernels.name: kernels for kernels in _native.instruction_sets()}
DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}
_MOST_SUPPORTS = 128  # past which one episode outgrows the caches, and BLAS does better


class CppBackend(LossKernels):
    def __init__(self, instruction_set: str) -> None:
        self.name = f"C++ {instruction_set}"
        self._kernels = INSTRUCTION_SETS[instruction_set]

    def peak_magnitude(self, rows: Tensor) -> float:
        return self._kernels.peak_magnitude(_describe(rows), torch.get_num_threads())

    def plan(self, work: Workload, dim: int) -> Plan:
        if step := tabulating_step(work, dim):
            return Plan(functools.partial(self.score_by_table, work), step)
        _, ways, shots, queries, *_ = work
        rows = ways * (shots[-1] + queries)
        multiply_adds = (ways * queries * ways * len(shots) + 16 * rows) * (dim + 32)
        # Each thread gets about a tenth of a second's work, or a megabyte of indices.
        each = max(1, min(2**32 // multiply_adds, 2**20 // work.bytes_each))
        return Plan(self.score_episodes, torch.get_num_threads() * each)

    def sample_episodes(
        self,
        classes: ClassTensors,
        key: int,
        first: int,
        support: Tensor,
        query: Tensor,
        stream: int = 0,
    ) -> None:
        job = _sample_job(classes, key, first, support, query)
        _native.sample_episodes(job, stream, torch.get_num_threads())

    def score_episodes(
        self,
        table: Table,
        pool: Table,
        support: Tensor,
        query: Tensor,
        shots: tuple[int, ...],
        guesses: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        job, totals = _score_job(table, pool, support, query, shots, guesses)
        self._kernels.score_episodes(job, torch.get_num_threads())
        return totals

    def score_by_table(
        self,
        work: Workload,
        table: Table,
        pool: Table,
        support: Tensor,
        query: Tensor,
        shots: tuple[int, ...],
        guesses: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        job, totals = _score_job(table, pool, support, query, shots, guesses)
        centre, classes = _typical_row(table.rows, work.classes), _classes(work.classes)
        self._kernels.score_by_table(
            job, classes, _classes(work.pool_classes), centre.data_ptr(), torch.get_num_threads()
        )
        return totals

    def add_class_sums(self, rows: Tensor, classes: Tensor, sums: Tensor) -> None:
        addresses = classes.data_ptr(), sums.data_ptr()
        self._kernels.add_class_sums(_describe(rows), *addresses, torch.get_num_threads())

    def add_scatter(
        self, algebra: Algebra, rows: Tensor, classes: Tensor, about: Centres, total: Tensor
    ) -> None:
        is_extreme = about.rows.dtype != torch.promote_types(rows.dtype, torch.float32)
        if is_extreme or algebra.name == "torch":
            return super().add_scatter(algebra, rows, classes, about, total)
        places, centres, scales, sums = map(_address, (classes, *about, total))
        threads = torch.get_num_threads()
        return self._kernels.add_scatter(_describe(rows), places, centres, scales, sums, threads)

    def _weigh_bits(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        narrow, sums = multipliers.int(), multipliers.new_empty(len(rows))
        addresses = narrow.data_ptr(), sums.data_ptr()
        self._kernels.hash_rows(_describe(rows), *addresses, torch.get_num_threads())
        return sums

    def project(self, table: Tensor, numbers: Tensor, directions: Tensor) -> Tensor:
        if table.dtype == torch.float64:  # the kernel's products are float32
            return super().project(table, numbers, directions)
        episodes, columns, dim = directions.shape
        padded = table.new_zeros((episodes, columns, (dim + 15) // 16 * 16), dtype=torch.float32)
        padded[..., :dim] = directions
        products = padded.new_empty((*numbers.shape, columns))
        self._kernels.project(
            _describe(table), numbers.data_ptr(), episodes, numbers.shape[1], padded.data_ptr(),
            columns, products.data_ptr(), torch.get_num_threads()
        )  # fmt: skip
        return products

    def multiply_supports(self, supports: Gathered, directions: Tensor | None) -> Tensor:
        if (rows := supports.numbers.shape[1]) > _MOST_SUPPORTS:
            return super().multiply_supports(supports, directions)
        shape = rows, rows if directions is None else directions.shape[1]
        return _over_supports(self._kernels.multiply_supports, supports, directions, shape)

    def mix_supports(self, supports: Gathered, mixes: Tensor) -> Tensor:
        if supports.numbers.shape[1] > _MOST_SUPPORTS:
            return super().mix_supports(supports, mixes)
        shape = mixes.shape[1], supports.table.shape[1]
        return _over_supports(self._kernels.mix_supports, supports, mixes, shape)

    def train_heads(
        self, features: Tensor, labels: Tensor, weights: Tensor, order: Tensor, descent: Descent
    ) -> None:
        addresses = features.data_ptr(), weights.data_ptr(), order.data_ptr(), labels.data_ptr()
        sizes = (*features.shape, weights.shape[1], len(order))
        self._kernels.train_heads(*addresses, sizes, descent, torch.get_num_threads())

    def renumber(self, labels: Tensor, asked: Tensor | None) -> tuple[Tensor, Tensor | None, int]:
        labels, asked = labels.clone(), None if asked is None else asked.clone()
        supports, queries = labels.shape[-1], 0 if asked is None else asked.shape[-1]
        episodes = labels.numel() // supports
        ways = _native.renumber(episodes, labels.data_ptr(), supports, _address(asked), queries)
        return labels, asked, max(1, ways)

    def forward(self, batch: Batch, saved: Tensor, output: Tensor, accuracy: Tensor | None) -> None:
        flat, temperature = _flatten(batch, saved)
        threads = torch.get_num_threads()
        self._kernels.forward(flat, temperature, output.data_ptr(), _address(accuracy), threads)

    def backward(self, batch: Batch, saved: Tensor, grad: Tensor, gradients: Gradients) -> None:
        flat, temperature = _flatten(batch, saved)
        support, query, learned = map(_address, gradients)
        threads = torch.get_num_threads()
        self._kernels.backward(flat, temperature, grad.data_ptr(), support, query, learned, threads)


class GroupTensors(NamedTuple):
    """The fields of `Groups` in csrc/sampler.h. All are contiguous int64 on the CPU."""

    pool: ClassTensors
    of_supports: Tensor
    of_queries: Tensor
    first_cells: Tensor
    cells: Tensor
    by_cell: Tensor


def sample_apart(
    classes: ClassTensors,
    groups: GroupTensors,
    key: int,
    first: int,
    support: Tensor,
    query: Tensor,
    attempts: int,
) -> int | None:
    """Fill `support` and `query` so that they share no group, or return a class that prevents it.

    Each choice of a group depends on those before it, so the CPU deals these for every device.
    """
    pool, of_supports, of_queries, first_cells, cells, by_cell = groups
    described = _native.Groups(
        _classes(pool), of_supports.data_ptr(), of_queries.data_ptr(), first_cells.data_ptr(),
        cells.data_ptr(), by_cell.data_ptr(), len(first_cells) - 1,
    )  # fmt: skip
    job = _sample_job(classes, key, first, support, query)
    stuck = _native.sample_apart(job, described, attempts, torch.get_num_threads())
    return None if stuck < 0 else stuck


def _over_supports(
    kernel: Callable[[_native.SpanJob, int], None],
    supports: Gathered,
    given: Tensor | None,
    shape: tuple[int, int],
) -> Tensor:
    table, numbers, centred = supports
    output = table.new_empty((len(numbers), *shape), dtype=torch.float64)
    given, count = (None, 0) if given is None else (given.double().contiguous(), given.shape[1])
    job = _native.SpanJob(
        _describe(table), numbers.data_ptr(), len(numbers), numbers.shape[1], centred,
        _address(given), count, output.data_ptr(),
    )  # fmt: skip
    kernel(job, torch.get_num_threads())
    return output


def _typical_row(rows: Tensor, classes: ClassTensors) -> Tensor:
    """Return the median, by channel, of a few rows spread over the classes. It shuns outliers."""
    turns = torch.arange(31)
    chosen = turns * len(classes.sizes) // len(turns)
    places = classes.starts[chosen] + turns % classes.sizes[chosen]
    sample = rows[places if classes.members is None else classes.members[places]]
    return sample.to(torch.promote_types(rows.dtype, torch.float32)).median(0).values


def _score_job(
    table: Table,
    pool: Table,
    support: Tensor,
    query: Tensor,
    shots: tuple[int, ...],
    guesses: Tensor | None,
) -> tuple[_native.ScoreJob, tuple[Tensor, Tensor]]:
    episodes, ways, queries = query.shape
    correct = query.new_zeros((len(shots), episodes), dtype=torch.int32)
    loss = torch.zeros_like(correct, dtype=torch.float64)
    job = _native.ScoreJob(
        _describe(table.rows), _describe(pool.rows), support.data_ptr(), query.data_ptr(),
        episodes, ways, queries, shots, correct.data_ptr(), loss.data_ptr(), _address(guesses),
    )  # fmt: skip
    return job, (correct, loss)


def _classes(classes: ClassTensors) -> _native.Classes:
    members, starts, sizes = classes
    return _native.Classes(_address(members), starts.data_ptr(), sizes.data_ptr(), len(sizes))


def _sample_job(
    classes: ClassTensors, key: int, first: int, support: Tensor, query: Tensor
) -> _native.SampleJob:
    episodes, ways, shots = support.shape
    sizes = episodes, ways, shots, query.shape[2]
    return _native.SampleJob(
        _classes(classes), key, first, *sizes, support.data_ptr(), query.data_ptr()
    )


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _flatten(batch: Batch, saved: Tensor) -> tuple[tuple[int, ...], float]:
    support, query, learned, labels, asked, ways, mode, metric, temperature, sizes, layout = batch
    episodes, supports, queries, dim = sizes
    steps, query_steps = support.stride(), (0, 0) if query is None else query.stride()
    flat = (
        DTYPE_CODES[support.dtype], episodes, dim,
        support.data_ptr(), supports, steps[0], steps[-2], labels.data_ptr(),
        _address(query), queries, query_steps[0], query_steps[-2], _address(asked),
        ways, mode, metric, saved.data_ptr(), *layout,
    )  # fmt: skip
    return flat, temperature if learned is None else checked_temperature(learned.item())


def _describe(rows: Tensor) -> _native.Table:
    count, dim = rows.shape
    return _native.Table(rows.data_ptr(), DTYPE_CODES[rows.dtype], count, dim, rows.stride(0))

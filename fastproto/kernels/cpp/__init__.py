"""Calls into the C++ kernels of csrc/."""

import functools
from collections.abc import Callable

import torch  # before the extension, which then shares torch's OpenMP runtime
from torch import Tensor

from fastproto.kernels.batch import Batch, checked_temperature
from fastproto.kernels.cpp import _core, heads, regression, sampling, transductive
from fastproto.kernels.cpp.memory import DTYPE_CODES, address, classes_of, score_job, table_of
from fastproto.kernels.cpp.tabulating import tabulating_step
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
from fastproto.kernels.reference import LossKernels
from fastproto.kernels.reference_descent import Descent

INSTRUCTION_SETS = {kernels.name: kernels for kernels in _core.instruction_sets()}
_LARGE_SCATTER = 2**22  # multiply-adds, from which a call for each episode beats batched BLAS
_MOST_SUPPORTS = 128  # past which one episode outgrows the caches, and BLAS does better
_PART_SLOTS = 1024  # of an episode's queries for one thread; fixed, so that sums are too


class CppBackend(LossKernels):
    def __init__(self, instruction_set: str) -> None:
        self.name = f"C++ {instruction_set}"
        self._instruction_set = instruction_set
        self._kernels = INSTRUCTION_SETS[instruction_set]

    def peak_magnitude(self, rows: Tensor) -> float:
        return self._kernels.peak_magnitude(table_of(rows), torch.get_num_threads())

    def plan(self, work: Workload, dim: int) -> Plan:
        if step := tabulating_step(work, dim):
            return Plan(functools.partial(self.score_by_table, work), step)
        _, ways, shots, queries, *_ = work
        rows = ways * (shots[-1] + queries)
        multiply_adds = (ways * queries * ways * len(shots) + 16 * rows) * (dim + 32)
        # Each thread gets about a tenth of a second's work, or a megabyte of indices.
        each = max(1, min(2**32 // multiply_adds, 2**20 // work.bytes_each))
        return Plan(self.score_episodes, torch.get_num_threads() * each)

    def plan_method(self, steps: tuple[Step, ...], work: Workload, dim: int) -> Plan | None:
        arguments = self._instruction_set, steps, work, dim
        return heads.plan(*arguments) or transductive.plan(*arguments)

    def sample_episodes(
        self,
        classes: ClassTensors,
        key: int,
        first: int,
        support: Tensor,
        query: Tensor,
        stream: int = 0,
    ) -> None:
        sampling.sample_episodes(classes, key, first, support, query, stream)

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
        job, totals = score_job(table, pool, support, query, shots, predictions, truth)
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
        predictions: Tensor | None = None,
        truth: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        job, totals = score_job(table, pool, support, query, shots, predictions, truth)
        centre, classes = _typical_row(table.rows, work.classes), classes_of(work.classes)
        self._kernels.score_by_table(
            job, classes, classes_of(work.pool_classes), address(centre), torch.get_num_threads()
        )
        return totals

    def multiply_supports(self, rows: Tensor, directions: Tensor | None) -> Tensor:
        if (count := rows.shape[1]) > _MOST_SUPPORTS:
            return super().multiply_supports(rows, directions)
        shape = count, count if directions is None else directions.shape[1]
        return _over_supports(self._kernels.multiply_supports, rows, directions, shape)

    def mix_supports(self, rows: Tensor, mixes: Tensor) -> Tensor:
        if rows.shape[1] > _MOST_SUPPORTS:
            return super().mix_supports(rows, mixes)
        return _over_supports(
            self._kernels.mix_supports, rows, mixes, (mixes.shape[1], rows.shape[2])
        )

    def solve_softmax(
        self, rows: Tensor, labels: Tensor, penalty: float, start: Tensor
    ) -> tuple[Tensor, bool]:
        if rows.dtype != torch.float32:
            return super().solve_softmax(rows, labels, penalty, start)
        return regression.solve(self._instruction_set, rows, labels, penalty, start)

    def score_linear(
        self,
        pool: Tensor,
        query: Tensor,
        heads: LinearHeads,
        predictions: Tensor | None = None,
        truth: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        table, shots, parts = (
            Table(pool, 0),
            heads.weight.shape[1],
            -(-query[0].numel() // _PART_SLOTS),
        )
        job, totals = score_job(table, table, query, query, (1,) * shots, predictions, truth, parts)
        weight, bias, centre = (x.contiguous() for x in heads[:3])
        self._kernels.score_linear(
            job, address(weight), address(bias), address(centre), heads.length_offset, _PART_SLOTS,
            torch.get_num_threads(),
        )  # fmt: skip
        correct, loss = (x.unflatten(0, (parts, shots)).sum(0) for x in totals)
        return correct, loss

    def add_class_sums(self, rows: Tensor, classes: Tensor, sums: Tensor) -> None:
        addresses = address(classes), address(sums)
        self._kernels.add_class_sums(table_of(rows), *addresses, torch.get_num_threads())

    def add_scatter(
        self, algebra: Algebra, rows: Tensor, classes: Tensor, about: Centres, total: Tensor
    ) -> None:
        if algebra.name == "torch":
            return super().add_scatter(algebra, rows, classes, about, total)
        places, centres, scales, sums = map(address, (classes, *about, total))
        is_wide, threads = about.rows.dtype == torch.float64, torch.get_num_threads()
        return self._kernels.add_scatter(
            table_of(rows), places, centres, scales, sums, is_wide, threads
        )

    def centred_sums(self, rows: Tensor, labels: Tensor, ways: int) -> CentredSums:
        episodes, count, dim = rows.shape
        if count * dim * dim < _LARGE_SCATTER:
            return super().centred_sums(rows, labels, ways)
        rows, labels, threads = rows.contiguous(), labels.contiguous(), torch.get_num_threads()
        sums, scatter = (rows.new_zeros(episodes, n, dim, dtype=torch.float64) for n in (ways, dim))
        for operands in zip(rows, labels, sums, strict=True):
            self.add_class_sums(*operands)
        centres = sums.sum(1, keepdim=True) / count
        for own, centre, total in zip(rows, centres, scatter, strict=True):
            self._kernels.add_scatter(
                table_of(own), 0, address(centre), 0, address(total), True, threads
            )
        counts = sums.new_zeros(episodes, ways).scatter_add_(1, labels, sums.new_ones(labels.shape))
        return CentredSums(centres, sums - counts[..., None] * centres, scatter)

    def _weigh_bits(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        narrow, sums = multipliers.int(), multipliers.new_empty(len(rows))
        addresses = address(narrow), address(sums)
        self._kernels.hash_rows(table_of(rows), *addresses, torch.get_num_threads())
        return sums

    def train_heads(
        self, features: Tensor, labels: Tensor, weights: Tensor, order: Tensor, descent: Descent
    ) -> None:
        addresses = address(features), address(weights), address(order), address(labels)
        sizes = (*features.shape, weights.shape[1], len(order))
        self._kernels.train_heads(*addresses, sizes, descent, torch.get_num_threads())

    def renumber(
        self, labels: Tensor, query_labels: Tensor | None
    ) -> tuple[Tensor, Tensor | None, int]:
        labels, query_labels = (
            labels.clone(),
            None if query_labels is None else query_labels.clone(),
        )
        supports, queries = labels.shape[-1], 0 if query_labels is None else query_labels.shape[-1]
        episodes = labels.numel() // supports
        ways = _core.renumber(episodes, address(labels), supports, address(query_labels), queries)
        return labels, query_labels, max(1, ways)

    def forward(self, batch: Batch, saved: Tensor, output: Tensor, accuracy: Tensor | None) -> None:
        flat, temperature = _flatten(batch, saved)
        threads = torch.get_num_threads()
        self._kernels.forward(flat, temperature, address(output), address(accuracy), threads)

    def backward(self, batch: Batch, saved: Tensor, grad: Tensor, gradients: Gradients) -> None:
        flat, temperature = _flatten(batch, saved)
        support, query, learned = map(address, gradients)
        threads = torch.get_num_threads()
        self._kernels.backward(flat, temperature, address(grad), support, query, learned, threads)


def _over_supports(
    kernel: Callable[[_core.SpanJob, int], None],
    rows: Tensor,
    given: Tensor | None,
    shape: tuple[int, int],
) -> Tensor:
    table = rows.contiguous().flatten(0, 1)
    output = rows.new_empty((len(rows), *shape), dtype=torch.float64)
    given, count = (None, 0) if given is None else (given.double().contiguous(), given.shape[1])
    job = _core.SpanJob(table_of(table), len(rows), address(given), count, address(output))
    kernel(job, torch.get_num_threads())
    return output


def _typical_row(rows: Tensor, classes: ClassTensors) -> Tensor:
    """Return the median, by channel, of a few rows spread over the classes. It shuns outliers."""
    turns = torch.arange(31, device=rows.device)
    chosen = turns * len(classes.sizes) // len(turns)
    places = classes.starts[chosen] + turns % classes.sizes[chosen]
    sample = rows[places if classes.members is None else classes.members[places]]
    return sample.to(torch.promote_types(rows.dtype, torch.float32)).median(0).values


def _flatten(batch: Batch, saved: Tensor) -> tuple[tuple[int, ...], float]:
    support, query, learned, labels, asked, ways, mode, metric, temperature, sizes, layout = batch
    episodes, supports, queries, dim = sizes
    steps, query_steps = support.stride(), (0, 0) if query is None else query.stride()
    flat = (
        DTYPE_CODES[support.dtype], episodes, dim,
        address(support), supports, steps[0], steps[-2], address(labels),
        address(query), queries, query_steps[0], query_steps[-2], address(asked),
        ways, mode, metric, address(saved), *layout,
    )  # fmt: skip
    return flat, temperature if learned is None else checked_temperature(learned.item())

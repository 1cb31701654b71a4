"""Calls into the C++ kernels of csrc/."""

import torch  # before the extension, which then shares torch's OpenMP runtime
from torch import Tensor

from fastproto import _native
from fastproto.kernels.batch import Batch, checked_temperature
from fastproto.kernels.reference import ClassTensors, Gradients, LossKernels, Table

INSTRUCTION_SETS = {kernels.name: kernels for kernels in _native.instruction_sets()}
DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}


class CppBackend(LossKernels):
    def __init__(self, instruction_set: str) -> None:
        self.name = f"C++ {instruction_set}"
        self._kernels = INSTRUCTION_SETS[instruction_set]

    def peak_magnitude(self, rows: Tensor) -> float:
        return self._kernels.peak_magnitude(_describe(rows), torch.get_num_threads())

    def episodes_per_call(self, ways: int, shots: tuple[int, ...], queries: int, dim: int) -> int:
        rows = ways * (shots[-1] + queries)
        multiply_adds = (ways * queries * ways * len(shots) + 16 * rows) * (dim + 32)
        # Each thread gets about a tenth of a second's work, or a megabyte of indices.
        return torch.get_num_threads() * max(1, min(2**32 // multiply_adds, 2**17 // rows))

    def sample_episodes(
        self, classes: ClassTensors, key: int, first: int, support: Tensor, query: Tensor
    ) -> None:
        episodes, ways, shots = support.shape
        _native.sample_episodes(
            _address(classes.members),
            classes.starts.data_ptr(),
            classes.sizes.data_ptr(),
            len(classes.sizes),
            key,
            first,
            episodes,
            ways,
            shots,
            query.shape[2],
            support.data_ptr(),
            query.data_ptr(),
            torch.get_num_threads(),
        )

    def score_episodes(
        self, table: Table, support: Tensor, query: Tensor, shots: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        episodes, ways, queries = query.shape
        correct = query.new_empty((len(shots), episodes), dtype=torch.int32)
        loss = torch.empty_like(correct, dtype=torch.float64)
        self._kernels.score_episodes(
            _describe(table.rows),
            support.data_ptr(),
            query.data_ptr(),
            episodes,
            ways,
            queries,
            shots,
            correct.data_ptr(),
            loss.data_ptr(),
            torch.get_num_threads(),
        )
        return correct, loss

    def renumber(self, labels: Tensor, asked: Tensor | None) -> tuple[Tensor, Tensor | None, int]:
        labels, asked = labels.clone(), None if asked is None else asked.clone()
        supports, queries = labels.shape[-1], 0 if asked is None else asked.shape[-1]
        episodes = labels.numel() // supports
        ways = _native.renumber(episodes, labels.data_ptr(), supports, _address(asked), queries)
        return labels, asked, max(1, ways)

    def forward(self, batch: Batch, saved: Tensor, output: Tensor, accuracy: Tensor | None) -> None:
        addresses = output.data_ptr(), _address(accuracy)
        self._kernels.forward(_describe_batch(batch, saved), *addresses, torch.get_num_threads())

    def backward(self, batch: Batch, saved: Tensor, grad: Tensor, gradients: Gradients) -> None:
        support, query, temperature = map(_address, gradients)
        addresses = grad.data_ptr(), support, query, temperature
        self._kernels.backward(_describe_batch(batch, saved), *addresses, torch.get_num_threads())


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _describe_rows(rows: Tensor | None, count: int, labels: Tensor | None) -> tuple[int, ...]:
    if rows is None:
        return 0, 0, 0, 0, 0
    strides = rows.stride()
    return rows.data_ptr(), count, strides[0], strides[-2], _address(labels)


def _describe_batch(batch: Batch, saved: Tensor) -> _native.Batch:
    support, query, learned, support_labels, query_labels, ways, mode, metric, temperature = batch
    episodes, supports, queries, dim = batch.sizes()
    return _native.Batch(
        DTYPE_CODES[support.dtype],
        episodes,
        dim,
        _describe_rows(support, supports, support_labels),
        _describe_rows(query, queries, query_labels),
        ways,
        mode,
        metric,
        temperature if learned is None else checked_temperature(learned.item()),
        saved.data_ptr(),
        batch.layout(),
    )


def _describe(rows: Tensor) -> _native.Table:
    count, dim = rows.shape
    return _native.Table(rows.data_ptr(), DTYPE_CODES[rows.dtype], count, dim, rows.stride(0))

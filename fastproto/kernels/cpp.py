"""Calls into the C++ kernels of csrc/."""

import torch  # before the extension, which then shares torch's OpenMP runtime
from torch import Tensor

from fastproto import _native
from fastproto.kernels.batch import Batch, checked_temperature
from fastproto.kernels.reference import ClassTensors, Gradients, LossKernels, Table
from fastproto.kernels.reference_descent import Descent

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

    def add_class_sums(self, rows: Tensor, classes: Tensor, sums: Tensor) -> None:
        addresses = classes.data_ptr(), sums.data_ptr()
        self._kernels.add_class_sums(_describe(rows), *addresses, torch.get_num_threads())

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

    def train_heads(
        self, features: Tensor, weights: Tensor, order: Tensor, descent: Descent
    ) -> None:
        addresses = features.data_ptr(), weights.data_ptr(), order.data_ptr()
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

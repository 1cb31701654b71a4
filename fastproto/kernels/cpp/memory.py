"""Tensors as the C++ kernels take them. Every address that they receive comes through here."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastproto.kernels.cpp import _core
from fastproto.kernels.operands import ClassTensors, Table

DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}


def address(tensor: Tensor | None) -> int:
    """Return where a tensor's data begins, or 0 for None. The caller keeps it alive."""
    if tensor is None:
        return 0
    if not tensor.is_cpu:
        raise ValueError(f"the C++ kernels cannot read a tensor that is on {tensor.device}")
    return tensor.data_ptr()


def table_of(rows: Tensor) -> _core.Table:
    count, dim = rows.shape
    return _core.Table(address(rows), DTYPE_CODES[rows.dtype], count, dim, rows.stride(0))


def classes_of(classes: ClassTensors) -> _core.Classes:
    members, starts, sizes = classes
    return _core.Classes(address(members), address(starts), address(sizes), len(sizes))


def score_job(
    table: Table,
    pool: Table,
    support: Tensor,
    query: Tensor,
    shots: tuple[int, ...],
    predictions: Tensor | None,
    truth: Tensor | None = None,
    parts: int = 1,
) -> tuple[_core.ScoreJob, tuple[Tensor, Tensor]]:
    """Return the job, and its zeroed totals [parts * shots, episodes]: correct and loss."""
    episodes, ways, queries = query.shape
    correct = query.new_zeros((parts * len(shots), episodes), dtype=torch.int32)
    loss = torch.zeros_like(correct, dtype=torch.float64)
    job = _core.ScoreJob(
        table_of(table.rows), table_of(pool.rows), address(support), address(query),
        episodes, ways, queries, shots, address(correct), address(loss), address(predictions),
        address(truth),
    )  # fmt: skip
    return job, (correct, loss)


def score_method(
    kernel: Callable[..., None],
    method: object,
    table: Table,
    pool: Table,
    support: Tensor,
    query: Tensor,
    shots: tuple[int, ...],
    predictions: Tensor | None = None,
    outliers: Tensor | None = None,
    novelty: Tensor | None = None,
    truth: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A `Plan.score`, once a family's `kernel` and its description of the `method` are bound."""
    job, totals = score_job(table, pool, support, query, shots, predictions, truth)
    open_set = address(outliers), 0 if outliers is None else outliers.shape[1], address(novelty)
    kernel(job, method, *open_set, torch.get_num_threads())
    return totals

"""Calls into csrc/regression/: softmax regression on many rows, in float32."""

import torch
from torch import Tensor

from fastproto.kernels.cpp import _regression
from fastproto.kernels.cpp.memory import address
from fastproto.kernels.reference_regression import MOST_ITERATIONS, TOLERANCE, preconditioner_rank

_KERNELS = {kernels.name: kernels for kernels in _regression.instruction_sets()}


def solve(
    instruction_set: str, rows: Tensor, labels: Tensor, penalty: float, start: Tensor
) -> tuple[Tensor, bool]:
    rows, labels, weights = rows.contiguous(), labels.contiguous(), start.contiguous().clone()
    (episodes, count, dim), ways = rows.shape, weights.shape[1]
    has_converged = _KERNELS[instruction_set].solve(
        address(rows), address(labels), address(weights), (episodes, count, dim, ways), penalty,
        TOLERANCE[rows.dtype], MOST_ITERATIONS[rows.dtype], preconditioner_rank(count, ways),
        torch.get_num_threads(),
    )  # fmt: skip
    return weights, has_converged

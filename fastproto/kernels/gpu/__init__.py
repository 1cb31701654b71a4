"""The Triton kernels, for NVIDIA GPUs. Each module holds a kernel and its launcher."""

import torch
from torch import Tensor

from fastproto.kernels.batch import Batch
from fastproto.kernels.gpu import (
    hashing,
    loss_backward,
    loss_forward,
    products,
    regression,
    renumber,
    sample,
    score,
)
from fastproto.kernels.gpu.descent import train_heads
from fastproto.kernels.operands import ClassTensors, Gradients, Plan, Step, Table, Workload
from fastproto.kernels.reference import LossKernels
from fastproto.kernels.reference_descent import Descent


class TritonBackend(LossKernels):
    def __init__(self, capability: tuple[int, int] = (8, 0)) -> None:
        # Triton leaves the tensor cores of older cards, such as the T4 and the V100, unused.
        self._tensor_cores = capability >= (8, 0)
        self.name = "Triton" if self._tensor_cores else "Triton without tensor cores"

    def plan(self, work: Workload, dim: int) -> Plan:
        _, ways, shots, queries, *_ = work
        multiply_adds = ways * queries * ways * len(shots) * dim
        # A call ends in a copy to the host, so it is as long as 64 MB of indices allow.
        return Plan(
            self.score_episodes, max(1, min(2**42 // multiply_adds, 2**26 // work.bytes_each))
        )

    def plan_method(self, steps: tuple[Step, ...], work: Workload, dim: int) -> Plan | None:
        return regression.plan(steps, work)

    def sample_episodes(
        self,
        classes: ClassTensors,
        key: int,
        first: int,
        support: Tensor,
        query: Tensor,
        stream: int = 0,
    ) -> None:
        with torch.cuda.device_of(query):
            sample.sample_episodes(classes, key, first, support, query, stream)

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
        if truth is not None:  # only a CPU's batches have it, so this is the interpreter
            return super().score_episodes(table, pool, support, query, shots, predictions, truth)
        with torch.cuda.device_of(query):
            return score.score_episodes(
                table, pool, support, query, shots, predictions, self._tensor_cores
            )

    def episode_products(
        self, table: Tensor, pool: Tensor, support: Tensor, query: Tensor, centred: bool
    ) -> tuple[Tensor, Tensor]:
        if not support.numel():  # at shot 0 there is nothing to multiply
            return super().episode_products(table, pool, support, query, centred)
        with torch.cuda.device_of(support):
            return products.episode_products(table, pool, support, query, centred)

    def hash_rows(self, rows: Tensor) -> Tensor:
        with torch.cuda.device_of(rows):
            return hashing.hash_rows(rows)

    def renumber(
        self, labels: Tensor, query_labels: Tensor | None
    ) -> tuple[Tensor, Tensor | None, int]:
        with torch.cuda.device_of(labels):
            return renumber.renumber(labels, query_labels)

    def forward(self, batch: Batch, saved: Tensor, output: Tensor, accuracy: Tensor | None) -> None:
        with torch.cuda.device_of(saved):
            loss_forward.forward(batch, saved, output, accuracy)

    def backward(self, batch: Batch, saved: Tensor, grad: Tensor, gradients: Gradients) -> None:
        with torch.cuda.device_of(saved):
            loss_backward.backward(batch, saved, grad, gradients)

    def train_heads(
        self, features: Tensor, labels: Tensor, weights: Tensor, order: Tensor, descent: Descent
    ) -> None:
        with torch.cuda.device_of(weights):
            train_heads(features, labels, weights, order, descent)

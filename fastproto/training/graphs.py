"""Replaying a step's hundreds of small kernels as one CUDA graph."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Size, Tensor

WARM_UP_CALLS = 3  # in which cuDNN tunes, and Triton and torch.compile compile


class Graphed:
    """Calls `job`, through a graph for each shape of input, as mixed shots have several.

    `job` must leave its results in tensors that were allocated outside it. Nothing that a graph
    allocates then outlives it, and all the graphs can share one pool of memory in any order.
    Every call does the job exactly once: the warm-up calls are real, and a capture runs nothing.
    """

    def __init__(self, job: Callable[..., None]) -> None:
        self._job = job
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._calls: Counter[Size] = Counter()
        self._graphs: dict[Size, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def __call__(self, *inputs: Tensor) -> None:
        shape = inputs[0].shape
        self._calls[shape] += 1
        if self._calls[shape] <= WARM_UP_CALLS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._job(*inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return
        if shape not in self._graphs:
            self._graphs[shape] = self._capture([tensor.clone() for tensor in inputs])
        graph, slots = self._graphs[shape]
        for slot, tensor in zip(slots, inputs, strict=True):
            slot.copy_(tensor)
        graph.replay()

    def _capture(self, slots: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a call from NCCL's watchdog thread would spoil the capture.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            self._job(*slots)
        return graph, slots

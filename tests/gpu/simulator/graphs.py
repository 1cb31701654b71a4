"""CUDA graphs, as a list of steps that are done again on the same memory."""

import contextlib

import torch

from .device import gpu, replaced


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple, dict)):
            found += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return found


def run_on_gpu(step, written):
    """Return step(), which may write to the tensors `written`. A graph in capture records it."""
    graph = gpu.graph
    if graph is None:
        return step()
    with gpu.bypassed():
        for storage in (tensor.untyped_storage() for tensor in written):
            graph.contents.setdefault(storage._cdata, (storage, storage.clone()))
    result = step()
    graph.steps.append((step, tensors_in(result)))
    return result


class Graph:
    def __init__(self):
        self.steps, self.contents = [], {}

    @contextlib.contextmanager
    def capture(self, *args, **kwargs):
        """A real capture runs nothing, so this one undoes what it wrote and what it drew."""
        generator = torch.get_rng_state()
        with replaced(gpu, "graph", self):
            yield
        with gpu.bypassed():
            torch.set_rng_state(generator)
            for storage, before in self.contents.values():
                storage.copy_(before)

    def replay(self):
        gpu.launch("graph")
        with gpu.bypassed(), torch.no_grad():
            for step, outputs in self.steps:
                for output, value in zip(outputs, tensors_in(step()), strict=False):
                    output.data.copy_(value)

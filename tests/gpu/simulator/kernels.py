"""Triton's launchers run, and their launches are checked. The C++ kernels supply the answers."""

import torch

from fastproto.kernels import Backend, cpp, tracing

from .device import gpu
from .graphs import run_on_gpu, tensors_in

HOST = cpp.CppBackend(next(iter(cpp.INSTRUCTION_SETS)))
LARGEST_GRID = (2**31 - 1, 65535, 65535)


def launch(kernel, *arguments, grid, warmup, **options):
    if not all(gpu.holds(tensor) for tensor in tensors_in(arguments) if tensor.numel()):
        raise ValueError(f"a pointer argument of {kernel.__name__} is not on the GPU")
    if not all(0 < size <= most for size, most in zip(grid, LARGEST_GRID, strict=False)):
        raise RuntimeError(f"CUDA error: {kernel.__name__} has the invalid grid {grid}")
    gpu.launch(kernel.__name__)
    if kernel.__name__ == "_renumber":  # its launcher reads the counts of classes
        labels, query_labels, _, _, counts, *_ = arguments
        with gpu.bypassed():
            counts.fill_(Backend().renumber(labels, query_labels)[2])


def answered_by(on_cpu, launcher):
    def op(*arguments):
        outputs = launcher(*arguments)

        def fill():
            with gpu.bypassed():
                answers = tensors_in(on_cpu(*arguments))
                for output, value in zip(tensors_in(outputs), answers, strict=True):
                    output.copy_(value)

        run_on_gpu(fill, tensors_in(arguments))
        return outputs

    return op


def _on_host(name):
    return lambda backend, *arguments: getattr(HOST, name)(*arguments)


def install():
    from triton.runtime.jit import JITFunction

    from fastproto.kernels.gpu import TritonBackend

    JITFunction.run = launch
    for name, method in list(vars(TritonBackend).items()):
        if callable(method) and not name.startswith(("_", "plan")):
            setattr(TritonBackend, name, answered_by(_on_host(name), method))
    plan_on_gpu = TritonBackend.plan_method

    def plan_method(backend, *request):
        if (plan := plan_on_gpu(backend, *request)) is None:
            return None
        with gpu.bypassed():
            on_cpu = HOST.plan_method(*request).score
        return plan._replace(score=answered_by(on_cpu, plan.score))

    TritonBackend.plan_method = plan_method
    # The simulator is itself a dispatch mode, which the package would take for a tracer.
    tracing._len_torch_dispatch_stack = lambda: torch._C._len_torch_dispatch_stack() - 1

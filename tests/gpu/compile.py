"""Compile the Triton kernels as their launchers would, with no GPU, and print their resources.

    python tests/gpu/compile.py 90 [--odd] [--products]

By default each kernel is built with the tiles that take the most shared memory. `--odd` builds
other types and awkward sizes instead. `--products` leaves out the kernels with no matrix product,
whose shared memory is small on any card. TRITON_INTERPRET must not be set.
"""

import argparse
import json
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from fastproto.kernels import ClassTensors, Step, Table, Workload
from fastproto.kernels import batch as op
from fastproto.kernels.gpu import TritonBackend
from fastproto.kernels.reference_descent import Descent

WITH_PRODUCTS = ("_score", "_multiply", "_regress", "_average_classes", "_differentiate")


def build(target, kernel, arguments, options):
    """Return the binary that this launch would run on `target`."""
    compiler = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
    parsed, *specialisation = kernel._pack_args(compiler, options, *bind(*arguments, **options))
    return triton.compile(ASTSource(kernel, *specialisation), target, parsed.__dict__)


def resources(binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": binary.metadata.shared,
        "tensor_memory": binary.metadata.tmem_size or 0,  # columns, on sm_100
        "asserts": "__assertfail" in binary.asm["ptx"],
        "tensor_cores": "mma" in binary.asm["ptx"],
    }


def indices(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def sample(backend, members):
    classes = ClassTensors(members, indices(5), indices(5))
    backend.sample_episodes(classes, 2**62, 0, indices(2, 5, 5), indices(2, 5, 15))


def score(backend, ways, shots, queries, dim, dtype, predict=True):
    table = Table(torch.zeros(9, dim, dtype=dtype), 1.0)
    support, query = indices(2, ways, shots[-1]), indices(2, ways, queries)
    backend.score_episodes(table, table, support, query, shots, query.int() if predict else None)


def multiply(backend, supports, queries, dim, dtype):
    table = torch.zeros(9, dim, dtype=dtype)
    backend.episode_products(table, table, indices(2, supports), indices(2, queries), True)


def regress(backend, head, ways, shots):
    table, classes = Table(torch.zeros(9, 640), 1.0), ClassTensors(None, indices(5), indices(5))
    plan = backend.plan_method((head,), Workload(2, ways, shots, 15, True, classes, classes), 640)
    query = indices(2, ways, 15)
    plan.score(table, table, indices(2, ways, shots[-1]), query, shots, query.int())


def differentiate(backend, mode, metric, ways, dim, dtype, temperature=None):
    rows, labels = torch.zeros(64, 150, dim, dtype=dtype), indices(64, 150)
    query = None if mode == op.PROTOTYPES else rows
    query_labels = labels if mode > op.LOGITS else None
    batch = op.make_batch(rows, query, temperature, labels, query_labels, ways, mode, metric, 1.0)
    saved, output = torch.zeros(1, dtype=batch.real_dtype), batch.new_output()
    backend.forward(batch, saved, output, None if query_labels is None else saved)
    backend.backward(batch, saved, output, [rows, query, temperature])


def train(backend, ways, dim, cosine_scale):
    features, weights = torch.zeros(2, ways, dim), torch.zeros(2, ways, dim + 1)
    descent = Descent(0.01, 0.9, 0.9, 1e-3, cosine_scale)
    backend.train_heads(features, indices(2, ways), weights, indices(1, ways).int(), descent)


def launch_largest(backend):
    sample(backend, indices(5))
    backend.hash_rows(torch.zeros(9, 640))
    backend.renumber(*[torch.arange(2000).repeat(2, 1)] * 2)  # valid, as no kernel runs to say so
    score(backend, 5, tuple(range(1, 11)), 15, 640, torch.float32)
    score(backend, 50, (1, 5, 20), 10, 768, torch.float32)
    regress(backend, Step("kernel", {"gamma": 2.0, "alpha": 0.3}), 20, (1, 3))
    differentiate(backend, op.LOGITS, op.EUCLIDEAN, 20, 1600, torch.float32, torch.ones(()))
    differentiate(backend, op.MEAN, op.SQEUCLIDEAN, 20, 1600, torch.float64)
    train(backend, 20, 142, 2.0)


def launch_odd(backend):
    sample(backend, None)
    score(backend, 16, (1, 4), 15, 333, torch.float32)
    score(backend, 20, (1, 2, 3, 4, 5), 5, 64, torch.float16, predict=False)
    score(backend, 3, (37,), 15, 333, torch.bfloat16)
    score(backend, 5, (1, 5), 15, 640, torch.float64, predict=False)
    regress(backend, Step("ridge", {"alpha": 1.0}), 5, (1, 10))
    multiply(backend, 50, 75, 640, torch.float64)
    multiply(backend, 5, 0, 333, torch.float16)
    differentiate(backend, op.MEAN, op.SQEUCLIDEAN, 20, 1600, torch.float32)
    differentiate(backend, op.LOSSES, op.COSINE, 5, 33, torch.bfloat16, torch.ones(()))
    differentiate(backend, op.PROTOTYPES, op.SQEUCLIDEAN, 5, 640, torch.float16)
    train(backend, 20, 101, 2.0)
    train(backend, 1000, 640, 0.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=int)
    parser.add_argument("--odd", action="store_true")
    parser.add_argument("--products", action="store_true")
    args = parser.parse_args()

    def report(kernel, *arguments, grid, warmup, **options):
        if args.products and not kernel.__name__.startswith(WITH_PRODUCTS):
            return
        binary = build(GPUTarget("cuda", args.architecture, 32), kernel, arguments, options)
        print(json.dumps({"kernel": binary.name, **resources(binary), "options": options}))

    JITFunction.run = report
    launch = launch_odd if args.odd else launch_largest
    launch(TritonBackend(divmod(args.architecture, 10)))


if __name__ == "__main__":
    main()

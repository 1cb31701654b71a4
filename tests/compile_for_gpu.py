"""Compile every Triton kernel as its launcher would, with no GPU, and print its resources as JSON.

Run it without TRITON_INTERPRET: `python tests/compile_for_gpu.py 90`.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from fastproto.kernels import ClassTensors, Table
from fastproto.kernels import batch as op
from fastproto.kernels.gpu import TritonBackend
from fastproto.kernels.reference_descent import Descent

TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)
compiled = {}


def compile_instead_of_launching(kernel, *args, grid, warmup, **options):
    backend = make_backend(TARGET)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialisation, extra = bind(*args, **options)
    parsed, signature, constants, attributes = kernel._pack_args(
        backend, options, bound, specialisation, extra
    )
    source = ASTSource(kernel, signature, constants, attributes)
    binary = triton.compile(source, target=TARGET, options=parsed.__dict__)
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    compiled[binary.hash] = {
        "kernel": f"{binary.name} {next(iter(signature.values()))} {options}",
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": binary.metadata.shared,
        "asserts": "__assertfail" in binary.asm["ptx"],
        "tensor_cores": "mma" in binary.asm["ptx"],
    }


def launch_episodes(backend):
    for ways, shots, queries, dim, dtype in [
        (5, tuple(range(1, 11)), 15, 640, torch.float32),
        (20, (1, 2, 3, 4, 5), 5, 64, torch.float16),
        (50, (1, 5, 20), 10, 768, torch.float32),
        (3, (37,), 15, 333, torch.bfloat16),
        (2, (1,), 1, 1, torch.float64),
        (5, (1, 5), 15, 640, torch.float64),
        (50, (1, 5), 15, 640, torch.float64),
        (3, (1, 5), 15, 333, torch.float32),
        (30, (1, 2), 5, 333, torch.float32),
    ]:
        support, query = (torch.zeros(2, ways, n, dtype=torch.int64) for n in (shots[-1], queries))
        sizes = torch.zeros(ways, dtype=torch.int64)
        classes = ClassTensors(sizes if dim % 2 else None, sizes, sizes)
        backend.sample_episodes(classes, 2**62, 0, support, query)
        table = Table(torch.zeros(9, dim, dtype=dtype), 1.0)
        for predictions in [None, query.int()][: 1 + (dtype == torch.float32)]:
            backend.score_episodes(table, table, support, query, shots, predictions)


def launch_losses(backend):
    for mode, metric, ways, dim, dtype, learned in [
        (op.MEAN, op.SQEUCLIDEAN, 20, 1600, torch.float32, False),
        (op.LOSSES, op.EUCLIDEAN, 5, 33, torch.bfloat16, True),
        (op.LOGITS, op.COSINE, 60, 64, torch.float16, True),
        (op.SUM, op.SQEUCLIDEAN, 2, 1, torch.float64, False),
        (op.PROTOTYPES, op.SQEUCLIDEAN, 5, 640, torch.float16, False),
    ]:
        rows, labels = torch.zeros(64, 150, dim, dtype=dtype), torch.zeros(64, 150).long()
        query, asked = (
            (None if mode == op.PROTOTYPES else rows),
            (labels if mode > op.LOGITS else None),
        )
        temperature = torch.ones(()) if learned else None
        batch = op.make_batch(rows, query, temperature, labels, asked, ways, mode, metric, 1.0)
        saved, output = torch.zeros(1, dtype=batch.real_dtype), batch.new_output()
        backend.forward(batch, saved, output, None if asked is None else saved)
        backend.backward(batch, saved, output, [rows, query, temperature])


def launch_heads(backend):
    for ways, dim, scale in [(5, 27, 0.0), (20, 101, 2.0)]:
        features, weights = torch.zeros(2, ways * 5, dim), torch.zeros(2, ways, dim + 1)
        order = torch.zeros(3, ways * 5, dtype=torch.int32)
        backend.train_heads(
            features, order.long(), weights, order, Descent(0.01, 0.9, 0.9, 1e-3, scale)
        )


JITFunction.run = compile_instead_of_launching
launch_episodes(TritonBackend())
launch_losses(TritonBackend())
launch_heads(TritonBackend())
print(json.dumps(list(compiled.values()), indent=1))

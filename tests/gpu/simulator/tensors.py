"""CPU tensors that pose as CUDA tensors, and keep CUDA's rules.

`Calls` sees torch's Python functions, and turns a request for "cuda" into a call on the CPU. `Ops`
sees the operators that such a call comes down to. It checks them, and marks what they allocate.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .device import gpu, replaced
from .graphs import run_on_gpu, tensors_in

CUDA = torch.device("cuda", 0)
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host needs their value, the size of their output, or their solver's status.
WAITING = {
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2",
    "unique_dim", "unique_consecutive", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd",
}  # fmt: skip
WITHOUT_A_KERNEL = ("empty", "new_empty", "_unsafe_view", "set_", "resize_", "_record_function")
ACROSS_DEVICES = {"copy_", "set_", "_has_compatible_shallow_copy_type"}


class Calls(TorchFunctionMode):
    named_gpu = None  # whether the call in progress named the GPU or the host; None if neither
    given_gpu = False  # whether it was given a tensor on the GPU

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in ("device", "_parse_to", "__get__", "__set__", "backward", "grad"):
            return function(*args, **kwargs)
        if name in ("to", "cuda", "cpu"):
            return _move(name, *args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if name in ("numpy", "__array__", "tolist") and gpu.holds(args[0]):
            if name != "tolist" and not kwargs.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            return function(_move("cpu", args[0]), *args[1:], **kwargs)
        named = None if kwargs.get("device") is None else _is_gpu(kwargs["device"])
        if kwargs.pop("pin_memory", False) and named:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        if named:
            kwargs["device"] = "cpu"
        given = any(map(gpu.holds, tensors_in(args, kwargs)))
        with replaced(Calls, "named_gpu", named), replaced(Calls, "given_gpu", given):
            return function(*args, **kwargs)


def _is_gpu(device):
    device = torch.device(device)
    if device.type == "cuda" and device.index:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device.type == "cuda"


def _move(name, tensor, *args, copy=False, **kwargs):
    args = args if name == "to" else (name,)
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor):
        device = args[0].device
    to_gpu = gpu.holds(tensor) if device is None else _is_gpu(device)
    crosses = to_gpu != gpu.holds(tensor)
    if crosses and tensor.numel():
        (gpu.launch if non_blocking else gpu.sync)("upload" if to_gpu else "download")
    device = None if to_gpu else device
    with replaced(Calls, "named_gpu", to_gpu):
        return tensor.to(device, dtype, copy=copy or crosses, memory_format=layout)


class Ops(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        inputs = tensors_in(args, kwargs)
        there = [x for x in inputs if gpu.holds(x)]
        here = [x for x in inputs if not gpu.holds(x)]
        if there and here:
            _check_mixed(op, name, args[0], here)
        on_gpu = Calls.named_gpu
        if on_gpu is None:  # what a call allocates for itself goes where its arguments are
            on_gpu = bool(there) or (Calls.given_gpu and (name == "lift_fresh" or not here))
        if name == "lift_fresh" and on_gpu:  # Python's numbers have become a tensor
            gpu.take(args[0])
            if args[0].ndim:
                gpu.sync("upload")
        if there and (name in WAITING or _has_mask(name, args) or _repeats(name, kwargs)):
            gpu.sync(name)
        elif there and on_gpu and name == "copy_" and here:
            gpu.sync("copy")
        elif on_gpu and not (
            op.is_view or name.startswith(WITHOUT_A_KERNEL) or _uploads(name, here)
        ):
            gpu.launch(name)

        with torch._C.DisableTorchFunction():
            if not on_gpu or op.is_view:
                return op(*args, **kwargs)
            writes = op._schema.is_mutable or name == "native_batch_norm"
            result = run_on_gpu(lambda: op(*args, **kwargs), inputs if writes else [])
            known = {x.untyped_storage()._cdata for x in inputs if torch._C._has_storage(x)}
            for output in filter(torch._C._has_storage, tensors_in(result)):
                if output.untyped_storage()._cdata not in known:
                    gpu.take(output)
            return result


def _check_mixed(op, name, first, on_host):
    """CUDA takes from the host only indices, and single numbers in elementwise operators."""
    if name in ACROSS_DEVICES:
        return
    if name in INDEXING and gpu.holds(first):
        if all(x.ndim == 0 or not x.is_floating_point() for x in on_host):
            gpu.sync("upload")
            return
    elif torch.Tag.pointwise in op.tags or name.startswith(("masked_fill", "fill", "where")):
        writes_to_host = op._schema.is_mutable and not gpu.holds(first)
        if not writes_to_host and all(x.ndim == 0 for x in on_host):
            return
    raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")


def _has_mask(name, args):
    return name in INDEXING and any(x.dtype == torch.bool for x in tensors_in(args[1]))


def _repeats(name, kwargs):
    return name == "repeat_interleave" and kwargs.get("output_size") is None


def _uploads(name, on_host):
    return name == "_to_copy" and bool(on_host)  # `_move` has counted it


def install():
    for name, value in {"device": CUDA, "is_cuda": True, "is_cpu": False}.items():
        real = getattr(torch._C.TensorBase, name).__get__
        setattr(Tensor, name, property(lambda x, v=value, r=real: v if gpu.holds(x) else r(x)))
    from_dlpack, run_backward = torch.from_dlpack, torch.autograd._engine_run_backward
    torch.from_dlpack = lambda x: x.detach() if gpu.holds(x) else from_dlpack(x)

    def backward(outputs, *args, **kwargs):  # the engine runs outside the caller's function modes
        with replaced(Calls, "given_gpu", any(map(gpu.holds, outputs))), Calls():
            return run_backward(outputs, *args, **kwargs)

    torch.autograd._engine_run_backward = backward
    Calls().__enter__()
    Ops().__enter__()

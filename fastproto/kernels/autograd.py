"""The differentiable op, as torch sees it.

Eager calls reach the kernels through a plain Function, which costs a third of what a registered op
does. Tracers get the registered ops, and what needs a differentiable backward gets the reference.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from fastproto.kernels import backend_for, reference_loss
from fastproto.kernels.batch import ARGUMENTS, Batch, make_batch
from fastproto.kernels.operands import Gradients
from fastproto.kernels.reference import LossKernels
from fastproto.kernels.tracing import PLAIN, is_traced

_DENSE = torch.contiguous_format


def run(batch: Batch, with_accuracy: bool = False) -> tuple[Tensor, Tensor | None]:
    """Return the batch's output and, if asked, its accuracy."""
    support = batch.support
    if torch._C._are_functorch_transforms_active() or not (support.is_cpu or support.is_cuda):
        return _run_reference(batch)
    if is_traced(support) or (batch.query is not None and type(batch.query) not in PLAIN):
        return _forward_op(*batch[:ARGUMENTS])[:2]
    backend = backend_for(support.device)
    if not isinstance(backend, LossKernels) or torch.autograd.forward_ad._current_level >= 0:
        return _run_reference(batch)
    accuracy = support.new_empty((), dtype=batch.real_dtype) if with_accuracy else None
    if torch.is_grad_enabled():
        call = batch, backend, accuracy
        return _Eager.apply(support, batch.query, batch.learned_temperature, call), accuracy
    return _kernel_output(backend, batch, accuracy)[0], accuracy


def renumber(labels: Tensor, query_labels: Tensor | None) -> tuple[Tensor, Tensor | None, int]:
    """Return both labels as places among each episode's sorted classes, and the most classes."""
    if is_traced(labels):
        return reference_loss.renumber(labels, query_labels)
    return backend_for(labels.device).renumber(labels, query_labels)


def _kernel_output(
    backend: LossKernels, batch: Batch, accuracy: Tensor | None
) -> tuple[Tensor, Tensor]:
    saved = batch.support.new_empty(batch.layout.size, dtype=batch.real_dtype)
    output = batch.new_output()
    backend.forward(batch, saved, output, accuracy)
    return output, saved


def _run_reference(batch: Batch) -> tuple[Tensor, Tensor | None]:
    reference_loss.check_labels(batch)
    return reference_loss.forward(batch)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, support: Any, query: Any, temperature: Any, call: Any) -> Tensor:
        batch, backend, accuracy = call
        output, saved = _kernel_output(backend, batch, accuracy)
        ctx.save_for_backward(saved, *batch[:5])
        ctx.rest = batch[5:], backend
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (saved, *tensors), (settings, backend) = ctx.saved_tensors, ctx.rest
        batch, wanted = Batch._make((*tensors, *settings)), ctx.needs_input_grad
        if _needs_reference(grad):
            return *_reference_gradients(batch, grad, wanted[:3]), None
        return *_kernel_gradients(backend, batch, saved, grad, wanted), None


def _needs_reference(grad: Tensor) -> bool:
    """Return whether backward is itself differentiated or batched, which a kernel would hide."""
    if torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return True
    return torch._C._functorch.is_legacy_batchedtensor(grad)


def _reference_gradients(batch: Batch, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
    keep_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the inputs apart, should one be made from another or be the same tensor.
        inputs: list[Any] = [None if x is None else x.view_as(x) for x in batch[:3]]
        output, _ = reference_loss.forward(Batch._make([*inputs, *batch[3:]]))
    needed = [x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(output, needed, grad, create_graph=keep_graph))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _kernel_gradients(
    backend: LossKernels, batch: Batch, saved: Tensor, grad: Tensor, wanted: Sequence[bool]
) -> Gradients:
    support, query = batch.support, batch.query
    gradients: Gradients = [
        torch.empty_like(support, memory_format=_DENSE) if wanted[0] else None,
        None,
        None,
    ]
    if query is not None:
        gradients[1] = torch.empty_like(query, memory_format=_DENSE) if wanted[1] else None
        gradients[2] = saved.new_zeros(query.shape[:-1]) if wanted[2] else None
    backend.backward(batch, saved, grad.contiguous(), gradients)
    return [*gradients[:2], None if gradients[2] is None else gradients[2].sum()]


_BATCH = (
    "Tensor support, Tensor? query, Tensor? learned_temperature, Tensor support_labels, "
    "Tensor? query_labels, SymInt ways, int mode, int metric, float temperature"
)
_TAGS = (torch.Tag.needs_exact_strides,)


@torch.library.custom_op(
    "fastproto::prototypical",
    mutates_args=(),
    schema=f"({_BATCH}) -> (Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
def _forward_op(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch = make_batch(*arguments)
    accuracy = batch.support.new_zeros((), dtype=batch.real_dtype)
    # An op's outputs must not hold stray memory, so the saved state starts as zeros.
    saved, backend = accuracy.new_zeros(batch.layout.size), backend_for(accuracy.device)
    if not isinstance(backend, LossKernels):
        output, measured = _run_reference(batch)
        return output, accuracy if measured is None else measured, saved
    output = batch.new_output()
    backend.forward(batch, saved, output, accuracy)
    return output, accuracy, saved


@_forward_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch = make_batch(*arguments)
    accuracy = batch.support.new_empty((), dtype=batch.real_dtype)
    return batch.new_output(), accuracy, accuracy.new_empty(batch.layout.size)


@torch.library.custom_op(
    "fastproto::prototypical_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor saved, bool[] wanted, {_BATCH}) -> Tensor[]",
    tags=_TAGS,
)
def _backward_op(grad: Tensor, saved: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    batch = make_batch(*arguments)
    backend = cast(LossKernels, backend_for(grad.device))  # or `_differentiate_op` would not call
    gradients = _kernel_gradients(backend, batch, saved, grad, wanted)
    return [gradient for gradient in gradients if gradient is not None]


@_backward_op.register_fake
def _(grad: Tensor, saved: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    return [
        x.new_empty(x.shape) for x, is_wanted in zip(arguments, wanted, strict=False) if is_wanted
    ]


def _set_up_op(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[2], *inputs[:5])
    ctx.settings = inputs[5:]


def _differentiate_op(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    saved, *tensors = ctx.saved_tensors
    batch, wanted = make_batch(*tensors, *ctx.settings), list(ctx.needs_input_grad[:3])
    if grad is None:
        gradients: Gradients = [None] * 3
    elif _needs_reference(grad) or not isinstance(backend_for(grad.device), LossKernels):
        gradients = _reference_gradients(batch, grad, wanted)
    else:
        found = iter(_backward_op(grad, saved, wanted, *batch[:ARGUMENTS]))
        gradients = [next(found) if is_wanted else None for is_wanted in wanted]
    return *gradients, *[None] * 6


_forward_op.register_autograd(_differentiate_op, setup_context=_set_up_op)

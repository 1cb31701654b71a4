"""Whether a tensor's memory can be read behind torch's back."""

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack

PLAIN = (Tensor, torch.nn.Parameter)


def is_traced(tensor: Tensor) -> bool:
    """Return whether something is watching the ops, or the tensor may have no memory to read."""
    if torch.compiler.is_compiling() or type(tensor) not in PLAIN:
        return True
    return _len_torch_dispatch_stack() > 0 or _are_functorch_transforms_active()

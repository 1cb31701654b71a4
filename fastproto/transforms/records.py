"""A step of a transform as plain settings and arrays, which hold no code."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastproto.utils.names import KINDS, Named, build_steps

# How to rebuild each type of array that a constructor may take. Parameters are tensors too.
_ARRAYS: dict[str, tuple[type, Any]] = {
    "parameter": (torch.nn.Parameter, lambda array: torch.nn.Parameter(torch.from_numpy(array))),
    "tensor": (Tensor, torch.from_numpy),
    "array": (np.ndarray, np.asarray),
}


class UnknownKindError(ValueError):
    """A file holds a user's own step, whose class has not been defined."""


def as_array(tensor: Tensor) -> np.ndarray:
    is_half = tensor.is_floating_point() and tensor.itemsize < 4
    return (tensor.float() if is_half else tensor).detach().cpu().numpy()


def describe_step(step: Named, prefix: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return what `rebuild_step` needs to call the constructor; arrays are keyed from `prefix`."""
    plain, types, arrays = {}, {}, {}
    for key, value in step.arguments.items():
        kind = next((name for name, (cls, _) in _ARRAYS.items() if isinstance(value, cls)), None)
        if kind is not None:
            types[key], arrays[prefix + key] = kind, value if kind == "array" else as_array(value)
            continue
        try:
            plain[key] = json.loads(json.dumps(value, default=np.generic.item))
        except TypeError:
            raise TypeError(
                f"{step.kind} cannot be saved, as its argument {key} is a {type(value).__name__}; "
                "a file holds numbers, text and arrays. Build modules inside the constructor"
            ) from None
    return {"kind": step.kind, "arguments": plain, "arrays": types}, arrays


def rebuild_step(stored: dict[str, Any], arrays: dict[str, np.ndarray], prefix: str) -> Any:
    """Return the step as its constructor makes it, and take its arguments out of `arrays`."""
    kind = stored.get("kind") or stored["name"].partition("(")[0]
    if kind.lower() not in KINDS:
        raise UnknownKindError(f"the step {kind!r} is unknown; import the module that defines it")
    if "kind" not in stored:  # version 1 has the name alone
        return build_steps(stored["name"])[0]
    given = {k: _ARRAYS[name][1](arrays.pop(prefix + k)) for k, name in stored["arrays"].items()}
    return KINDS[kind.lower()](**stored["arguments"], **given)

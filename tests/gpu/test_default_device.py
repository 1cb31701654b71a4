"""A program's default device does not reach into the package."""

import ast
from pathlib import Path

import pytest
import torch
from torch.utils._device import _device_constructors

import fastproto as fp
from fastproto.kernels.cpp.memory import address

PACKAGE = Path(fp.__file__).parent


def test_every_new_tensor_names_its_device():
    factories = {f"torch.{function.__name__}" for function in _device_constructors()}
    unplaced = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in factories
        and not {"device", None} & {keyword.arg for keyword in node.keywords}
    ]
    assert not unplaced, " ".join(unplaced)


def test_the_bindings_take_only_the_hosts_memory():
    with pytest.raises(ValueError, match="cannot read a tensor that is on meta"):
        address(torch.empty(3, device="meta"))
    takers = [x.name for x in (PACKAGE / "kernels/cpp").glob("*.py") if "data_ptr" in x.read_text()]
    assert takers == ["memory.py"]

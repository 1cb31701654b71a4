"""Steps by name, such as "est(dim=20)+l2+logistic(C=10)", and the one registry of their kinds."""

import ast
import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch

KINDS: dict[str, type["Named"]] = {}  # by lower-case kind

_signature: Callable[[type], inspect.Signature] = functools.cache(inspect.signature)


class Named:
    """A transform or head. Its constructor's arguments are its attributes, so a name rebuilds it.

    Defining a subclass registers it under `kind`, which for a user's class defaults to the class's
    name. The latest of a user's classes holds a kind, whenever fastproto's own are imported.
    """

    kind: ClassVar[str]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not _is_own(cls):
            cls.kind = vars(cls).get("kind", cls.__name__)
            KINDS[cls.kind.lower()] = cls
        elif "kind" in vars(cls):
            KINDS.setdefault(cls.kind, cls)

    @property
    def is_built_in(self) -> bool:
        return _is_own(type(self))

    @property
    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments that the object keeps."""
        parameters = _signature(type(self)).parameters
        return {key: getattr(self, key) for key in parameters if hasattr(self, key)}

    @property
    def name(self) -> str:
        """The kind, with the arguments that are not at their defaults."""
        parameters = _signature(type(self)).parameters
        changed = ", ".join(
            f"{key}={_spell(value)}"
            for key, value in self.arguments.items()
            if not (_is_literal(value) and _is_literal(default := parameters[key].default))
            or value != default
        )
        return f"{self.kind}({changed})" if changed else self.kind


def _is_own(cls: type) -> bool:
    return cls.__module__.startswith("fastproto.")


def _is_literal(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_literal, value))
    return value is None or isinstance(value, str | int | float | np.number)


def _spell(value: Any) -> str:
    """Return a literal as Python writes it. Arrays get a digest, which tells them apart."""
    if _is_literal(value):
        return repr(value.item() if isinstance(value, np.number) else value)
    if isinstance(value, Named):
        return f"<{value.name}>"
    if not isinstance(value, np.ndarray | torch.Tensor | torch.nn.Module):
        return f"<{getattr(value, '__name__', type(value).__name__)}>"
    digest = hashlib.blake2b(digest_size=3)
    for part in value.state_dict().values() if isinstance(value, torch.nn.Module) else [value]:
        array = part if isinstance(part, np.ndarray) else part.detach().cpu().double().numpy()
        digest.update(array.tobytes())
    return f"<{type(value).__name__} {digest.hexdigest()}>"


def kinds_of(base: type) -> dict[str, type]:
    """Return the registered kinds that derive from `base`."""
    return {kind: cls for kind, cls in KINDS.items() if issubclass(cls, base)}


def build_steps(name: str, kinds: Mapping[str, type] = KINDS) -> list[Any]:
    """Return the steps of a name. A + before a letter separates them, and "none" is no step."""
    steps = []
    for part in re.split(r"\s*\+\s*(?=[A-Za-z_])", name.strip()):
        kind, bracket, arguments = part.partition("(")
        if part.lower() == "none":
            continue
        if kind.lower() not in kinds:
            raise ValueError(f"{kind!r} in {name!r} is not one of none, {', '.join(kinds)}")
        try:
            call: Any = ast.parse(f"step{bracket}{arguments or '()'}", mode="eval").body
            values = [ast.literal_eval(value) for value in call.args]
            options = {option.arg: ast.literal_eval(option.value) for option in call.keywords}
        except (SyntaxError, ValueError, AttributeError):
            raise ValueError(
                f"{part!r} must look like est or est(dim=20, rho=0.01); "
                "a step that takes arrays is passed as an object"
            ) from None
        steps.append(kinds[kind.lower()](*values, **options))
    return steps

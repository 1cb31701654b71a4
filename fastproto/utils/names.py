"""Methods by name, such as "est(dim=20)+l2+logistic(C=10)"."""

import ast
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

_signature: Callable[[type], inspect.Signature] = functools.cache(inspect.signature)


class Named:
    """Something whose constructor's arguments are its attributes, and which a name can rebuild."""

    kind: ClassVar[str]

    @property
    def name(self) -> str:
        """The kind, with the arguments that are not at their defaults."""
        parameters = _signature(type(self)).parameters.values()
        given = [(p.name, getattr(self, p.name), p.default) for p in parameters]
        changed = ", ".join(f"{key}={value!r}" for key, value, default in given if value != default)
        return f"{self.kind}({changed})" if changed else self.kind


def build_steps(name: str, kinds: Mapping[str, type]) -> list[Any]:
    """Return the steps of a name. A + before a letter separates them, and "none" is no step."""
    steps = []
    for part in re.split(r"\s*\+\s*(?=[A-Za-z])", name.strip()):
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
            raise ValueError(f"{part!r} must look like est or est(dim=20, rho=0.01)") from None
        steps.append(kinds[kind.lower()](*values, **options))
    return steps

"""The arguments of a method's steps, as scikit-learn's nested parameters."""

from collections import Counter
from typing import Any

from fastproto.heads import Pipeline
from fastproto.methods.method import Method, MethodLike, make_method
from fastproto.transforms import L2
from fastproto.transforms.per_episode import EpisodeL2
from fastproto.utils.names import Named


def steps_of(method: Method) -> list[Any]:
    """Return steps from which `make_method` makes the same method."""
    head = method.head
    parts = [*head.steps, head.head] if isinstance(head, Pipeline) else [head]
    of_episode = [L2() if isinstance(part, EpisodeL2) else part for part in parts]
    return [*method.transform.steps, *([] if method.is_fused else of_episode)]


def nested_parameters(given: MethodLike) -> dict[str, Any]:
    """Return each step's arguments, as "kernel__gamma" and, if no other step has one, "gamma"."""
    try:
        steps = steps_of(make_method(given))
    except (TypeError, ValueError):  # scikit-learn leaves it to fit to refuse a parameter
        return {}
    return {name: steps[place].arguments[key] for name, (place, key) in _locate(steps).items()}


def with_parameters(given: MethodLike, changes: dict[str, Any]) -> MethodLike:
    """Return a method with those arguments changed. A name gives a name; `given` is left alone."""
    method = make_method(given)
    steps = steps_of(method)
    places = _locate(steps)
    for name, value in changes.items():
        if (found := places.get(name.replace("-", "_"))) is None:
            raise ValueError(f"Invalid parameter {name!r} for {method.name}; it has {list(places)}")
        place, key = found
        steps[place] = type(steps[place])(**steps[place].arguments | {key: value})
    if isinstance(given, str):
        return "+".join(step.name for step in steps)
    return steps[0] if len(steps) == 1 else steps


def _locate(steps: list[Named]) -> dict[str, tuple[int, str]]:
    """Return the place of the step and the argument that each unambiguous name stands for."""
    found = [
        (name, (place, key))
        for place, step in enumerate(steps)
        for key in step.arguments
        for name in (f"{step.kind.replace('-', '_')}__{key}", key)
    ]
    uses = Counter(name for name, _ in found)
    return {name: target for name, target in found if uses[name] == 1}

"""Per-episode transforms and then a head, as one head."""

from collections.abc import Callable, Sequence

from torch import Tensor

from fastproto.episodes.rows import State, Support
from fastproto.episodes.step import EpisodeStep
from fastproto.heads.base import Head
from fastproto.kernels import Step
from fastproto.transforms.per_episode import EpisodeTransform


class Pipeline(Head):
    """Fits each step on the output of those before it. Step i's state is under "i.name"."""

    def __init__(self, steps: Sequence[EpisodeTransform], head: Head) -> None:
        self.steps, self.head = tuple(steps), head
        self.transductive, self.dtype = head.transductive, head.dtype
        self.rotation_invariant = all(part.rotation_invariant for part in self._parts)
        self.shift_invariant = all(part.shift_invariant for part in self._parts)

    @property
    def _parts(self) -> tuple[EpisodeStep, ...]:
        return *self.steps, self.head

    @property
    def name(self) -> str:
        return "+".join(part.name for part in self._parts).removesuffix("+prototype")

    @property
    def is_built_in(self) -> bool:
        return all(part.is_built_in for part in self._parts)

    def kernel_steps(self, ways: int, shots: tuple[int, ...], dim: int) -> tuple[Step, ...] | None:
        found = [part.kernel_steps(ways, shots, dim) for part in self._parts]
        return None if None in found else tuple(step for steps in found for step in steps or ())

    def fit(self, support: Support) -> State:
        dtype, states = support.features.dtype, []
        support = _converted(support, lambda rows: rows.double())
        for step in self.steps:
            states.append(step.fit(support))
            support = _converted(support, lambda rows, step=step: step.apply(states[-1], rows))
        states.append(self.head.fit(_converted(support, lambda rows: rows.to(dtype))))
        return {f"{i}.{key}": x for i, state in enumerate(states) for key, x in state.items()}

    def logits(self, state: State, query: Tensor) -> Tensor:
        return self.head.logits(_part(state, len(self.steps)), self.transform(state, query))

    def novelty(self, state: State, query: Tensor) -> Tensor:
        return self.head.novelty(_part(state, len(self.steps)), self.transform(state, query))

    def transform(self, state: State, query: Tensor) -> Tensor:
        """Return the queries as the head gets them."""
        rows = query
        for place, step in enumerate(self.steps):
            own = _part(state, place)
            floats = (x.dtype for x in own.values() if x.is_floating_point())
            rows = step.apply(own, rows.to(next(floats, rows.dtype)))
        return rows.to(query.dtype)


def _converted(support: Support, convert: Callable[..., Tensor]) -> Support:
    names = support.class_embeddings
    return support.with_features(
        convert(support.features), None if names is None else convert(names)
    )


def _part(state: State, place: int) -> State:
    prefix = f"{place}."
    return {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}

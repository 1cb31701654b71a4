"""What a run's episodes look like, and the checks of the arguments that say so."""

from collections.abc import Iterable, Sized
from typing import Any, Literal, NamedTuple, TypeGuard

from fastproto.data.labels import ClassIndex
from fastproto.utils.checks import require_memory, whole_number

Shot = int | Literal["all"]
WAYS = 5


class Design(NamedTuple):
    ways: tuple[int, ...]  # ascending; each episode draws one of them
    shots: int  # the supports that every way has rows for
    queries: int | Literal["all"]  # a class: on average with `dirichlet`, at most in Meta-Dataset
    min_shots: int | None = None
    all_shots: bool = False  # whether a way goes on past `shots`, with all the supports that it has
    dirichlet: float | None = None
    outliers: int = 0  # classes an episode that have queries and no support
    meta_dataset: bool = False

    @property
    def ways_asked(self) -> int | tuple[int, ...]:
        return self.ways[0] if len(self.ways) == 1 else self.ways

    def ways_name(self) -> str:
        least, most = self.ways[0], self.ways[-1]
        if len(self.ways) > 1 and len(self.ways) == most - least + 1:
            return f"{least} to {most}"
        return " or ".join(map(str, self.ways))


def choose_ways(index: ClassIndex, ways: Any, outliers: int = 0) -> tuple[int, ...]:
    """Return the numbers of ways that an episode may have, in ascending order."""
    if len(index) < 2:
        raise ValueError(f"an episode needs two classes or more; there is only {index.name(0)}")
    if (most := len(index) - outliers) < 2:
        raise ValueError(f"outliers={outliers} leaves fewer than two of the {len(index)} classes")
    if ways is None:
        return (min(WAYS, most),)
    if means_all("ways", ways):
        return (most,)
    counts = []
    for count in ways if _is_several(ways) else [ways]:
        counts.append(whole_number("ways", count, 2))
        if count > most:
            asked = f"ways={count}" + f" with outliers={outliers}" * (outliers > 0)
            raise ValueError(
                f"{asked} is more than the {len(index)} classes there are to draw from"
            )
    return tuple(sorted(_distinct("ways", counts)))


def choose_shots(shots: Any, min_shots: int | None = None) -> tuple[Shot, ...]:
    """Return one shot or several as a tuple, in the order given. Each is a count or "all"."""
    if _is_several(shots) and isinstance(shots, Sized):
        require_memory(40 * len(shots), f"a list of {len(shots):,} shots", "ask for fewer")
    chosen: list[Shot] = [
        "all" if means_all("shots", k, TypeError) else whole_number("shots", k, 0)
        for k in (shots if _is_several(shots) else [shots])
    ]
    for k in chosen if min_shots is not None else ():
        if k == "all":
            raise ValueError("min_shots cannot be combined with shots='all', which takes every row")
        if k < (min_shots or 0):
            raise ValueError(f"shots={k} is below min_shots={min_shots}")
    return _distinct("shots", chosen)


def shot_counts(shots: Any) -> tuple[int, ...]:
    """Return shots for training, where each must be a count from 1 up."""
    return tuple(whole_number("shots", k) for k in choose_shots(shots))


def most_shots(shots: tuple[Shot, ...]) -> int:
    """Return the largest count. A way has one support even at shot 0, as that tells its class."""
    return max([1, *(k for k in shots if k != "all")])


def means_all(name: str, value: Any, error: type[Exception] = ValueError) -> bool:
    if isinstance(value, str) and value != "all":
        raise error(f"{name} must be an integer or 'all', not {value!r}")
    return isinstance(value, str)


def _is_several(value: Any) -> TypeGuard[Iterable[Any]]:
    is_scalar = isinstance(value, str) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_scalar


def _distinct(name: str, counts: list[Any]) -> tuple[Any, ...]:
    if not counts:
        raise ValueError(f"{name} is empty")
    if len(set(counts)) < len(counts):
        raise ValueError(f"{name} lists a count twice: {tuple(counts)}")
    return tuple(counts)

"""What the back ends' ops take and return. batch.py has those of the loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

Gradients = list[Tensor | None]  # for the support, the query and the temperature


class Table(NamedTuple):
    """Finite floating-point rows [n, D] with adjacent channels, and their largest magnitude."""

    rows: Tensor
    peak: float


class ClassTensors(NamedTuple):
    """Class c is members[starts[c]:][:sizes[c]]. All are int64; no `members` means 0, 1, 2, ..."""

    members: Tensor | None
    starts: Tensor
    sizes: Tensor


class Centres(NamedTuple):
    """A row of class c has the residual (row - rows[c]) * scales[c], in the type of these."""

    rows: Tensor
    scales: Tensor | None  # None for ones


class CentredSums(NamedTuple):
    """Of each episode's rows less their mean, in float64."""

    centre: Tensor  # that mean, [E, 1, D]
    by_class: Tensor  # [E, ways, D]
    scatter: Tensor  # [E, D, D], of which only the lower triangle need be whole


class LinearHeads(NamedTuple):
    """Each episode's logits (q - centre) . weight + bias at every shot, in float64."""

    weight: Tensor  # [E, shots, ways, D]
    bias: Tensor  # [E, shots, ways]
    centre: Tensor  # [E, D], exact in the queries' type
    length_offset: float = 0  # if positive, the product is divided by |q - centre| plus it


class Workload(NamedTuple):
    """A whole call's episodes. Each way takes its rows from one class of each set."""

    episodes: int
    ways: int
    shots: tuple[int, ...]  # ascending
    queries: int
    predict: bool
    classes: ClassTensors
    pool_classes: ClassTensors
    is_padded: bool = False  # whether a slot may be empty
    outliers: int = 0  # slots an episode for queries of no class
    is_packed: bool = False  # whether batches have a `truth`, which only a CPU's may
    mean_queries: float = 0  # a way's, where many of its slots are empty

    @property
    def bytes_each(self) -> int:
        """Of one episode's row numbers and predictions."""
        slots = self.shots[-1] + self.queries
        return self.ways * (8 * slots + 4 * self.predict * self.queries * len(self.shots))


class Step(NamedTuple):
    """A built-in per-episode transform or head: its name, and its constructor's arguments."""

    kind: str
    arguments: dict[str, Any]


class Plan(NamedTuple):
    """`score` is `score_episodes` or a faster equal, to call on `step` episodes at a time."""

    score: Callable[..., tuple[Tensor, Tensor]]
    step: int
    gives_novelty: bool = False  # whether `score` also takes outliers, and novelty to fill
    route: str = ""  # for the result to name, where the back end's own name would mislead

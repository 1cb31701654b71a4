"""Everything that decides a run's result."""

from dataclasses import dataclass, fields
from typing import Any

from torch import nn

from fastproto.embedding.encoder import Encoder
from fastproto.embedding.preprocessing import Normalization
from fastproto.embedding.sizes import Size
from fastproto.training.augment import augment
from fastproto.training.backbones import BACKBONES


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of `train`, with every default filled in.

    Checkpoints store these by name, so a new field needs a default that means the old behaviour.
    """

    method: str
    backbone: str  # a built-in's name, or "module:" and the class of the user's
    size: Size
    channels: int
    normalize: Normalization | None
    bits: int | None = 16  # at which 16-bit image files are read; None if there were none
    own_pooling: bool = False  # a transformers model is read as `embed` reads it
    init: str | None = None  # the run whose weights this one started from
    rotations: bool
    augment: bool
    ways: int | None = None
    shots: tuple[int, ...] | None = None
    queries: int | None = None
    episodes: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    optimizer: str = "adam"
    learning_rate: float
    momentum: float | None = None
    weight_decay: float = 0.0
    schedule: str = "step"
    halve_every: int
    validate_every: int
    seed: int
    precision: str
    ranks: int

    @property
    def built_in(self) -> bool:
        return self.backbone in BACKBONES

    def encoder(self, backbone: nn.Module) -> Encoder:
        inputs = self.size, self.channels, self.normalize
        return Encoder(
            backbone,
            *inputs,
            augment=augment if self.augment else None,
            channels_last=self.built_in,
            own_pooling=self.own_pooling,
        )

    def describe(self) -> str:
        if self.shots is None:
            schedule = f"{self.epochs:,} epochs in batches of {self.batch_size}"
        else:
            episode = f"{self.ways}-way, {describe_shots(self.shots)}-shot, {self.queries}-query"
            schedule = f"{self.episodes:,} {episode} episodes"
        ranks = f", on each of {self.ranks} ranks" if self.ranks > 1 else ""
        return f"{self.method} on {self.backbone}: {schedule}, {self.precision}{ranks}"


# The fields that are arguments of `train`. The others follow from the images, backbone and launch.
_IMPLIED = ("channels", "own_pooling", "ranks")
OPTIONS = tuple(field.name for field in fields(Recipe) if field.name not in _IMPLIED)


def given_options(values: dict[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in OPTIONS if values.get(name) is not None}


def describe_shots(shots: tuple[int, ...]) -> str:
    if len(shots) > 1 and shots == tuple(range(shots[0], shots[-1] + 1)):
        return f"{shots[0]}-{shots[-1]}"
    return ",".join(map(str, shots))

"""Training and scoring a study's networks, each only once."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from fastproto import __version__
from fastproto.embedding.datasets import conventions_of
from fastproto.embedding.images import ImageSet
from fastproto.io.atomic import atomic_write
from fastproto.training.defaults import choose_recipe, class_sizes
from fastproto.training.extraction import extract
from fastproto.training.loop import train
from fastproto.training.recipe import Recipe, describe_shots, given_options
from fastproto.training.validation import fitted_protocol
from fastproto.utils.distributed import on_first_rank

Scores = dict[str, Any]  # of one network, as JSON holds them


def run_name(recipe: Recipe) -> str:
    shots = f"-{describe_shots(recipe.shots)}shot" if recipe.shots else ""
    return f"{recipe.method}-{recipe.backbone}{shots}"


@dataclass(frozen=True)
class Lab:
    """Keeps each network in out/<run name>/seed<n>, where the two studies can share it."""

    images: ImageSet
    out: Path
    seeds: tuple[int, ...]
    options: dict[str, Any]  # of `train`, for every network
    test_episodes: int
    compile: bool | None
    device: torch.device
    progress: bool

    def recipe(self, without: Iterable[str] = (), **options: Any) -> Recipe:
        """Return a complete recipe, so that no stored run's settings can stand in for a default."""
        shared = {name: value for name, value in self.options.items() if name not in without}
        return choose_recipe(self.images, self.device, shared | options)

    def protocol(self, part: str, shots: Sequence[int]) -> dict[str, Any]:
        """Return the arguments of `evaluate` for one part's classes."""
        usual = conventions_of(self.images)
        turns = 4 if self.options.get("rotations", usual.rotations) else 1
        fitted = fitted_protocol(class_sizes(self.images, part) * turns, part, usual, shots)
        return fitted | {"split": part, "episodes": self.test_episodes}

    def scores(self, recipe: Recipe, score: Callable[..., Scores], **settings: Any) -> list[Scores]:
        """Return `score(bank, **settings)` for each seed's network."""
        return [self._scores(recipe, seed, score, settings) for seed in self.seeds]

    def _scores(
        self, recipe: Recipe, seed: int, score: Callable[..., Scores], settings: dict[str, Any]
    ) -> Scores:
        options = given_options(asdict(recipe))
        options.update(seed=seed, compile=self.compile, resume=True)
        folder = self.out / run_name(recipe) / f"seed{seed}"
        run = train(self.images, folder, device=self.device, progress=self.progress, **options)

        path = folder / f"{score.__name__}.json"
        key = json.dumps([__version__, asdict(run.recipe), run.step, settings])
        stored: Scores = on_first_rank(
            lambda: json.loads(path.read_text()) if path.exists() else {}
        )
        if stored.get("key") == key:
            return stored["scores"]
        bank = extract(run, self.images, device=self.device, progress=self.progress)
        scores = score(bank.to(self.device), **settings)
        on_first_rank(lambda: _write_json(path, {"key": key, "scores": scores}))
        return scores


def _write_json(path: Path, contents: object) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(contents).encode())

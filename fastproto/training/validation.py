"""Scoring a network, as it trains, on the validation classes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fastproto.embedding.datasets import Conventions, conventions_of
from fastproto.embedding.encoder import Encoder
from fastproto.embedding.extraction import encode_images
from fastproto.embedding.feed import ImageFeed
from fastproto.embedding.images import ImageSet
from fastproto.episodes.sizes import fit_defaults
from fastproto.evaluation.evaluate import evaluate
from fastproto.results.result import Result
from fastproto.training.defaults import class_sizes, require_images
from fastproto.training.journal import DivergedError
from fastproto.training.recipe import Recipe

EPISODES = 2000


class Validation:
    """The same episodes every time, at the shots that a ProtoNet trains with, or at 1 and 5."""

    def __init__(self, images: ImageSet, recipe: Recipe, device: torch.device) -> None:
        sizes, shots = class_sizes(images, "val"), recipe.shots or (1, 5)
        self._protocol = fitted_protocol(sizes, "val", conventions_of(images), shots)
        rows = images.rows("val")
        self._feed, self._labels = ImageFeed(images.images, rows, device), images.labels[rows]
        # Cross-entropy leaves the features' lengths free, and prototypes need them alike.
        self._unit_length = recipe.method != "protonet"

    def __call__(self, encoder: Encoder, step: int) -> Result:
        features = encode_images(encoder, self._feed).to(self._feed.device)
        if not features.isfinite().all():
            raise DivergedError("the features are", step)
        features = F.normalize(features) if self._unit_length else features
        return evaluate(features, self._labels, episodes=EPISODES, **self._protocol)


def fitted_protocol(
    sizes: list[tuple[int, Any]], part: str, usual: Conventions, shots: Sequence[int]
) -> dict[str, Any]:
    """Return the papers' shots, ways and queries, lowered to what these classes allow."""
    if len(sizes) < 2:
        raise ValueError(f"episodes need two {part} classes or more, and there are {len(sizes)}")
    require_images(sizes, part, shots=1, queries=1)
    most, queries = fit_defaults(min(sizes)[0], max(shots), usual.queries)
    counts, ways = sorted({min(shot, most) for shot in shots}), min(usual.test_ways, len(sizes))
    return {"shots": counts, "ways": ways, "queries": queries}

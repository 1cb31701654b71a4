"""What differs between the methods: which images a step takes, and the loss of their features."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastproto.episodes.sampled import random_key
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.nn.functional import prototypical_loss
from fastproto.training.recipe import Recipe
from fastproto.utils.distributed import rank_and_world_size


class Objective(nn.Module):
    """Its parameters, if any, are trained with the backbone's.

    Attributes:
        steps: the length of the run.
        period: the steps in the unit that the recipe counts in, an episode or an epoch.
    """

    steps: int
    period: int

    def batch(self, step: int) -> tuple[Tensor, ...]:
        """Return the images' numbers, then what `forward` needs beside their features.

        It is a pure function of the step and the rank, so that a run can resume anywhere.
        """
        raise NotImplementedError


class Episodic(Objective):
    """ProtoNet: one episode a step."""

    def __init__(self, recipe: Recipe, labels: np.ndarray) -> None:
        super().__init__()
        ways, shots, queries, episodes = recipe.ways, recipe.shots, recipe.queries, recipe.episodes
        assert ways and shots and queries and episodes  # noqa: PT018
        self.sampler = EpisodeSampler(
            labels, ways=ways, shots=shots, queries=queries, episodes=episodes, seed=recipe.seed
        )
        self.steps, self.period = episodes, 1

    def batch(self, step: int) -> tuple[Tensor, ...]:
        return (self.sampler.episode(step),)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        episode = self.sampler.split(features)
        return prototypical_loss(*episode, ways=self.sampler.ways, return_accuracy=True)


class Classification(Objective):
    """Baseline and Baseline++: cross-entropy over all the training classes."""

    def __init__(self, recipe: Recipe, labels: np.ndarray, width: int) -> None:
        super().__init__()
        assert recipe.epochs and recipe.batch_size  # noqa: PT018
        classes, targets = np.unique(labels, return_inverse=True)
        head = CosineHead if recipe.method == "baseline++" else nn.Linear
        self.head = head(width, len(classes))
        self.targets, self.seed = torch.from_numpy(targets), recipe.seed
        # The short last batch is left out, so that every step has one shape.
        self.period = len(labels) // (recipe.ranks * recipe.batch_size)
        self.steps = recipe.epochs * self.period
        self._shape = self.period, recipe.ranks, recipe.batch_size
        self._epoch, self._batches = -1, self.targets[:0]

    def batch(self, step: int) -> tuple[Tensor, ...]:
        epoch, place = divmod(step, self.period)
        if epoch != self._epoch:
            generator = torch.Generator().manual_seed(random_key(self.seed, epoch))
            order = torch.randperm(len(self.targets), generator=generator, device="cpu")
            self._epoch, self._batches = epoch, order[: np.prod(self._shape)].view(self._shape)
        rows = self._batches[place, rank_and_world_size()[0]]
        return rows, self.targets[rows]

    def forward(self, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.head(features.float())
        return F.cross_entropy(logits, targets), (logits.argmax(1) == targets).float().mean()


class CosineHead(nn.Linear):
    """Baseline++'s scores: the cosine to each class's vector, times a learned length."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes, bias=False)
        self.length = nn.Parameter(self.weight.detach().norm(dim=1))
        self.scale = 2 if classes <= 200 else 10

    def forward(self, features: Tensor) -> Tensor:
        directions = features / (features.norm(dim=1, keepdim=True) + 1e-5)
        return F.linear(directions, F.normalize(self.weight)) * (self.scale * self.length)


def build_objective(recipe: Recipe, labels: np.ndarray, width: int) -> Objective:
    if recipe.method == "protonet":
        return Episodic(recipe, labels)
    return Classification(recipe, labels, width)

"""In place of easyfsl's `PrototypicalNetworks` and `TaskSampler`."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastproto.compat._means import logits_from
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.nn import functional


class PrototypicalNetworks(torch.nn.Module):
    """Logits are minus the unsquared distance. Features are centred, normalised, then averaged."""

    def __init__(
        self,
        backbone: torch.nn.Module | None = None,
        use_softmax: bool = False,
        feature_centering: Tensor | None = None,
        feature_normalization: float | None = None,
    ) -> None:
        super().__init__()
        self.backbone = torch.nn.Identity() if backbone is None else backbone
        self.use_softmax, self.feature_normalization = use_softmax, feature_normalization
        self.feature_centering: Tensor | None
        self.register_buffer("feature_centering", feature_centering, persistent=False)
        self.prototypes = self.support_features = self.support_labels = torch.empty(0)

    @staticmethod
    def is_transductive() -> bool:
        return False

    def compute_features(self, images: Tensor) -> Tensor:
        features = self.backbone(images)
        if self.feature_centering is not None:
            features = features - self.feature_centering
        if self.feature_normalization is None:
            return features
        return torch.nn.functional.normalize(features, self.feature_normalization, dim=1)

    def process_support_set(self, support_images: Tensor, support_labels: Tensor) -> None:
        features, ways = self.compute_features(support_images), len(set(support_labels.tolist()))
        self.prototypes = functional.prototypes(features, support_labels, ways=ways)
        self.support_features, self.support_labels = features, support_labels

    def forward(self, query_images: Tensor) -> Tensor:
        if self.prototypes.numel() == 0:
            raise ValueError("there are no prototypes yet; call process_support_set first")
        logits = logits_from(self.prototypes, self.compute_features(query_images), "euclidean")
        return logits.softmax(-1) if self.use_softmax else logits


class TaskSampler(torch.utils.data.Sampler[list[int]]):
    """Yields each task's items class by class. `random.seed` governs it, as it does easyfsl's."""

    def __init__(self, dataset: Any, n_way: int, n_shot: int, n_query: int, n_tasks: int) -> None:
        self.n_way, self.n_shot, self.n_query, self.n_tasks = n_way, n_shot, n_query, n_tasks
        self._episodes = EpisodeSampler(
            dataset.get_labels(), ways=n_way, shots=n_shot, queries=n_query, episodes=n_tasks
        )

    def __len__(self) -> int:
        return self.n_tasks

    def __iter__(self) -> Iterator[list[int]]:
        first = random.getrandbits(40)
        for number in range(first, first + self.n_tasks):
            support, _, query, _ = self._episodes.split(self._episodes.episode(number))
            by_class = [support.view(self.n_way, -1), query.view(self.n_way, -1)]
            yield torch.cat(by_class, 1).flatten().tolist()

    def episodic_collate_fn(
        self, input_data: Sequence[tuple[Tensor, Any]]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, list[int]]:
        """Return support images and labels, query images and labels, and each label's class."""
        size = self.n_shot + self.n_query
        supports = [image for i, (image, _) in enumerate(input_data) if i % size < self.n_shot]
        queries = [image for i, (image, _) in enumerate(input_data) if i % size >= self.n_shot]
        labels = torch.arange(self.n_way)
        return (
            torch.stack(supports),
            labels.repeat_interleave(self.n_shot),
            torch.stack(queries),
            labels.repeat_interleave(self.n_query),
            [int(label) for _, label in input_data[::size]],
        )

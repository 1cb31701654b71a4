"""In place of easyfsl's `FewShotClassifier`, `PrototypicalNetworks` and `TaskSampler`."""

import random
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fastproto.compat._means import logits_from
from fastproto.data.arrays import Labels
from fastproto.data.labels import ClassIndex
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.nn import functional

GENERIC_TYPING_ERROR_MESSAGE = "each item of the dataset must be a tensor and an integer label"


def compute_prototypes(support_features: Tensor, support_labels: Tensor) -> Tensor:
    """Return the mean [C, ...] of the features [n, ...] for each of the labels 0 to C - 1."""
    rows, ways = support_features.flatten(1), len(set(support_labels.tolist()))
    means = functional.prototypes(rows, support_labels, ways=ways)
    return means.view(ways, *support_features.shape[1:])


class FewShotClassifier(torch.nn.Module):
    """The base of a method. Features are centred, normalised, then averaged."""

    feature_centering: Tensor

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
        centre = torch.tensor(0, device="cpu") if feature_centering is None else feature_centering
        self.register_buffer("feature_centering", centre, persistent=False)
        self.prototypes = self.support_features = self.support_labels = torch.empty(0, device="cpu")

    def forward(self, query_images: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    @staticmethod
    def is_transductive() -> bool:
        raise NotImplementedError("a FewShotClassifier must define is_transductive")

    def compute_features(self, images: Tensor) -> Tensor:
        features = self.backbone(images) - self.feature_centering
        if self.feature_normalization is None:
            return features
        return torch.nn.functional.normalize(features, self.feature_normalization, dim=1)

    def process_support_set(self, support_images: Tensor, support_labels: Tensor) -> None:
        self.compute_prototypes_and_store_support_set(support_images, support_labels)

    def compute_prototypes_and_store_support_set(
        self, support_images: Tensor, support_labels: Tensor
    ) -> None:
        """Set `support_features`, `support_labels` and `prototypes`."""
        features = self.compute_features(support_images)
        self._raise_error_if_features_are_multi_dimensional(features)
        self.prototypes = compute_prototypes(features, support_labels)
        self.support_features, self.support_labels = features, support_labels

    def softmax_if_specified(self, output: Tensor, temperature: float = 1.0) -> Tensor:
        """Return the logits or, with `use_softmax`, the softmax of `temperature` times them."""
        return torch.softmax(output * temperature, -1) if self.use_softmax else output

    def l2_distance_to_prototypes(self, samples: Tensor) -> Tensor:
        """Return minus the unsquared distances [Q, C] from these features."""
        return logits_from(self._fitted_prototypes(), samples, "euclidean")

    def cosine_distance_to_prototypes(self, samples: Tensor) -> Tensor:
        """Return the cosine similarities [Q, C] of these features."""
        return logits_from(self._fitted_prototypes(), samples, "cosine") + 1

    def _fitted_prototypes(self) -> Tensor:
        if self.prototypes.numel() == 0:
            raise ValueError("there are no prototypes yet; call process_support_set first")
        return self.prototypes

    @staticmethod
    def _raise_error_if_features_are_multi_dimensional(features: Tensor) -> None:
        """Subclasses written for easyfsl call this by name."""
        if features.ndim != 2:
            raise ValueError(f"the backbone must give features [n, D], not {list(features.shape)}")


class PrototypicalNetworks(FewShotClassifier):
    """Logits are minus the unsquared distance."""

    def forward(self, query_images: Tensor) -> Tensor:
        features = self.compute_features(query_images)
        self._raise_error_if_features_are_multi_dimensional(features)
        return self.softmax_if_specified(self.l2_distance_to_prototypes(features))

    @staticmethod
    def is_transductive() -> bool:
        return False


class HasLabels(Protocol):
    def get_labels(self) -> Labels: ...


class TaskSampler(torch.utils.data.Sampler[list[int]]):
    """Yields each task's items class by class. `random.seed` governs it, as it does easyfsl's.

    A change to `n_way`, `n_shot` or `n_query` holds from the next task, and one to `n_tasks` or
    `items_per_label` from the next pass.
    """

    def __init__(
        self, dataset: HasLabels, n_way: int, n_shot: int, n_query: int, n_tasks: int
    ) -> None:
        self.n_way, self.n_shot, self.n_query, self.n_tasks = n_way, n_shot, n_query, n_tasks
        index = ClassIndex.from_labels(dataset.get_labels())
        classes = zip(
            index.names.tolist(), np.split(index.rows(), index.sizes.cumsum()), strict=False
        )
        self.items_per_label: dict[Any, list[int]] = {name: x.tolist() for name, x in classes}
        self._episodes()  # refuses too few classes or items now

    def __len__(self) -> int:
        return self.n_tasks

    def __iter__(self) -> Iterator[list[int]]:
        first, shape = random.getrandbits(40), None
        for number in range(first, first + self.n_tasks):
            if shape != (shape := (self.n_way, self.n_shot, self.n_query)):
                episodes, items = self._episodes()
            support, query = np.split(episodes.episode(number).numpy(), [self.n_way * self.n_shot])
            by_class = [support.reshape(self.n_way, -1), query.reshape(self.n_way, -1)]
            yield items[np.hstack(by_class).ravel()].tolist()

    def _episodes(self) -> tuple[EpisodeSampler, np.ndarray]:
        """Return a sampler for the attributes as they are now, and the item behind each row."""
        items = list(self.items_per_label.values())
        labels = np.repeat(list(self.items_per_label), [*map(len, items)])
        sampler = EpisodeSampler(
            labels, ways=self.n_way, shots=self.n_shot, queries=self.n_query, episodes=self.n_tasks
        )
        return sampler, np.concatenate(items).astype(np.int64)

    def episodic_collate_fn(
        self, input_data: Sequence[tuple[Tensor, int | Tensor]]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, list[int]]:
        """Return support images and labels, query images and labels, and each label's class."""
        size = self.n_shot + self.n_query
        if len(input_data) != self.n_way * size:
            raise ValueError(f"a task has {self.n_way * size} items, not {len(input_data)}")
        if not all(isinstance(image, Tensor) for image, _ in input_data):
            raise TypeError(GENERIC_TYPING_ERROR_MESSAGE)
        classes = [int(label) for _, label in input_data]
        if any(label != classes[i - i % size] for i, label in enumerate(classes)):
            raise ValueError("the labels of the dataset's items differ from its get_labels()")
        supports = [image for i, (image, _) in enumerate(input_data) if i % size < self.n_shot]
        queries = [image for i, (image, _) in enumerate(input_data) if i % size >= self.n_shot]
        labels = torch.arange(self.n_way, device="cpu")
        return (
            torch.stack(supports),
            labels.repeat_interleave(self.n_shot),
            torch.stack(queries),
            labels.repeat_interleave(self.n_query),
            classes[::size],
        )

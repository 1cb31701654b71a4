"""The heads of Chen et al., "A Closer Look at Few-shot Classification", by their protocol."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastproto.episodes.span import EpisodeRows, Span, Supports
from fastproto.heads.base import Draws, Head
from fastproto.kernels import backend_for
from fastproto.kernels.reference_descent import Descent
from fastproto.kernels.splitmix import random_word
from fastproto.utils.checks import whole_number


def initial_weights(draws: Draws, query: EpisodeRows, ways: int) -> Tensor:
    """Return nn.Linear's initial weights, with the bias last: [episodes, ways, D + 1]."""
    size = ways * (query.dim + 1)
    counters = torch.arange(-(-size // 4), device=query.table.device)
    words = random_word(random_word(draws.key, draws.episodes[:, None]), counters)
    uniform = words.view(torch.int16)[:, :size].double().add_(0.5)
    return uniform.mul_(2**-15 / query.dim**0.5).unflatten(1, (ways, -1))


def batch_order(draws: Draws, epochs: int, support: EpisodeRows) -> Tensor:
    """Return a shuffle of the supports for each epoch. All episodes share it."""
    rows, device = support.numbers.shape[1], support.table.device
    words = random_word(~draws.key, torch.arange(epochs * rows, device=device))
    return words.view(epochs, rows).argsort(1).int()


class _TrainedBySGD(Head):
    def __init__(self, epochs: int = 100) -> None:
        self.epochs = whole_number("epochs", epochs)

    def _train(
        self, given: Supports, draws: Draws, features: Tensor, weights: Tensor, scale: float
    ) -> Tensor:
        descent = Descent(rate=0.01, momentum=0.9, dampening=0.9, decay=1e-3, cosine_scale=scale)
        order, trained = batch_order(draws, self.epochs, given.rows), weights.float().contiguous()
        backend_for(order.device).train_heads(
            features.float().contiguous(), given.labels, trained, order, descent
        )
        return trained.double()


# SGD only rescales the part of a class's weights that lies outside the supports' span. Both heads
# therefore train the coordinates within it and one more, which no support has, for the rest.


class Baseline(_TrainedBySGD):
    """A linear layer with a bias, trained by SGD in batches of four for `epochs` epochs."""

    kind = "baseline"

    def logits(self, given: Supports, query: EpisodeRows, draws: Draws) -> Tensor:
        span, start = Span(given.rows, centred=False), initial_weights(draws, query, given.ways)
        inside = span.lower(start[..., :-1])
        features = pad(pad(span.coordinates, (0, 1), value=1), (0, 1))  # the bias, then the rest
        weights = pad(torch.cat([inside, start[..., -1:]], 2), (0, 2), value=1)
        trained, bias, kept, _ = self._train(given, draws, features, weights, 0.0).tensor_split(
            [-3, -2, -1], 2
        )
        directions = span.lift(trained - kept * inside) + kept * start[..., :-1]
        return query.project(directions) + bias.mT


class BaselinePlusPlus(_TrainedBySGD):
    """Scaled cosines to weight-normalised class vectors, trained as `Baseline` is."""

    kind = "baseline++"

    def logits(self, given: Supports, query: EpisodeRows, draws: Draws) -> Tensor:
        span = Span(given.rows, centred=False)
        start = initial_weights(draws, query, given.ways)[..., :-1]
        inside, length = span.lower(start), start.norm(dim=2, keepdim=True)
        rest = (length.square() - inside.square().sum(2, keepdim=True)).clamp(min=1e-20).sqrt()
        features = span.coordinates / (span.coordinates.norm(dim=2, keepdim=True) + 1e-5)
        scale = 2.0 if given.ways <= 200 else 10.0
        weights = self._train(
            given, draws, pad(features, (0, 1)), torch.cat([inside, rest, length], 2), scale
        )
        vectors, kept = weights[..., :-1], weights[..., -2:-1] / rest
        directions = span.lift(vectors[..., :-1] - kept * inside) + kept * start
        directions *= scale * weights[..., -1:] / vectors.norm(dim=2, keepdim=True)
        return query.project(directions).div_(query.lengths() + 1e-5)

"""The heads of Chen et al., "A Closer Look at Few-shot Classification", by their protocol."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastproto.episodes.rows import Draws, State, Support
from fastproto.episodes.span import Span
from fastproto.heads.base import LinearHead
from fastproto.kernels import backend_for
from fastproto.kernels.reference_descent import Descent
from fastproto.kernels.splitmix import random_word
from fastproto.utils.checks import whole_number


def _draws(support: Support) -> Draws:
    return support.draws or Draws(
        0, torch.arange(len(support.labels), device=support.labels.device)
    )


def initial_weights(support: Support) -> Tensor:
    """Return nn.Linear's initial weights, with the bias last: [E, ways, D + 1]."""
    (key, episodes), size = _draws(support), support.ways * (support.dim + 1)
    counters = torch.arange(-(-size // 4), device=episodes.device)
    words = random_word(random_word(key, episodes[:, None]), counters)
    uniform = words.view(torch.int16)[:, :size].double().add_(0.5)
    return uniform.mul_(2**-15 / support.dim**0.5).unflatten(1, (support.ways, -1))


def batch_order(support: Support, epochs: int) -> Tensor:
    """Return a shuffle of places for each epoch. Episodes share it, so that they train in step."""
    rows, device = support.labels.shape[1], support.labels.device
    words = random_word(~_draws(support).key, torch.arange(epochs * rows, device=device))
    return words.view(epochs, rows).argsort(1).int()


def row_order(support: Support) -> Tensor:
    """Return which support stands at each place, [E, S].

    Without it, the same class would get the last steps in every episode, and that luck would not
    average out.
    """
    key, episodes = _draws(support)
    places = torch.arange(support.labels.shape[1], device=episodes.device)
    return random_word(random_word(key ^ 2, episodes[:, None]), places).argsort(1)


def _train(support: Support, epochs: int, features: Tensor, start: Tensor, scale: float) -> Tensor:
    descent = Descent(rate=0.01, momentum=0.9, dampening=0.9, decay=1e-3, cosine_scale=scale)
    order, weights = batch_order(support, epochs), start.float().contiguous()
    places = row_order(support)
    rows, labels = (
        features.float().take_along_dim(places[..., None], 1),
        support.labels.gather(1, places),
    )
    backend_for(order.device).train_heads(rows.contiguous(), labels, weights, order, descent)
    return weights.double()


# SGD only rescales the part of a class's weights that lies outside the supports' span. Both heads
# therefore train the coordinates within it and one more, which no support has, for the rest.


class Baseline(LinearHead):
    """A linear layer with a bias, trained by SGD in batches of four for `epochs` epochs."""

    kind, widens_supports = "baseline", True

    def __init__(self, epochs: int = 100) -> None:
        self.epochs = whole_number("epochs", epochs)

    def fit(self, support: Support) -> State:
        span, start = Span(support.features), initial_weights(support)
        inside = span.lower(start[..., :-1])
        features = pad(pad(span.coordinates, (0, 1), value=1), (0, 1))  # the bias, then the rest
        weights = pad(torch.cat([inside, start[..., -1:]], 2), (0, 2), value=1)
        weights = _train(support, self.epochs, features, weights, 0.0)
        trained, bias, kept, _ = weights.tensor_split([-3, -2, -1], 2)
        weight = span.lift(trained - kept * inside) + kept * start[..., :-1]
        centre = support.features[:, :1].double()
        return {"centre": centre, "weight": weight, "bias": bias.mT + centre @ weight.mT}


class BaselinePlusPlus(LinearHead):
    """Scaled cosines to weight-normalised class vectors, trained as `Baseline` is."""

    kind, widens_supports, length_offset = "baseline++", True, 1e-5

    def __init__(self, epochs: int = 100) -> None:
        self.epochs = whole_number("epochs", epochs)

    def fit(self, support: Support) -> State:
        span, start = Span(support.features), initial_weights(support)[..., :-1]
        inside, length = span.lower(start), start.norm(dim=2, keepdim=True)
        rest = (length.square() - inside.square().sum(2, keepdim=True)).clamp(min=1e-20).sqrt()
        features = pad(
            span.coordinates / (span.coordinates.norm(dim=2, keepdim=True) + self.length_offset),
            (0, 1),
        )
        scale = 2.0 if support.ways <= 200 else 10.0
        weights = _train(
            support, self.epochs, features, torch.cat([inside, rest, length], 2), scale
        )
        vectors, kept = weights[..., :-1], weights[..., -2:-1] / rest
        weight = span.lift(vectors[..., :-1] - kept * inside) + kept * start
        weight *= scale * weights[..., -1:] / vectors.norm(dim=2, keepdim=True)
        centre, bias = torch.zeros_like(weight[:, :1]), torch.zeros_like(weight.mT[:, :1])
        return {"centre": centre, "weight": weight, "bias": bias}

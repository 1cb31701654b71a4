"""Batched PyTorch for the heads that iterate, on Gram matrices. head_rivals.py has the terms."""

from collections.abc import Callable, Sequence

import torch
from head_rivals import diagonal, identity, one_hot, project, stacked
from torch import Tensor
from torch.nn.functional import normalize


def logistic(support: Tensor, query: Tensor, ways: int, shots: Sequence[int]) -> Tensor:
    """Newton's method with conjugate gradients, each shot starting from the one before."""
    whole, mixes, biases = support @ support.mT, [], []
    for k in shots:
        gram = whole[:, : k * ways, : k * ways]
        to_mean = gram.mean(1, keepdim=True)
        gram = gram - to_mean - to_mean.mT + to_mean.mean(2, keepdim=True)
        # A constant feature stands for the bias, so that it too is a mix of the supports.
        constant = (2 * diagonal(gram).mean(1) + ways)[:, None, None]
        start = gram.new_zeros(len(gram), ways, k * ways)
        if mixes:
            start[..., : mixes[-1].shape[2]] = mixes[-1]
        solved = minimise(gram + constant / (k * ways), start, one_hot(ways, k, gram))
        mixes.append(solved - solved.mean(2, keepdim=True))
        biases.append(solved.mean(2, keepdim=True) * constant - mixes[-1] @ to_mean.mT)
    return project(stacked(mixes), support, query).add_(torch.stack(biases, 1))


def minimise(gram: Tensor, mixes: Tensor, labels: Tensor) -> Tensor:
    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum((1, 2), keepdim=True)

    penalty, tolerance = 1 + (len(labels) == 2), 1e-8 if gram.dtype == torch.float32 else 1e-18
    centring, logits = penalty * (identity(gram.shape[1], gram) - 1 / gram.shape[1]), mixes @ gram
    for _ in range(40):
        probabilities = logits.softmax(1)
        residual = labels - probabilities - mixes @ centring
        direction, change = residual, residual @ gram
        size = dot(residual, change)
        goal = tolerance * dot(mixes, logits)
        if (size <= goal).all():
            break
        step, enough = torch.zeros_like(mixes), torch.maximum(size / 100, goal / 2)
        for _ in range(30):
            if not (is_going := size > enough).any():
                break
            flows = probabilities * change
            flows.addcmul_(probabilities, flows.sum(1, keepdim=True), value=-1)
            curved = flows.add_(direction @ centring)
            length = (size / dot(curved, change)).where(is_going, 0)
            step.addcmul_(length, direction)
            residual = residual.addcmul(length, curved, value=-1)
            earlier, size = size, dot(residual, products := residual @ gram)
            kept = (size / earlier).where(is_going, 0)
            direction, change = residual.addcmul(kept, direction), products.addcmul_(kept, change)
        # Capping the change of a logit takes the place of a line search.
        change = step @ gram
        length = (4 / change.abs().amax((1, 2), keepdim=True)).clamp_(max=1)
        mixes, logits = mixes.addcmul(length, step), logits.addcmul_(length, change)
    return mixes


def sgd_step(
    cosine: bool, state: Tensor, velocity: Tensor, batch: Tensor, intake: Tensor, *given: Tensor
) -> Tensor:
    """Update `state` and `velocity`, and return the factor [ways, 1, E] on each way's products.

    Episodes are the last axis, so that every operation runs along them. A way's state [2n + 2] is
    its products with the supports, its mix of them, its share of its first weights, and a gain.
    """
    (gram, first, lengths, labels), n = given, len(given[0])
    products, scale = state.index_select(1, batch), state.new_ones(len(state), 1, 1)
    if cosine:
        squares = (state[:, :n] + state[:, -2:-1] * first).mul_(state[:, n:-2]).sum(1, True)
        norms = squares.add_((state[:, -2:-1] * lengths).square_()).sqrt_()
        scale = 2 * state[:, -1:] / norms
    gradients = (products * scale).softmax(0).sub_(labels[:, batch]).mul_(intake / len(batch))
    velocity.mul_(0.9).addcmul_(state, intake, value=1e-3)
    if cosine:
        along = (gradients * products).sum(1, keepdim=True).div_(norms)
        velocity[:, -1:].add_(along, alpha=2)
        velocity[:, :-1].addcmul_(state[:, :-1], along * scale / norms, value=-1)
        gradients *= scale
    for place, row in enumerate(gram.index_select(0, batch)):
        velocity[:, :n].addcmul_(gradients[:, place, None], row)
    velocity[:, n:-2].index_add_(1, batch, gradients)
    state.sub_(velocity, alpha=0.01)
    return scale


def by_sgd(
    cosine: bool,
    support: Tensor,
    query: Tensor,
    ways: int,
    shots: Sequence[int],
    step: Callable[..., Tensor] = sgd_step,
) -> Tensor:
    """Baseline and Baseline++. A way's weights are a mix of the supports and its first weights."""
    episodes, _, dim = support.shape
    start = support.new_empty(episodes, ways, dim).uniform_(-(dim**-0.5), dim**-0.5)
    if cosine:
        support, query = normalize(support, dim=2), normalize(query, dim=2)
    whole, products, scores = support @ support.mT + (not cosine), start @ support.mT, []
    for k in shots:
        n, intakes = k * ways, [whole.new_tensor(1.0), whole.new_tensor(0.1)]
        parts = whole[:, :n, :n], products[..., :n], start.norm(dim=2, keepdim=True)
        gram, first, lengths = (x.movedim(0, -1).contiguous() for x in parts)
        state = torch.cat([first, 0 * first, torch.ones_like(lengths), lengths], 1)
        velocity, given = 0 * state, (gram, first, lengths, one_hot(ways, k, gram)[..., None])
        batches = (x for _ in range(100) for x in torch.randperm(n, device=gram.device).split(4))
        for count, batch in enumerate(batches):  # the first step fills the momentum undamped
            scale = step(cosine, state, velocity, batch.clone(), intakes[count > 0], *given)
        mixes, kept, scale = (x.movedim(-1, 0) for x in (state[:, n:-2], state[:, -2:-1], scale))
        weights = torch.baddbmm(kept * start, mixes, support[:, :n]) * scale
        scores.append(torch.baddbmm(mixes.sum(2, keepdim=True) * (not cosine), weights, query.mT))
    return torch.stack(scores, 1)

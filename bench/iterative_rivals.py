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
    cosine: bool,
    state: list[Tensor],
    velocities: list[Tensor],
    batch: Tensor,
    intake: Tensor,
    given: tuple[Tensor, ...],
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """Return the next state and velocities, and the factor [ways, 1, E] on each way's products.

    Episodes are the last axis, so that every operation runs along them. A way's state is its
    products with the supports, its mix of them, its share of its first weights, and its gain.
    """
    (products, mixes, kept, gain), (gram, first, lengths, labels) = state, given
    logits, scale, decay, along = products[:, batch], torch.ones_like(gain), 1e-3 * intake, 0 * gain
    if cosine:
        squares = (torch.addcmul(products, kept, first) * mixes).sum(1, keepdim=True)
        norms = (squares + (kept * lengths).square()).sqrt()
        scale = 2 * gain / norms
    gradients = ((logits * scale).softmax(0) - labels[:, batch]) * (intake / len(batch))
    if cosine:
        along = (gradients * logits).sum(1, keepdim=True) / norms
        decay, gradients = decay - along * scale / norms, gradients * scale
    pushes = [decay * products, decay * mixes, decay * kept, 1e-3 * intake * gain + 2 * along]
    rows, picks = gram[batch], identity(len(gram), gram)[batch, :, None]
    for place in range(len(batch)):
        pushes[0] = pushes[0].addcmul_(gradients[:, place, None], rows[place])
        pushes[1] = pushes[1].addcmul_(gradients[:, place, None], picks[place])
    velocities = [push.add_(old, alpha=0.9) for push, old in zip(pushes, velocities, strict=True)]
    return [x.sub(v, alpha=0.01) for x, v in zip(state, velocities, strict=True)], velocities, scale


def by_sgd(
    cosine: bool,
    support: Tensor,
    query: Tensor,
    ways: int,
    shots: Sequence[int],
    step: Callable[..., tuple[list[Tensor], list[Tensor], Tensor]] = sgd_step,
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
        given = gram, first, lengths, one_hot(ways, k, gram)[..., None]
        state = [first.clone(), 0 * first, torch.ones_like(lengths), lengths.clone()]
        velocities = [0 * x for x in state]
        batches = (x for _ in range(100) for x in torch.randperm(n, device=gram.device).split(4))
        for count, batch in enumerate(batches):
            intake = intakes[count > 0]  # the first step fills the momentum undamped
            state, velocities, scale = step(cosine, state, velocities, batch.clone(), intake, given)
        mixes, kept, scale = (x.movedim(-1, 0) for x in (*state[1:3], scale))
        weights = torch.baddbmm(kept * start, mixes, support[:, :n]) * scale
        scores.append(torch.baddbmm(mixes.sum(2, keepdim=True) * (not cosine), weights, query.mT))
    return torch.stack(scores, 1)

"""Penalised softmax regression for a batch of problems, in plain torch: the kernels' specification.

It runs nonlinear conjugate gradients. An iteration takes two products with the rows; logits are
linear in the weights, so the line search takes none.

Weights are [E, ways, d + 1] with the bias last, and logits are [E, ways, S].
"""

from typing import NamedTuple

import torch
from torch import Tensor

# On the error in the Hessian's norm, relative to the weights'.
TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-7}
MOST_ITERATIONS = {torch.float32: 150, torch.float64: 5000}
_LARGEST_MARGIN = {torch.float32: 60, torch.float64: 300}  # keeps exp() and its products normal
MOST_RANK = 48  # rows that the preconditioner takes exactly, for each class


def solve(rows: Tensor, labels: Tensor, penalty: float, start: Tensor) -> tuple[Tensor, bool]:
    """Return the weights of least loss + penalty |w|^2 / 2 on centred `rows` [E, S, d], and
    whether they meet the tolerance in every episode.
    """
    return _Problem(rows, labels, penalty).solve(start)


def preconditioner_rank(count: int, ways: int) -> int:
    return min(count, 2 * count // ways + 8, MOST_RANK)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((1, 2), keepdim=True)


class _Point(NamedTuple):
    """Logits less each row's own, which keeps tiny losses, and the wrong classes' probabilities."""

    margins: Tensor
    wrong: Tensor


class _Problem:
    def __init__(self, rows: Tensor, labels: Tensor, penalty: float) -> None:
        self.rows, self.own, self.penalty = rows, labels[:, None], penalty
        self.penalties = torch.nn.functional.pad(rows.new_full(rows.shape[2:], penalty), (0, 1))
        self.variances = rows.square().mean(1, keepdim=True)

    def solve(self, weights: Tensor) -> tuple[Tensor, bool]:
        dtype = weights.dtype
        point = self.point_at(self.margins(weights))
        direction, gradient = torch.zeros_like(weights), torch.zeros_like(weights)
        size = weights.new_ones(len(weights), 1, 1)
        is_going, drift = size > 0, size.clone()
        for iteration in range(MOST_ITERATIONS[dtype]):
            if (drift > 0.5).any():
                precondition, drift = _Preconditioner(self, point), torch.zeros_like(drift)
            earlier, gradient = gradient, self.gradient(weights, point)
            scaled = precondition(gradient)
            earlier_size, size = size, _dot(scaled, gradient)
            enough = TOLERANCE[dtype] ** 2 * precondition.energy(weights)
            noise = (8 * torch.finfo(dtype).eps) ** 2 * precondition.mass
            # Directions of little curvature still move unseen rows' logits, so a weak penalty
            # asks for more, as far as rounding allows.
            wanted = (2 * TOLERANCE[dtype]) ** 2 * _dot(weights * self.penalties, weights)
            is_going &= size > (
                wanted.clamp(1e-4 * enough, enough).maximum(noise) if iteration else 0
            )
            if not is_going.any():
                return weights, dtype == torch.float64 or bool((size <= enough).all())
            # Polak and Ribiere's rule, which allows for the preconditioner's changes.
            keep = ((size - _dot(scaled, earlier)) / earlier_size).clamp(min=0)
            keep = keep.where(keep * _dot(direction, gradient) < size, 0)  # or it would go uphill
            direction = (keep * direction - scaled).where(is_going, 0)
            length, point, moved = self.search(weights, point, direction, _dot(direction, gradient))
            weights, drift = (
                weights + length * direction,
                drift + (moved / precondition.mass).sqrt(),
            )
        return weights, False

    def margins(self, weights: Tensor) -> Tensor:
        logits = torch.baddbmm(weights[..., -1:], weights[..., :-1], self.rows.mT)
        return logits.sub_(logits.gather(1, self.own))

    def point_at(self, margins: Tensor) -> _Point:
        limit = _LARGEST_MARGIN[margins.dtype]
        peaks = margins.amax(1, keepdim=True)
        odds = (margins - peaks).clamp_(min=-limit).exp_().scatter_(1, self.own, 0)
        return _Point(margins, odds.div_(odds.sum(1, keepdim=True) + (-peaks).exp()))

    def gradient(self, weights: Tensor, point: _Point) -> Tensor:
        errors = point.wrong.scatter(1, self.own, -point.wrong.sum(1, keepdim=True))
        gradient = torch.cat([errors @ self.rows, errors.sum(2, keepdim=True)], 2)
        return gradient.addcmul_(weights, self.penalties)

    def search(
        self, weights: Tensor, start: _Point, direction: Tensor, first_slope: Tensor
    ) -> tuple[Tensor, _Point, Tensor]:
        """Return the step that takes most of the slope away, by Newton's method within a bracket;
        the point there; and the loss's curvature times the step's square.
        """
        change, penalised = self.margins(direction), direction * self.penalties
        fixed_slope, fixed_curvature = _dot(penalised, weights), _dot(penalised, direction)
        length, point, slope = torch.zeros_like(first_slope), start, first_slope
        low, high, is_open = length, length + torch.inf, first_slope < 0
        flows = start.wrong * change
        means = flows.sum(1, keepdim=True)
        for trial in range(60):
            curvature = (_dot(flows, change) - _dot(means, means)).clamp(min=0)
            newton = length - slope / (curvature + fixed_curvature)
            # On separable rows, Newton's step adds only 1 to the margins.
            newton = newton.where((high < torch.inf) | (trial < 2), newton.maximum(2 * length))
            middle = torch.where(high < torch.inf, (low + high) / 2, 2 * low + 1)
            is_inside = (low < newton) & (newton < high) & ((trial < 6) | (high == torch.inf))
            length = newton.where(is_inside, middle).where(is_open, length)
            point = self.point_at(torch.addcmul(start.margins, change, length))
            means = torch.mul(point.wrong, change, out=flows).sum(1, keepdim=True)
            slope = means.sum(2, keepdim=True) + fixed_slope + length * fixed_curvature
            is_open &= slope.abs() > 0.1 * first_slope.abs()
            if not is_open.any():
                break
            low, high = length.where(slope < 0, low), high.where(slope < 0, length)
        return length, point, curvature * length**2


class _Preconditioner:
    """About the inverse of each class's own block of the Hessian.

    A block is the penalty plus the rows' scatter, weighted by p (1 - p). A few rows hold most of
    that weight: the class's own, and those that it is confused with. They enter exactly, by
    Woodbury's identity, and the others by their variances. Centring on the weighted mean parts
    the bias from the weights.
    """

    def __init__(self, problem: _Problem, point: _Point) -> None:
        (episodes, ways, count), rows = point.wrong.shape, problem.rows
        errors = point.wrong.scatter(1, problem.own, point.wrong.sum(1, keepdim=True))
        curvatures = errors * (1 - errors).clamp_(min=1e-2)
        self.masses = curvatures.sum(2, keepdim=True)
        self.mass = self.masses.sum(1, keepdim=True)
        held, places = curvatures.topk(preconditioner_rank(count, ways), sorted=False)
        places += count * torch.arange(episodes, device=rows.device)[:, None, None]
        factor = torch.embedding(rows.flatten(0, 1), places)  # [E, ways, rank, d]
        self.means = (held[:, :, None] @ factor)[:, :, 0] / self.masses
        rest = (self.masses - held.sum(2, keepdim=True)).maximum(1e-4 * self.masses)
        self.diagonal = problem.penalty + self.masses * problem.variances
        self.scales = (problem.penalty + rest * problem.variances).rsqrt()
        factor.sub_(self.means[:, :, None]).mul_(held.sqrt()[..., None]).mul_(
            self.scales[:, :, None]
        )
        inner = factor @ factor.mT
        inner.diagonal(dim1=2, dim2=3).add_(1)
        self.factor, self.inverse = factor, torch.linalg.inv_ex(inner.double()).inverse.to(inner)

    def __call__(self, gradient: Tensor) -> Tensor:
        # Moving every class alike changes no probability, and the answer sums to zero over them.
        gradient = gradient - gradient.mean(1, keepdim=True)
        of_bias = gradient[..., -1:]
        step = ((gradient[..., :-1] - of_bias * self.means) * self.scales)[:, :, None]
        step = (step - step @ self.factor.mT @ self.inverse @ self.factor)[:, :, 0] * self.scales
        step = torch.cat(
            [step, of_bias / self.masses - (step * self.means).sum(2, keepdim=True)], 2
        )
        return step - step.mean(1, keepdim=True)

    def energy(self, weights: Tensor) -> Tensor:
        """Return the weights' squared length under the Hessian's diagonal."""
        return _dot(weights[..., :-1] * self.diagonal, weights[..., :-1])

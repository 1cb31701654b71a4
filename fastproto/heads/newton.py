"""Penalised softmax regression for a batch of small problems, by Newton's method with CG."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_TOLERANCE = 1e-7  # on the fall that a step promises, as a share of the objective; it is then taken
_MOST_STEPS = 200


def minimise_cross_entropy(rows: Tensor, targets: Tensor, penalty: float, start: Tensor) -> Tensor:
    """Return the weights [episodes, ways, r + 1], bias last, of least loss + penalty |w|^2 / 2.

    `rows` is [episodes, m, r], `targets` is one-hot [episodes, ways, m]; `start` has no bias.
    """
    rows, solution = pad(rows, (0, 1), value=1), pad(start, (0, 1))
    penalties = pad(rows.new_full((start.shape[2],), penalty), (0, 1))
    problem = _Problem(rows, targets, penalties)
    weights, active = problem.rescaled(solution), torch.arange(len(rows), device=rows.device)
    for _ in range(_MOST_STEPS):
        weights, unfinished = problem.newton_step(weights)
        solution[active] = weights
        if not unfinished.any():
            return solution
        if not unfinished.all():
            weights, active = weights[unfinished], active[unfinished]
            problem = _Problem(problem.rows[unfinished], problem.targets[unfinished], penalties)
    raise ValueError("the logistic head did not converge; lower C, or normalise the features (l2)")


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((1, 2), keepdim=True)


class _Problem:
    def __init__(self, rows: Tensor, targets: Tensor, penalties: Tensor) -> None:
        self.rows, self.targets, self.penalties = rows, targets, penalties
        self.columns, self.others = rows.mT.contiguous(), 1 - targets
        self.labels = targets.max(1, keepdim=True).indices

    def margins(self, weights: Tensor) -> Tensor:
        """Return the logits [episodes, ways, m] less each row's own, which keeps tiny losses."""
        logits = weights @ self.columns
        return logits.sub_(logits.gather(1, self.labels))

    def objective(self, weights: Tensor, margins: Tensor) -> Tensor:
        odds = margins.clamp(max=600).exp_().mul_(self.others).sum(1, keepdim=True)
        return odds.log1p_().sum(2, keepdim=True) + _dot(weights * self.penalties, weights) / 2

    def rescaled(self, weights: Tensor) -> Tensor:
        """Return the best multiple: on separable rows, Newton adds only 1 a step to margins."""
        margins = self.margins(weights)
        factors = weights.new_tensor([0.5, 1, 1.4, 2, 3, 5, 8])
        values = torch.cat([self.objective(f * weights, f * margins) for f in factors], 1)
        return weights * factors[values.argmin(1, keepdim=True)]

    def newton_step(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return better weights, and which episodes need more steps."""
        margins = self.margins(weights)
        shares, value = margins.softmax(1), self.objective(weights, margins)
        wrong = shares * self.others
        slopes = wrong - self.targets * wrong.sum(1, keepdim=True)
        gradient = torch.baddbmm(weights * self.penalties, slopes, self.rows)
        # Moving every bias alike changes nothing, so rounding must not point the solver that way.
        gradient -= gradient.mean(1, keepdim=True)
        step = self._solve(shares, slopes, -gradient)
        fall, change = -_dot(gradient, step), self.margins(step)
        size = torch.ones_like(value)
        for _ in range(60):
            reached = self.objective(weights + size * step, margins + size * change)
            too_far = reached > value * (1 + 1e-13) - 1e-4 * size * fall
            if not too_far.any():
                break
            size = size.where(~too_far, size / 2)
        return weights + size * step, (fall > _TOLERANCE * value).flatten()

    def _solve(self, shares: Tensor, slopes: Tensor, residual: Tensor) -> Tensor:
        """Return Hessian^-1 residual, roughly, by conjugate gradients with a diagonal scaling."""
        curvatures = slopes.abs() * (1 - slopes.abs())
        # One scaling for all classes keeps the steps summing to zero over them, as the answer does.
        diagonal = curvatures.mean(1, keepdim=True) @ self.rows.square() + self.penalties
        scaling = diagonal.clamp(min=1e-300).reciprocal()
        step, direction = torch.zeros_like(residual), residual * scaling
        size = _dot(residual, direction)
        enough = 1e-3 * size
        for _ in range(2 * residual[0].numel()):
            flows = self.margins(direction).mul_(shares)
            flows.addcmul_(shares, flows.sum(1, keepdim=True), value=-1)
            curved = torch.baddbmm(direction * self.penalties, flows, self.rows)
            curvature = _dot(direction, curved)
            length = (size / curvature).where((size > enough) & (curvature > 0), 0)
            step.addcmul_(length, direction)
            scaled = residual.addcmul_(length, curved, value=-1) * scaling
            earlier, size = size, _dot(residual, scaled)
            if not (going := size > enough).any():
                break
            direction = scaled.addcmul_((size / earlier).where(going, 0), direction)
        return step

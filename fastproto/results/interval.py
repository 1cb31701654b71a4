"""How much the accuracy would move on fresh rows of the same classes.

To first order it is a sum of independent terms, one for each unit: a row, or a group where there
are groups. A unit acts as a query and as a support, and the episodes show both effects. Even and
odd episodes estimate them apart, so that their product holds no noise from the choice of episodes.
Under a transductive method a query also acts on the other queries, which counts as a support does.
docs/protocols.md gives the measured coverage.
"""

import math
from typing import NamedTuple

import numpy as np


class Influence(NamedTuple):
    """Effects are linear in the episodes' outcomes, so those of two results can be subtracted."""

    effects: np.ndarray  # [as a query | as a support | in pairs, even | odd, shots, units]
    units: np.ndarray  # those in both halves; any other adds nothing to a product of the two
    ratios: np.ndarray  # [shots]: a guess at the variance as a support over that as a query
    quantile: float  # for 95%
    pool_ratio: float | None  # the pool's cells for each one that supports come from
    remark: str | None

    def minus(self, other: "Influence", shots: list[int]) -> "Influence | None":
        if not np.array_equal(self.units, other.units):
            return None
        ratios = np.maximum(self.ratios, other.ratios[shots])
        return self._replace(effects=self.effects - other.effects[:, :, shots], ratios=ratios)

    def half_widths(self) -> np.ndarray:
        """Return the 95% half-width that the rows cause, at each shot and then on their average."""
        average = self.effects.mean(2, keepdims=True), self.ratios.mean(keepdims=True)
        variances = self._variance(self.effects, self.ratios), self._variance(*average)
        return self.quantile * np.sqrt(np.concatenate(variances))

    def _variance(self, effects: np.ndarray, ratios: np.ndarray) -> np.ndarray:
        query, support, pairs = effects
        as_query = _sum_of_products(*query)[0].clip(0)
        # A support shares each episode with all the others, so few episodes measure it badly. A
        # figure within its noise yields to a guess.
        guess = as_query * ratios * (self.pool_ratio or 1)
        as_support = _steadied(*_sum_of_products(*support), guess).clip(0)
        most = 2 * np.sqrt(as_query * as_support)
        sums, errors = _sum_of_products(query, support[::-1])
        guess = most / 2 * (self.pool_ratio is None)
        between = _steadied(sums.sum(0), np.hypot(*errors), guess).clip(-most, most)
        total = (as_query + as_support + between).clip(0)
        # What a query and a support cause only as a pair is in the effects of both. Without a
        # pool, the two also meet the other way round. Only what is clear of noise goes.
        twice = np.subtract(*_sum_of_products(*pairs))
        twice *= 2 if self.pool_ratio is None else 1
        return total - twice.clip(0, total / 2)


def _sum_of_products(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum over units of a * b [..., units], and its standard error."""
    terms = a * b
    squares = np.einsum("...u,...u->...", terms, terms)
    return terms.sum(-1).astype(float), np.sqrt(squares, dtype=float)


def _steadied(measured: np.ndarray, error: np.ndarray, guess: np.ndarray) -> np.ndarray:
    gap = guess - measured
    return measured + gap * error**2 / np.maximum(error**2 + gap**2, 1e-300)


def student_quantile(freedom: float) -> float:
    """Return the 97.5% point of Student's t, without SciPy's slow import.

    From two degrees of freedom up, it is the Cornish-Fisher series, which is within 1%.
    """
    if freedom < 2:
        return math.tan(0.475 * math.pi)
    return float(np.polyval([1.5895, 2.5558, 2.8225, 2.3723, 1.96], 1 / freedom))

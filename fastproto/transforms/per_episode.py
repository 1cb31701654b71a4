"""Transforms that are fitted on each episode's own supports, and so need no base classes."""

import torch
from torch import Tensor

from fastproto.episodes.rows import State, Support
from fastproto.episodes.span import Span
from fastproto.episodes.step import EpisodeStep
from fastproto.kernels import Step
from fastproto.kernels.linalg import Algebra, algebra_for
from fastproto.transforms.directions import (
    FEWEST_CLASSES_FOR_L2,
    NEGLIGIBLE,
    est_directions,
    is_significant,
    lda_directions,
)
from fastproto.utils.checks import real_number


class EpisodeTransform(EpisodeStep):
    """A map of rows that `fit` learns from the supports. Any number of them may precede a head."""

    def apply(self, state: State, rows: Tensor) -> Tensor:
        """Return the images of `rows` [E, n, d], each of which depends on its own row alone."""
        raise NotImplementedError


class EpisodeL2(EpisodeTransform):
    """`l2` among per-episode transforms. As in a `Chain`, it leaves alone the few dimensions that
    EST or LDA finds for few classes.
    """

    rotation_invariant = True

    def __init__(self, follows: EpisodeTransform | None = None) -> None:
        self._follows_projection = isinstance(follows, _EpisodeProjection)

    @property
    def name(self) -> str:
        return "l2"

    def kernel_steps(self, ways: int, shots: tuple[int, ...], dim: int) -> tuple[Step, ...]:
        return () if self._is_skipped(ways) else (Step("l2", {}),)

    def fit(self, support: Support) -> State:
        return {"skipped": support.labels[:, :1]} if self._is_skipped(support.ways) else {}

    def apply(self, state: State, rows: Tensor) -> Tensor:
        return rows if "skipped" in state else torch.nn.functional.normalize(rows, dim=2)

    def _is_skipped(self, ways: int) -> bool:
        return self._follows_projection and ways < FEWEST_CLASSES_FOR_L2


class EpisodeWhiten(EpisodeTransform):
    """Centres, and whitens by W / w + `shrinkage` I, where W is the scatter within classes and w
    its mean eigenvalue. With no scatter, as at one shot, it only centres and scales.
    """

    kind, rotation_invariant, shift_invariant = "episode-whiten", True, True

    def __init__(self, shrinkage: float = 10.0) -> None:
        self.shrinkage = real_number("shrinkage", shrinkage)

    def fit(self, support: Support) -> State:
        residuals, centre = support.residuals(), support.centre
        within, total = (
            x.square().sum((1, 2), keepdim=True) for x in (residuals, support.features - centre)
        )
        # R such that the matrix to invert is shrinkage (I + R^T R).
        scale = (support.dim / (self.shrinkage * within)).sqrt()
        residuals *= scale.where(within > NEGLIGIBLE * total, 0)
        if 2 * residuals.shape[1] >= residuals.shape[2]:
            return {"centre": centre} | whitening(residuals.mT @ residuals)
        return {"centre": centre} | whitening(residuals @ residuals.mT, residuals)

    def apply(self, state: State, rows: Tensor) -> Tensor:
        return whiten(state, (rows - state["centre"]) * self.shrinkage**-0.5)


def whitening(products: Tensor, rows: Tensor | None = None) -> State:
    """Return a map A with A A^T = (I + R^T R)^-1, from R^T R, or from R R^T and the `rows` R."""
    identity = torch.eye(products.shape[1], dtype=products.dtype, device=products.device)
    factor = torch.linalg.cholesky_ex(identity + products).L
    if rows is None:
        return {"matrix": torch.linalg.solve_triangular(factor.mT, identity, upper=True)}
    # With L L^T = I + R R^T, A = I - R^T L^-T (L + I)^-1 R.
    down, up = (
        torch.linalg.solve_triangular(lower, rows, upper=False)
        for lower in (factor, factor + identity)
    )
    return {"down": down, "up": up}


def whiten(state: State, rows: Tensor) -> Tensor:
    if "matrix" in state:
        return rows @ state["matrix"]
    return rows - rows @ state["down"].mT @ state["up"]


class _EpisodeProjection(EpisodeTransform):
    """Onto up to `ways` - 1 unit directions; one with no positive eigenvalue is zero."""

    rotation_invariant = shift_invariant = True

    def fit(self, support: Support) -> State:
        span, ways = Span(support.features - support.centre), support.ways
        reduced = support.with_features(span.coordinates)
        residuals = reduced.residuals()
        weights = 1 / (ways * support.counts.gather(1, support.labels))
        within = residuals.mT * weights[:, None] @ residuals
        algebra, count = algebra_for(within.device), min(ways - 1, support.dim)
        offsets = (reduced.means - reduced.centre) / ways**0.5
        values, vectors = self._solve(algebra, offsets, within, support.dim, count)
        return {"components": span.lift(vectors * is_significant(values)[..., None])}

    def apply(self, state: State, rows: Tensor) -> Tensor:
        return rows @ state["components"].mT

    def _solve(
        self, algebra: Algebra, offsets: Tensor, within: Tensor, width: int, count: int
    ) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class EpisodeEST(_EpisodeProjection):
    kind = "episode-est"

    def __init__(self, rho: float = 1e-3) -> None:
        self.rho = real_number("rho", rho, zero_ok=True)

    def _solve(
        self, algebra: Algebra, offsets: Tensor, within: Tensor, width: int, count: int
    ) -> tuple[Tensor, Tensor]:
        return est_directions(algebra, offsets, within, self.rho, count)


class EpisodeLDA(_EpisodeProjection):
    kind = "episode-lda"

    def __init__(self, shrinkage: float = 1.0) -> None:
        self.shrinkage = real_number("shrinkage", shrinkage)

    def _solve(
        self, algebra: Algebra, offsets: Tensor, within: Tensor, width: int, count: int
    ) -> tuple[Tensor, Tensor]:
        return lda_directions(algebra, offsets, within, self.shrinkage, width, count)

"""EST and LDA fitted on each episode's own supports, which needs no base classes."""

from torch import Tensor

from fastproto.episodes.span import Span, Supports
from fastproto.kernels.linalg import Algebra, algebra_for
from fastproto.transforms.directions import est_directions, is_significant, lda_directions
from fastproto.utils.checks import real_number
from fastproto.utils.names import Named


class EpisodeProjection(Named):
    def directions(self, given: Supports) -> Tensor:
        """Return [episodes, min(ways - 1, D), D]; rows with no positive eigenvalue are zero."""
        support, ways, targets = given.rows, given.ways, given.targets()
        span, shares = Span(support, centred=True), targets / targets.sum(2, keepdim=True)
        means = shares @ span.coordinates
        residuals = span.coordinates - targets.mT @ means
        within = residuals.mT * (shares.sum(1, keepdim=True) / ways) @ residuals
        offsets = (means - span.coordinates.mean(1, keepdim=True)) / ways**0.5
        algebra, count = algebra_for(means.device), min(ways - 1, support.dim)
        values, vectors = self._solve(algebra, offsets, within, support.dim, count)
        return span.lift(vectors * is_significant(values)[..., None])

    def _solve(
        self, algebra: Algebra, offsets: Tensor, within: Tensor, width: int, count: int
    ) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class EpisodeEST(EpisodeProjection):
    kind = "episode-est"

    def __init__(self, rho: float = 1e-3) -> None:
        self.rho = real_number("rho", rho, zero_ok=True)

    def _solve(
        self, algebra: Algebra, offsets: Tensor, within: Tensor, width: int, count: int
    ) -> tuple[Tensor, Tensor]:
        return est_directions(algebra, offsets, within, self.rho, count)


class EpisodeLDA(EpisodeProjection):
    kind = "episode-lda"

    def __init__(self, shrinkage: float = 1.0) -> None:
        self.shrinkage = real_number("shrinkage", shrinkage)

    def _solve(
        self, algebra: Algebra, offsets: Tensor, within: Tensor, width: int, count: int
    ) -> tuple[Tensor, Tensor]:
        return lda_directions(algebra, offsets, within, self.shrinkage, width, count)

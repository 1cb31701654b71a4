"""The transforms of Cao, Law and Fidler, and of Hou and Sato."""

import math
from typing import Any

import torch
from torch import Tensor

from fastproto.data.stats import Moments
from fastproto.kernels.linalg import exact_product_dtype
from fastproto.kernels.tracing import is_traced
from fastproto.transforms.base import Transform
from fastproto.transforms.directions import est_directions, is_significant, lda_directions
from fastproto.utils.checks import real_number, whole_number

DEFAULT_DIM = 60


class L2(Transform):
    """z / max(|z|, 1e-12). It needs no fitting."""

    kind = "l2"

    def forward(self, features: Any) -> Tensor:
        rows = self._accept(features)
        # Only here can a branch look at a value without a wait or a broken trace.
        if rows.is_cpu and not (is_traced(rows) or torch.jit.is_tracing()):
            lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
            if math.isfinite(lengths.detach().sum()):
                return rows / lengths.clamp(min=1e-12)
        # Dividing by the largest entry first keeps the squares in range.
        peak = rows.detach().abs().amax(-1, keepdim=True).clamp(min=1e-12)
        scaled = rows / peak
        return scaled / scaled.norm(dim=-1, keepdim=True).maximum(1e-12 / peak)


class Center(Transform):
    """z minus `mean` [D], the mean of the rows that it was fitted on."""

    kind, learns = "center", ("mean",)
    mean: Tensor

    def _learn(self, moments: Moments) -> tuple[Tensor]:
        return (moments.mean,)

    def forward(self, features: Any) -> Tensor:
        rows = self._accept(features)
        return rows - self.mean.to(rows)


class _Projection(Transform):
    """Onto `components` [d, D]: unit rows, ordered by `eigenvalues`, with the largest entry
    positive. No mean is subtracted.
    """

    learns = ("components", "eigenvalues")
    components: Tensor
    eigenvalues: Tensor

    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = None if dim is None else whole_number("dim", dim)

    def _learn(self, moments: Moments) -> tuple[Tensor, Tensor]:
        if self.needs_labels and moments.classes < 2:
            raise ValueError(
                f"fitting {self.name} needs two classes or more, and there is one class"
            )
        if self.dim is not None and self.dim > moments.dim:
            raise ValueError(f"dim={self.dim} is more than the features' width, {moments.dim}")
        most = min(moments.dim, moments.classes - 1) if self.needs_labels else moments.dim
        values, vectors = self._solve(moments, self.dim or min(DEFAULT_DIM, most))
        signs = vectors.gather(1, vectors.abs().argmax(1, keepdim=True)).sign()
        return (vectors * signs).contiguous(), values

    def _solve(self, moments: Moments, count: int) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def forward(self, features: Any) -> Tensor:
        rows = self._accept(features)
        wide = rows.dtype if torch.compiler.is_compiling() else exact_product_dtype(rows.device)
        exact = rows.to(torch.promote_types(rows.dtype, wide))
        return (exact @ self.components.to(exact).T).to(rows.dtype)


class PCA(_Projection):
    """The top `dim` eigenvectors of the total covariance; by default min(60, D)."""

    kind = "pca"

    def _solve(self, moments: Moments, count: int) -> tuple[Tensor, Tensor]:
        algebra, total = moments.algebra, moments.total
        with algebra.working(moments.dim):
            values, vectors = algebra.top_eigenpairs(algebra.array(total), count)
            return algebra.tensor(values), algebra.tensor(vectors).T


class EST(_Projection):
    """The top `dim` eigenvectors of between - rho * within; by default min(60, C - 1, D)."""

    kind, needs_labels = "est", True

    def __init__(self, dim: int | None = None, rho: float = 1e-3) -> None:
        super().__init__(dim)
        self.rho = real_number("rho", rho, zero_ok=True)

    def _solve(self, moments: Moments, count: int) -> tuple[Tensor, Tensor]:
        return est_directions(moments.algebra, moments.offsets, moments.within, self.rho, count)


class LDA(_Projection):
    """The top `dim` eigenvectors of (within + ridge)^-1 between, where the ridge is `shrinkage`
    times the mean variance within classes. By default `dim` is 60, or the rank if that is less.
    """

    kind, needs_labels = "lda", True

    def __init__(self, dim: int | None = None, shrinkage: float = 1.0) -> None:
        super().__init__(dim)
        self.shrinkage = real_number("shrinkage", shrinkage, zero_ok=True)

    def _solve(self, moments: Moments, count: int) -> tuple[Tensor, Tensor]:
        values, vectors = lda_directions(
            moments.algebra, moments.offsets, moments.within, self.shrinkage, moments.dim, count
        )
        rank = min(int(is_significant(values).sum()), moments.classes - 1)
        if rank < (self.dim or 1):
            raise ValueError(
                f"{self.name} cannot be fitted: the means of the {moments.classes} classes span "
                f"only {rank} directions"
            )
        return values[:rank], vectors[:rank]

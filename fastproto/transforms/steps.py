"""The transforms of Cao, Law and Fidler, and of Hou and Sato."""

import math
from typing import Any

import torch
from torch import Tensor

from fastproto.data.inputs import Features
from fastproto.data.stats import Moments
from fastproto.kernels.linalg import exact_product_dtype
from fastproto.kernels.tracing import is_traced
from fastproto.transforms.base import Transform
from fastproto.transforms.directions import (
    FEWEST_CLASSES_FOR_L2,
    est_directions,
    is_significant,
    lda_directions,
    whitening_matrix,
)
from fastproto.utils.checks import real_number, whole_number

DEFAULT_DIM = 60


class L2(Transform):
    """z / max(|z|, 1e-12). It needs no fitting."""

    kind = "l2"

    def forward(self, features: Features) -> Tensor:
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

    def forward(self, features: Features) -> Tensor:
        rows = self._accept(features)
        return rows - self.mean.to(rows)


class Whiten(Transform):
    """(z - `mean`) times `matrix` [D, D], the inverse root of within + ridge, with LDA's ridge.

    Unlike LDA it keeps every direction, so it does not lose at many shots.
    """

    kind, learns, needs_labels = "whiten", ("mean", "matrix"), True
    mean: Tensor
    matrix: Tensor

    def __init__(self, shrinkage: float = 1.0) -> None:
        super().__init__()
        self.shrinkage = real_number("shrinkage", shrinkage, zero_ok=True)

    def _learn(self, moments: Moments) -> tuple[Tensor, Tensor]:
        statistics = moments.offsets, moments.within
        return moments.mean, whitening_matrix(moments.algebra, *statistics, self.shrinkage)

    def forward(self, features: Features) -> Tensor:
        rows = self._accept(features)
        return _project(rows - self.mean.to(rows), self.matrix)


def _project(rows: Tensor, directions: Tensor) -> Tensor:
    wide = rows.dtype if torch.compiler.is_compiling() else exact_product_dtype(rows.device)
    exact = rows.to(torch.promote_types(rows.dtype, wide))
    return (exact @ directions.to(exact).T).to(rows.dtype)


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
        has_few_classes = self.needs_labels and moments.classes < FEWEST_CLASSES_FOR_L2
        self.skips_l2 = has_few_classes or len(vectors) == 1
        signs = vectors.gather(1, vectors.abs().argmax(1, keepdim=True)).sign()
        return (vectors * signs).contiguous(), values

    def _solve(self, moments: Moments, count: int) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def forward(self, features: Features) -> Tensor:
        return _project(self._accept(features), self.components)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.skips_l2, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.skips_l2 = bool(state)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Version 1 always applied its l2, and what it stored must go on giving the same rows.
        state.setdefault(prefix + "_extra_state", torch.tensor(False, device="cpu"))
        super()._load_from_state_dict(state, prefix, *rest)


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

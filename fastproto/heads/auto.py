"""The method with nothing to tune: its shrinkage and bandwidth follow from the supports."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastproto.episodes.rows import State, Support
from fastproto.episodes.span import NARROW
from fastproto.heads.base import Head
from fastproto.heads.landmarks import fit_on_landmarks, is_solved_exactly
from fastproto.heads.ridge import lower_products, solve_penalised
from fastproto.heads.sphere import ALPHA, SPREAD, bandwidth, rbf, unit
from fastproto.kernels import Step
from fastproto.transforms.per_episode import whiten, whitening
from fastproto.utils.memory import chunk_length

_BETWEEN = 0.05  # of a row's weight, for each class's mean in the scatter; one shot has no other
_LEAST_SHRINKAGE, _SHRINKAGE_FACTOR = 0.3, 24.0
_PROTOTYPE_WEIGHT = 0.2  # of the cosine to a class's mean, beside the kernel's fit
WIDEST_TABLE = NARROW  # features this narrow are taken for measurements, whose length matters
_FEWEST_TO_SCALE = 16  # rows, from which each column's spread is taken as it is measured


class Auto(Head):
    """Kernel ridge regression on whitened unit rows, plus a part of the cosine to each prototype.

    Rows are normalised, centred, whitened by the scatter within classes, and normalised again.
    The whitening is shrunk by as much as that scatter is uncertain, and the kernel's bandwidth
    follows the spread of the supports' cosines. Features of up to 32 columns keep their lengths
    and are standardised. Past 2,048 to 6,144 supports, the kernel is taken on landmarks, so that
    time and memory grow linearly.

    Example:
        >>> fp.evaluate(features, labels, head="auto", ways="all")
    """

    kind, rotation_invariant = "auto", True

    def kernel_steps(self, ways: int, shots: tuple[int, ...], dim: int) -> tuple[Step, ...] | None:
        if dim <= WIDEST_TABLE or not is_solved_exactly(ways * max(shots), ways):
            return None
        constants = {
            "between": _BETWEEN, "least": _LEAST_SHRINKAGE, "factor": _SHRINKAGE_FACTOR,
            "spread": SPREAD, "alpha": ALPHA, "pull": _PROTOTYPE_WEIGHT,
        }  # fmt: skip
        return (Step(self.kind, constants),) if self.is_built_in else None

    def fit(self, support: Support) -> State:
        is_table = support.dim <= WIDEST_TABLE
        state, rows = _standardised(support) if is_table else _normalised(support)
        state |= _whitening(support.with_features(rows))
        rows = _whitened_in_place(state, rows)
        if is_table:  # a constant coordinate, as long as a usual row, carries lengths to the sphere
            radius = rows.square().sum(2, keepdim=True).mean(1, keepdim=True).sqrt()
            state["scale"] = state["scale"] / radius.where(radius > 0, 1)
            rows = pad(rows / radius.where(radius > 0, 1), (0, 1), value=1.0)
        support = support.with_features(rows.div_(_lengths(rows)))
        state["prototypes"] = _PROTOTYPE_WEIGHT * unit(support.means)
        if not is_solved_exactly(rows.shape[1], support.ways):
            return state | fit_on_landmarks(support)
        gamma = bandwidth(support.gram)
        targets = support.one_hot - 1 / support.ways
        weights = solve_penalised(rbf(support.gram, gamma), targets, ALPHA)
        return state | {"rows": rows, "gamma": gamma, "weights": weights}

    def logits(self, state: State, query: Tensor) -> Tensor:
        rows = _on_sphere(state, query)
        logits = rows @ state["prototypes"].mT
        if "rows" not in state:
            return logits
        kernel = rbf(rows @ state["rows"].mT, state["gamma"])
        logits = torch.baddbmm(logits, kernel, state["weights"])
        return logits + state["bias"] if "bias" in state else logits

    def novelty(self, state: State, query: Tensor) -> Tensor:
        """Return minus the largest logit and the cosine to the nearest mean, before whitening.

        Whitening magnifies what no class varies in, so the plain cosine adds to the logit.
        """
        if "scale" in state:
            return -(_on_sphere(state, query) @ state["prototypes"].mT).amax(2) / _PROTOTYPE_WEIGHT
        cosines = unit(query) @ state["directions"].mT
        return -(cosines.amax(2) + self.logits(state, query).amax(2))


def _normalised(support: Support) -> tuple[State, Tensor]:
    on_sphere = support.with_features(unit(support.features))
    state = {"centre": on_sphere.centre, "directions": unit(on_sphere.means)}
    return state, on_sphere.features.sub_(on_sphere.centre)


def _standardised(support: Support) -> tuple[State, Tensor]:
    rows = support.features - support.centre
    spread = rows.square().mean(1, keepdim=True).sqrt()
    varies = spread > 1e-12 * support.centre.abs()  # a constant column says nothing
    logs = spread.log().where(varies, 0)
    if (count := rows.shape[1]) < _FEWEST_TO_SCALE:
        # So few rows misjudge each spread. The logarithms are shrunk to their mean, unless they
        # differ by far more than chance, as they do for columns in different units.
        columns = varies.sum(2, keepdim=True).clamp(min=1)
        mean = logs.sum(2, keepdim=True) / columns
        variance = (logs - mean).where(varies, 0).square().sum(2, keepdim=True) / columns
        logs = mean + (logs - mean) * (1 - (0.5 + 6 / max(1, count - 1)) / variance).clamp(min=0)
    scale = (-logs).exp().where(varies, 0)
    return {"centre": support.centre, "scale": scale}, rows * scale


def _whitening(support: Support) -> State:
    """Return what whitens centred rows by their shrunk scatter, W + shrinkage tr(W) / D."""
    episodes, count, width = support.features.shape
    anchors = support.means * (1 - (_BETWEEN / support.counts).sqrt())[..., None]

    def residuals(part: slice) -> Tensor:
        return support.features[:, part] - anchors.take_along_dim(support.labels[:, part, None], 1)

    is_dual = 2 * count < width
    if is_dual:
        rows = residuals(slice(None))
        scatter = rows @ rows.mT  # it has the eigenvalues of W
    else:
        scatter = anchors.new_zeros(episodes, width, width)
        for part in _parts(support.features):
            scatter += lower_products(residuals(part))
        scatter = scatter.tril() + scatter.tril(-1).mT
    trace = scatter.diagonal(dim1=1, dim2=2).sum(1)[:, None, None].clamp(min=1e-20)
    # Chen et al.'s oracle approximating shrinkage, which is the best for estimating W. Far more is
    # best for classifying, as whitening also magnifies the noise in the classes' means.
    purity = (scatter / trace).square().sum((1, 2), keepdim=True)
    freedom = count - (1 - _BETWEEN) * support.ways
    share = (purity + 1) / ((freedom + 1) * (purity - 1 / support.dim).clamp(min=1e-30))
    ridge = (_LEAST_SHRINKAGE + _SHRINKAGE_FACTOR * share.clamp(max=1)) * trace / support.dim
    return whitening(scatter / ridge, rows / ridge.sqrt() if is_dual else None)


def _whitened_in_place(state: State, rows: Tensor) -> Tensor:
    for part in _parts(rows):
        rows[:, part] = whiten(state, rows[:, part])
    return rows


def _on_sphere(state: State, query: Tensor) -> Tensor:
    """Return the queries as the kernel sees them."""
    if "scale" in state:
        rows = whiten(state, (query - state["centre"]) * state["scale"])
        return unit(pad(rows, (0, 1), value=1.0))
    rows = whiten(state, unit(query) - state["centre"])
    return rows / _lengths(rows)


def _lengths(rows: Tensor) -> Tensor:
    """Return no less than rounding leaves of a unit row that lies on the centre."""
    return torch.linalg.vector_norm(rows, dim=2, keepdim=True).clamp(min=1e-9)


def _parts(rows: Tensor) -> list[slice]:
    step = chunk_length(8 * len(rows) * rows.shape[2], rows.device)
    return [slice(first, first + step) for first in range(0, rows.shape[1], step)]

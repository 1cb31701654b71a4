"""Which rows to label next."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fastproto.classifier import storage
from fastproto.classifier.means import Means
from fastproto.classifier.model import Model
from fastproto.data.arrays import as_table
from fastproto.data.inputs import Features, as_rows
from fastproto.heads.auto import WIDEST_TABLE
from fastproto.heads.sphere import cluster, nearest, unit
from fastproto.io.files import is_path
from fastproto.io.layouts import Path
from fastproto.kernels import backend_for
from fastproto.kernels.linalg import without_autocast
from fastproto.utils.checks import whole_number
from fastproto.utils.memory import chunk_length
from fastproto.utils.progress import progress_if_slow, report_progress

if TYPE_CHECKING:
    from fastproto.classifier.estimator import FewShotClassifier, PrototypeClassifier

_MOST_ROWS, _ROWS_A_CLUSTER = 32768, 20  # of a large pool, k-means takes the more of these
_SEEDED_ROWS = 4096
_CANDIDATES, _STEPS = 8, 20  # for each centre's seed, and of k-means
_SAME_ROW = 1 - 1e-5  # a cosine


@progress_if_slow()
def suggest(
    features: Features,
    n: int,
    model: "FewShotClassifier | PrototypeClassifier | Path | None" = None,
    *,
    seed: int = 0,
) -> np.ndarray:
    """Return the numbers [n] of the rows that are best labelled next, the most useful first.

    They are the rows nearest to the centres of `n` clusters, so they are typical and unlike each
    other. Given a fitted classifier or its file, the clusters avoid its training rows and lean
    towards the rows that it is unsure of. No row is suggested with its copy.

    Raises:
        ValueError: if there are fewer than `n` different rows, or they do not suit the model.

    Example:
        >>> to_label = fp.suggest(features, 300)
        >>> model = fp.FewShotClassifier().fit(features[to_label], labels_from_a_person)
        >>> to_label_next = fp.suggest(features, 100, model)
    """
    if model is not None and not (is_path(model) or hasattr(model, "_fitted")):
        raise TypeError(
            f"model must be a FewShotClassifier or its file, not {type(model).__name__}"
        )
    fitted = None
    if model is not None:
        fitted = model._fitted() if hasattr(model, "_fitted") else storage.load(model).model
    rows = as_rows(features, fitted.columns if fitted else None)
    return choose_rows(fitted.checked(rows) if fitted else rows.features, n, fitted, seed)


def choose_rows(features: Tensor, n: int, model: Model | None, seed: int) -> np.ndarray:
    """`suggest`, for features [rows, D]."""
    if features.ndim != 2 or features.numel() == 0:
        shape = list(features.shape)
        raise ValueError(f"the features must have shape [n, D] and not be empty; got {shape}")
    n, random = whole_number("n", n), np.random.default_rng(whole_number("seed", seed, least=0))
    features = as_table(features).rows
    hashes = backend_for(features.device).hash_rows(features).cpu().numpy()
    numbers = random.permutation(np.unique(hashes, return_index=True)[1])
    numbers = numbers[: max(_MOST_ROWS, _ROWS_A_CLUSTER * n)]
    features = features[torch.from_numpy(numbers).to(features.device)]
    with without_autocast(features.device):
        rows, known = _on_sphere(features, model)
        weights, covered = rows.new_ones(len(rows)), rows.new_full((len(rows),), -1)
        if model is not None:
            weights, covered = _doubt(features, model).to(rows), nearest(rows, known)[0]
        is_new = covered < _SAME_ROW
        if (count := int(is_new.sum())) < n:
            others = " that the model has not learned" * (model is not None)
            raise ValueError(f"n is {n:,}, but there are only {count:,} different rows{others}")
        rows, weights, covered = rows[is_new], weights[is_new], covered[is_new]
        some = slice(max(_SEEDED_ROWS, 10 * n))  # the rows are shuffled
        centres = _seeds(rows[some], weights[some], covered[some], n, random)
        centres = cluster(rows, centres, _STEPS, weights, covered)
        chosen = _representatives(rows, weights, covered, centres)
    return numbers[is_new.cpu().numpy()][chosen]


def _on_sphere(features: Tensor, model: Model | None) -> tuple[Tensor, Tensor]:
    """Return the rows, and those that the model has learned, centred and of unit length."""
    rows, learner = features, None if model is None else model.learner
    if isinstance(learner, Means):  # it keeps rows only as its transform gives them
        rows = torch.cat([table.rows for _, table in learner.predictor.chunks(features)])
        means = learner.prototypes[learner.predictor.places.tolist()]
        known = torch.cat([learner.sample.rows.double(), means])
    else:
        known = features[:0] if learner is None else learner.whole().rows[-_MOST_ROWS:]
    both = torch.cat([rows.double(), known.to(rows.device, torch.float64)])
    if both.shape[1] > WIDEST_TABLE:
        both = unit(both)
        both -= both.mean(0)
    else:  # measurements, as for auto: standardised, and with a coordinate that keeps their length
        spread = both.std(0, correction=0)
        both = (both - both.mean(0)) / spread.where(spread > 0, 1)
        both = torch.nn.functional.pad(both, (0, 1), value=math.sqrt(both.shape[1]))
    both = unit(both).float()
    return both[: len(rows)], both[len(rows) :]


def _doubt(features: Tensor, model: Model) -> Tensor:
    """Return [n]: about the chance that the model is wrong, and never 0."""
    predictor, temperature = model.learner.predictor, model.learner.calibration.temperature
    logits = (predictor.logits(table, temperature) for _, table in predictor.chunks(features))
    return torch.cat([1.01 - part.softmax(1).amax(1) for part in logits])


def _seeds(
    rows: Tensor, weights: Tensor, covered: Tensor, n: int, random: np.random.Generator
) -> Tensor:
    """Return n rows by greedy k-means++.

    `covered` is each row's cosine to the nearest centre so far. Candidates are drawn by their
    distance from those, and the one that would bring the other rows nearest is taken.
    """
    chosen: list[Tensor] = []
    for done in range(n):
        report_progress("clustering", done, n)
        chances = (weights * (1 - covered).clamp(min=1e-9)).double().cpu().numpy()
        drawn = random.choice(len(rows), _CANDIDATES, p=chances / chances.sum())
        candidates = rows[torch.from_numpy(drawn).to(rows.device)]
        cosines = candidates @ rows.T
        best = ((cosines - covered).clamp_(min=0) @ weights).argmax()[None]
        chosen.append(candidates[best])
        covered = covered.maximum(cosines[best][0])
    return torch.cat(chosen)


def _representatives(rows: Tensor, weights: Tensor, covered: Tensor, centres: Tensor) -> np.ndarray:
    """Return a different row for each centre, the nearest left, from the heaviest cluster on."""
    cosines, owners = nearest(rows, centres)
    masses = weights.new_zeros(len(centres)).index_add_(0, owners, weights * (cosines > covered))
    chosen: list[int] = []
    for some in centres[masses.argsort(descending=True, stable=True)].split(
        chunk_length(4 * len(rows), rows.device)
    ):
        for scores in (some @ rows.T).cpu().numpy():
            scores[chosen] = -np.inf
            chosen.append(int(scores.argmax()))
    return np.array(chosen)

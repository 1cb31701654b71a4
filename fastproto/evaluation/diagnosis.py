"""Why features give the accuracy that they do."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import torch

from fastproto.data.arrays import Labels
from fastproto.data.inputs import Features
from fastproto.data.stats import Moments
from fastproto.episodes.options import check_names, lists_options
from fastproto.evaluation import theory
from fastproto.evaluation.experiment import Experiment, Options, with_defaults
from fastproto.io.layouts import Path
from fastproto.methods.method import MethodLike, make_method
from fastproto.results.plots import View, plot_views
from fastproto.results.report import Report, Tabular, percent, plain, records_of
from fastproto.results.result import Curve, Result
from fastproto.utils.progress import progress_if_slow

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ASSUMPTIONS = [
    "gaussian: Cao's bound. It holds only for Gaussian classes that share one covariance.",
    "moment: Cantelli's inequality on the margin. It assumes no distribution.",
    "hou_sato: assumes no distribution and never passes 50%; its worth is in its four terms.",
    "All three are loose, and usually 0 at five ways.",
    "VC gap: bounds test error less training error, with 95% confidence; inf says nothing.",
]


class Diagnosis(Tabular):
    """What `diagnose` returns. Arrays are [shots].

    Attributes:
        variance_ratio: Tr between / Tr within.
        intrinsic_dim: the fewest of `eigenvalues`, the total covariance's, that hold 90% of it.
        vc_gap: for a VC dimension of intrinsic_dim + 1.
        bounds: "gaussian", "moment" and "hou_sato", lower bounds on the accuracy.
        terms: "norm", "trace", "within" and "between", which sum to hou_sato's divisor.
        result: the measured accuracy, which is also `accuracy`.
    """

    def __init__(self, before: Moments, moments: Moments, result: Result) -> None:
        self.result, self.accuracy = result, result.accuracy
        self.shots, self.ways = result.protocol.slots, result.protocol.source.ways
        self.variance_ratio = theory.variance_ratio(moments)
        self.eigenvalues = theory.spectrum(moments)
        self.intrinsic_dim = theory.intrinsic_dim(self.eigenvalues)
        self.vc_gap = theory.vc_gap(self.intrinsic_dim + 1, self.shots)
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            self.bounds, self.terms = theory.accuracy_bounds(moments, self.shots, self.ways)
        if not np.isfinite([*self.bounds.values(), *self.terms.values()]).all():
            raise ValueError("the features' fourth powers are beyond float64; rescale them")
        self._views = {
            "as given": _view(
                before, self.eigenvalues if before is moments else theory.spectrum(before)
            )
        }
        if before is not moments:
            self._views[f"after {result.method}"] = _view(moments, self.eigenvalues)

    def plot(self, path: Path | None = None) -> Figure:
        """Draw the spectrum and some classes, before and after any transform; return the figure."""
        return plot_views(self._views, path)

    def _records(self) -> list[dict[str, Any]]:
        return records_of(
            shots=self.shots,
            **Curve._by_shot(self.result),
            **self.bounds,
            vc_gap=self.vc_gap,
            **{f"{name}_term": values for name, values in self.terms.items()},
            variance_ratio=self.variance_ratio,
            intrinsic_dim=self.intrinsic_dim,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the measured result's fields and the diagnostics, ready for JSON."""
        return self.result.to_dict() | {
            "variance_ratio": plain(self.variance_ratio),
            "intrinsic_dim": self.intrinsic_dim,
            "vc_gap": plain(self.vc_gap),
            "bounds": {name: plain(values) for name, values in self.bounds.items()},
            "terms": {name: plain(values) for name, values in self.terms.items()},
        }

    def _reports(self) -> list[Report]:
        result, width = self.result, len(self.eigenvalues)
        title = [
            result.protocol.describe(),
            f"transform: {result.method}; variance ratio {self.variance_ratio:.3g}; "
            f"intrinsic dimension {self.intrinsic_dim} of {width}",
        ]
        bounds, terms = [], []
        for place, k in enumerate(self.shots):
            measured = percent(*result.columns[:, place])
            lower = [percent(values[place]) for values in self.bounds.values()]
            bounds.append([str(k), measured, *lower, f"{self.vc_gap[place]:.2f}"])
            terms.append([str(k), *(f"{values[place]:.4g}" for values in self.terms.values())])
        header = ["shots", "measured (%)", *self.bounds, "VC gap"]
        return [
            Report(title, header, bounds, [*_ASSUMPTIONS, *result._notes()]),
            Report(
                ["Hou and Sato's terms: the smaller, the higher their bound"],
                ["shots", *self.terms],
                terms,
            ),
        ]


def _view(moments: Moments, eigenvalues: np.ndarray) -> View:
    """Return up to 80 rows of each of up to 8 classes, spread evenly over the bank's."""
    index = moments.bank.index
    picked = index.take(np.unique(np.linspace(0, len(index) - 1, 8).astype(int)))
    groups = [
        rows[:: -(-len(rows) // 80)] for rows in np.split(picked.rows(), picked.sizes.cumsum()[:-1])
    ]
    rows = moments.read(np.concatenate(groups)).cpu().double()
    rows = rows - rows.mean(0)
    # Subspace iteration from a fixed start: two axes are wanted, and no random state may change.
    axes = rows[:: max(1, len(rows) // 8)].T
    for _ in range(8):
        axes = torch.linalg.qr(rows.T @ (rows @ axes)).Q
    left, sizes, _ = torch.linalg.svd(rows @ axes, full_matrices=False)
    points = torch.nn.functional.pad(left * sizes, (0, 1))[:, :2].numpy()
    classes = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    return View(eigenvalues, points, classes, [str(name) for name in picked.names])


@lists_options(Options)
def diagnose(
    features: Features,
    labels: Labels | Path | None = None,
    *,
    transform: MethodLike = None,
    **options: Unpack[Options],
) -> Diagnosis:
    """Measure the accuracy, and set the theory's quantities for the same classes beside it.

    The arguments are `evaluate`'s, but episodes are 2-way by default. With `transform`,
    everything is measured after it.

    Returns:
        The variance ratio, the intrinsic dimension and three lower bounds, beside the accuracy.

    Raises:
        ValueError: as `evaluate` does, and for what the bounds do not cover: any head but the
            prototypes, class embeddings, or episodes that differ in shape.

    Example:
        >>> found = fp.diagnose(features, labels, transform="l2")
        >>> found.variance_ratio, found.bounds["moment"]
    """
    check_names(diagnose, options)
    method = make_method(transform)
    if not method.is_fused or options.get("class_embeddings") not in (None, False):
        what = "class_embeddings" if method.is_fused else method.name
        raise ValueError(f"the bounds are for prototypes on fixed features, so not for {what}")
    if options.get("replay") is None and options.get("protocol") is None:
        options = with_defaults(options, ways=2)
    with progress_if_slow():
        experiment = Experiment(features, labels, options)
        protocol = experiment.protocol
        if not protocol.is_regular or protocol.min_shots is not None:
            raise ValueError(
                "the bounds are for one number of ways and equal shots, so not for a range of "
                "ways, min_shots, shots of 0 or 'all', dirichlet, outliers or protocol"
            )
        chain, note = experiment.transforms.fit(method.transform)
        result, part = experiment.score(method, chain, note), protocol.split or "all"
        before = after = Moments(experiment.banks.support.select(part))
        if chain.steps and options.get("replay") is None:
            after = Moments(experiment.transforms.apply(chain).support.select(part))
        elif chain.steps:  # only the replayed rows have been transformed
            after = before.after(chain)
        return Diagnosis(before, after, result)

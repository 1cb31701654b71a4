"""Class means and covariances, accumulated a chunk of rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fastproto.data.arrays import Labels
from fastproto.data.bank import FeatureBank
from fastproto.data.fingerprints import Fingerprints, fingerprint
from fastproto.data.inputs import Features, as_bank
from fastproto.kernels import Centres, backend_for
from fastproto.kernels.linalg import algebra_for, float64_home, without_autocast
from fastproto.utils.checks import checked_device, require_memory
from fastproto.utils.distributed import rank_chunks, sum_over_ranks
from fastproto.utils.progress import report_progress


@dataclass(frozen=True, eq=False)
class ClassStats:
    """Classes in sorted order. The tensors are float64, on the features' device.

    Attributes:
        means: [C, D].
        between: the scatter of the class means about the mean of all rows, each class alike.
        within: the mean of the classes' covariances (divisor n_c), each class alike.
        total: the covariance of all rows (divisor n).
        backend: the array module in use on their device: "numpy", "cupy" or "torch".
    """

    classes: np.ndarray
    counts: np.ndarray
    means: Tensor
    between: Tensor
    within: Tensor
    total: Tensor
    backend: str


def class_stats(
    features: Features,
    labels: Labels | None = None,
    *,
    split: str = "all",
    device: str | torch.device | None = None,
) -> ClassStats:
    """Return the class means and the between, within and total covariances.

    `features` and `labels` are those of `evaluate`. Rows are read in chunks, each of which is
    moved to `device`, so a memory-mapped bank may be larger than memory.

    Raises:
        ValueError: if the features have no labels, or no such split.

    Example:
        >>> stats = fp.class_stats(features, labels)
        >>> stats.between.trace() / stats.within.trace()
    """
    bank = as_bank(features, labels).select(split)
    moments = Moments(bank, device=None if device is None else checked_device(device))
    names, order = bank.classes, bank.index.sorted_order()
    means = moments.means[torch.from_numpy(order)]
    covariances = moments.between, moments.within, moments.total
    return ClassStats(names[order], bank.counts[order], means, *covariances, moments.algebra.name)


class Moments:
    """The statistics of a bank's rows after `prepare`, each computed when it is first needed."""

    def __init__(
        self,
        bank: FeatureBank,
        prepare: Callable[[Tensor], Tensor] | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.bank, self._prepare = bank, prepare
        self.device = float64_home(device or bank.device)
        self.algebra = algebra_for(self.device)
        self.classes, self.dim = len(bank.index), self.read(bank.index.rows()[:1]).shape[1]
        self.dtype = torch.promote_types(bank.table.rows.dtype, torch.float32)
        self.counts = torch.from_numpy(bank.index.sizes).to(self.device, torch.float64)
        class_of_rows = bank.index.class_of_rows(len(bank.table.rows))
        self._indices = np.flatnonzero(class_of_rows >= 0)
        self._row_classes = torch.from_numpy(class_of_rows[self._indices]).to(self.device)
        self._step = max(1024, bank.chunk_rows(self.device))

    def after(self, step: Callable[[Tensor], Tensor]) -> "Moments":
        earlier = self._prepare
        prepare = step if earlier is None else lambda rows: step(earlier(rows))
        return Moments(self.bank, prepare, self.device)

    def read(self, indices: np.ndarray) -> Tensor:
        rows = self.bank.read(indices).to(self.device)
        with without_autocast(self.device):
            return rows if self._prepare is None else self._prepare(rows).contiguous()

    @cached_property
    def fingerprints(self) -> Fingerprints:
        return fingerprint(self.bank, self._indices, tested=False, read=self.read)

    @cached_property
    def means(self) -> Tensor:
        sums = self.counts.new_zeros(self.classes, self.dim)
        for rows, classes in self._chunks():
            backend_for(self.device).add_class_sums(rows, classes, sums)
        sum_over_ranks(sums)
        return sums.div_(self.counts[:, None])

    @cached_property
    def mean(self) -> Tensor:
        return (self.means * (self.counts / self.counts.sum())[:, None]).sum(0)

    @cached_property
    def offsets(self) -> Tensor:
        """[C, D], whose own scatter is `between`."""
        return (self.means - self.mean) / self.classes**0.5

    @cached_property
    def between(self) -> Tensor:
        return self._scatter(self.offsets)

    @cached_property
    def within(self) -> Tensor:
        return self._residual_scatter(self.counts.mean() / self.counts)

    @cached_property
    def total(self) -> Tensor:
        if self._is_balanced:
            return self.within + self.between
        spread = self._scatter(self.offsets * (self.counts / self.counts.mean()).sqrt()[:, None])
        return self._residual_scatter(None) + spread

    @property
    def _is_balanced(self) -> bool:
        return bool(np.ptp(self.bank.index.sizes) == 0)

    def _chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        for first, last in rank_chunks(len(self._indices), self._step):
            report_progress("class statistics", first, len(self._indices))
            yield self.read(self._indices[first:last]), self._row_classes[first:last]

    def _new_covariance(self) -> Tensor:
        if self.device.type == "cpu":
            what = f"covariances of width {self.dim:,}"
            require_memory(40 * self.dim**2, what, "use fewer channels")
        return self.counts.new_zeros(self.dim, self.dim)

    def _scatter(self, rows: Tensor) -> Tensor:
        return self._new_covariance().addmm_(rows.T, rows)

    def _residual_scatter(self, weights: Tensor | None) -> Tensor:
        """Return the mean over rows of weights[class] * e e^T, where e is a row's residual."""
        squarable = 1e-10 < self.bank.table.peak < 1e10
        dtype = torch.promote_types(self.dtype, self.algebra.product_dtype())
        anchors = self.means.to(dtype if squarable else torch.float64)
        scales = torch.ones_like(self.counts) if weights is None else weights.sqrt()
        is_even = weights is None or self._is_balanced
        about = Centres(anchors, None if is_even else scales.to(anchors.dtype))
        scatter = self._new_covariance()
        for rows, classes in self._chunks():
            backend_for(self.device).add_scatter(self.algebra, rows, classes, about, scatter)
        sum_over_ranks(scatter)
        # Residuals about the rounded means are exact; this is what the rounding adds to them.
        scatter -= self._scatter((self.means - anchors) * (self.counts.sqrt() * scales)[:, None])
        return scatter.tril_().add_(scatter.tril(-1).T).div_(len(self._indices))

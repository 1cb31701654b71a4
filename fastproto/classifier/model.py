"""What a classifier has learned: a frozen transform, the class means and a temperature."""

import copy
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.classifier.centroids import Centroids, Prototypes
from fastproto.classifier.temperature import (
    MOST_ROWS,
    fit_temperature,
    gaps_by_folds,
    gaps_left_out,
    guess_temperature,
)
from fastproto.data.arrays import as_table, as_type
from fastproto.data.bank import FeatureBank, transformed
from fastproto.data.labels import label_array
from fastproto.data.stats import Moments
from fastproto.io.records import read_record, write_record
from fastproto.kernels import Table
from fastproto.kernels.linalg import float64_home
from fastproto.methods.method import make_method
from fastproto.transforms import Chain
from fastproto.utils.progress import report_progress

FORMAT_VERSION = 1


class Sample(NamedTuple):
    """The transformed rows with the smallest hashes: the same in whatever order they came."""

    rows: Tensor
    classes: Tensor
    hashes: Tensor

    def joined(self, other: "Sample") -> "Sample":
        rows, classes, hashes = map(torch.cat, zip(self, other, strict=True))
        kept = hashes.argsort(stable=True)[:MOST_ROWS]
        return Sample(rows[kept], classes[kept], hashes[kept])


@dataclass(frozen=True, eq=False)
class Model:
    """Never changed in place, so a call that fails leaves the last model whole."""

    transform: Chain
    width: int  # of the features
    columns: list[str] | None  # their names, if they had any
    classes: np.ndarray  # sorted
    centroids: Centroids
    sample: Sample  # of rows that the transform was not fitted on
    fold_gaps: Tensor  # the evidence from the rows that it was fitted on
    temperature: float
    is_calibrated: bool

    @classmethod
    def fit(cls, bank: FeatureBank, transform: Any, more_classes: Any = None) -> "Model":
        method = make_method(transform)
        if not method.is_fused:
            raise ValueError(
                f"a PrototypeClassifier takes transforms such as l2 or lda+l2, not {method.name}"
            )
        bank = bank.to(float64_home(bank.device))
        given = copy.deepcopy(method.transform)
        chain = given.completed(Moments(bank)).to(bank.device)
        gaps = torch.empty(0, 0) if given.is_fitted else gaps_by_folds(given, bank)
        rows = chain(bank.read(bank.index.rows()[:1]))[:0]
        numbers = rows.new_empty(0, dtype=torch.int64)
        centroids = Centroids.empty(0, rows.shape[1], bank.device)
        sample = Sample(rows, numbers, numbers)
        start = cls(
            chain, bank.dim, bank.columns, bank.classes[:0], centroids, sample, gaps, 1.0, False
        )
        return start.extended(bank, more_classes, is_unseen=given.is_fitted)

    def extended(
        self, bank: FeatureBank, more_classes: Any = None, is_unseen: bool = True
    ) -> "Model":
        """Return the model with these rows too. `more_classes` may name some that have none yet."""
        self._check_width(bank.dim)
        device = self.centroids.sums.device
        classes = _union(
            self.classes, bank.classes, *([] if more_classes is None else [more_classes])
        )
        moved, places = (
            torch.from_numpy(classes.searchsorted(x)).to(device)
            for x in (self.classes, bank.classes)
        )
        centroids = Centroids.empty(len(classes), self.centroids.sums.shape[1], device)
        centroids.sums[moved], centroids.counts[moved] = self.centroids
        after = Moments(bank, self.transform if self.transform.steps else None, device)
        centroids.sums.index_add_(0, places, after.means * after.counts[:, None])
        centroids.counts.index_add_(0, places, after.counts.long())
        if not centroids.sums.isfinite().all():
            raise ValueError("the transform gave values that are NaN or infinite")

        sample = self.sample._replace(classes=moved[self.sample.classes])
        if is_unseen:
            rows, hashes = _sampled(bank)
            own = places[torch.from_numpy(bank.index.class_of_rows(len(bank.table.rows))[rows])]
            sample = sample.joined(Sample(after.read(rows), own, hashes.to(device)))
        fitted = fit_temperature(
            [self.fold_gaps, gaps_left_out(centroids, sample.rows, sample.classes)]
        )
        return replace(
            self, classes=classes, centroids=centroids, sample=sample,
            temperature=fitted or guess_temperature(centroids), is_calibrated=fitted is not None,
        )  # fmt: skip

    def predict(self, rows: Tensor) -> np.ndarray:
        """Return the place [n] in `classes` of each row's nearest mean."""
        found = np.empty(len(rows), np.int64)
        for span, queries, prototypes in self._chunks(rows, rows.device, 0):
            found[span] = prototypes.nearest(queries).cpu().numpy()
        return found

    def probabilities(self, rows: Tensor, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
        """Yield runs of the rows, with their probabilities [run, C]."""
        if not self.is_calibrated and len(self.classes) > 1:
            warnings.warn(
                "the probabilities are not calibrated, as no class has two different rows",
                stacklevel=3,
            )
        for span, queries, prototypes in self._chunks(rows, device, len(self.classes)):
            yield span, prototypes.distances(queries.rows, self.temperature).neg_().softmax(1)

    def _chunks(
        self, rows: Tensor, device: torch.device, outputs: int
    ) -> Iterator[tuple[slice, Table, Prototypes]]:
        """Yield runs of checked, transformed rows, few enough to bound the memory."""
        self._check_width(rows.shape[1])
        in_place = rows.dtype in (torch.float32, torch.float64) and rows.stride(1) == 1
        copied = 0 if in_place and not self.transform.steps else self.width
        step = max(1, (2**21 if device.type == "cpu" else 2**26) // max(copied + outputs, 32))
        for first in range(0, len(rows), step):
            report_progress("predicting", first, len(rows))
            table = as_table(rows[first : first + step].to(device), first)
            if self.transform.steps:
                table = transformed(self.transform, table.rows)
            table = table._replace(
                rows=as_type(table.rows, torch.promote_types(table.rows.dtype, torch.float32))
            )
            key = table.rows.dtype, table.rows.device
            if key not in self._prototypes:
                self._prototypes[key] = self.centroids.ready_for(table.rows)
            yield slice(first, first + step), table, self._prototypes[key]

    @cached_property
    def _prototypes(self) -> dict[tuple[torch.dtype, torch.device], Prototypes]:
        return {}

    def _check_width(self, width: int) -> None:
        if width != self.width:
            raise ValueError(
                f"the classifier was fitted on features of width {self.width}, "
                f"but these have width {width}"
            )

    def save(self, path: str | os.PathLike[str], asked: str | None) -> None:
        """`asked` is the transform's name, if it was given as one."""
        transform, arrays = self.transform.to_record()
        arrays = {f"transform.{name}": array for name, array in arrays.items()}
        sample = {f"sample_{name}": tensor for name, tensor in self.sample._asdict().items()}
        tensors = self.centroids._asdict() | sample | {"fold_gaps": self.fold_gaps}
        arrays |= {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        classes = (
            label_array(self.classes.tolist()) if self.classes.dtype == object else self.classes
        )
        if classes.dtype == object:
            raise ValueError("a classifier can be saved only if its labels are numbers or strings")
        settings = {name: getattr(self, name) for name in _PLAIN_FIELDS}
        settings |= {"transform": transform, "asked": asked}
        write_record(path, "classifier", FORMAT_VERSION, settings, arrays | {"classes": classes})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> tuple[Self, str | None]:
        settings, arrays = read_record(path, "classifier", FORMAT_VERSION)
        try:
            classes, prefix = arrays.pop("classes"), "transform."
            own = {
                name.removeprefix(prefix): x
                for name, x in arrays.items()
                if name.startswith(prefix)
            }
            tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
            model = cls(
                transform=Chain(Chain.from_record(settings["transform"], own)),
                classes=classes,
                centroids=Centroids(tensors["sums"].double(), tensors["counts"].long()),
                sample=Sample(*(tensors[f"sample_{name}"] for name in Sample._fields)),
                fold_gaps=tensors["fold_gaps"],
                **{name: settings[name] for name in _PLAIN_FIELDS},
            )
            model._check_whole()
            return model, settings["asked"]
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{path} is a damaged classifier: {error}") from None

    def _check_whole(self) -> None:
        (sums, counts), dim = self.centroids, self.transform(torch.zeros(self.width)).shape[0]
        if (sums.shape, counts.shape) != ((len(self.classes), dim), self.classes.shape):
            raise ValueError("its arrays differ in size")
        if not (sums.isfinite().all() and counts.max() > 0 and self.temperature > 0):
            raise ValueError("it has impossible values")


_PLAIN_FIELDS = ("width", "columns", "temperature", "is_calibrated")


def _sampled(bank: FeatureBank) -> tuple[np.ndarray, Tensor]:
    """Return the rows with the smallest hashes, and those."""
    rows = np.sort(bank.index.rows())
    hashes = bank.hash_rows(rows).topk(min(len(rows), MOST_ROWS), largest=False)
    return rows[hashes.indices.cpu().numpy()], hashes.values


def _union(*parts: Any) -> np.ndarray:
    arrays = [np.asarray(part) for part in parts]
    kinds = {isinstance(label, str | bytes) for array in arrays for label in array.tolist()}
    if len(kinds) > 1:
        raise ValueError("the labels mix strings and numbers; a classifier's must be of one kind")
    return np.unique(np.concatenate([array for array in arrays if len(array)]))

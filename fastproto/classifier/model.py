"""What a classifier has learned, under the labels and columns that it knows."""

import copy
import re
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.classifier.means import Means
from fastproto.classifier.supports import Supports
from fastproto.data.arrays import ClassEmbeddings, Labels, as_numpy
from fastproto.data.bank import FeatureBank, stack_class_embeddings
from fastproto.data.inputs import Rows, check_same_model
from fastproto.data.labels import label_array, match_labels, respell_labels
from fastproto.io.names import label_key
from fastproto.kernels.linalg import float64_home
from fastproto.methods.method import Method
from fastproto.utils.checks import first_few

_EAGER_ROWS = 4096  # past which an update waits to be fitted, so that a stream stays linear


@dataclass(frozen=True, eq=False)
class Model:
    """Never changed in place, so a call that fails leaves the last model whole."""

    learner: Means | Supports
    classes: np.ndarray  # sorted
    width: int  # of the features
    columns: list[str] | None  # their names, if they had any
    embedding_model: str | None  # that gave them, if their bank recorded one

    @classmethod
    def fit(
        cls,
        bank: FeatureBank,
        method: Method,
        more_classes: Labels | None = None,
        class_embeddings: ClassEmbeddings | bool | None = None,
        frozen: bool = False,
    ) -> "Model":
        """Fit `method`. If it is `frozen`, its transform is fitted on these rows and no others."""
        if method.transductive:
            raise ValueError(
                f"{method.name} is transductive: its answer for a row depends on the other "
                "queries, so it cannot be deployed. Use an inductive method, such as auto"
            )
        chain = copy.deepcopy(method.transform).eval()
        bank = bank.to(float64_home(bank.device)).with_columns(chain.columns)
        recorded = [step.model for step in chain.steps if step.model]
        for expected in recorded:
            check_same_model("the features", bank.model, expected)
        if class_embeddings is None:
            class_embeddings = bank.class_embeddings is not None
        learner: Means | Supports = Supports(chain, copy.deepcopy(method.head))
        if frozen or (method.is_fused and chain.is_fitted and class_embeddings is False):
            learner = Means.start(chain, bank)
        embedding_model = bank.model or next(iter(recorded), None)
        start = cls(learner, bank.classes[:0], bank.dim, bank.columns, embedding_model)
        return start.extended(bank, more_classes, class_embeddings)

    @property
    def name(self) -> str:
        return Method(self.learner.chain, self.learner.head).name

    def extended(
        self,
        bank: FeatureBank,
        more_classes: Labels | None = None,
        class_embeddings: ClassEmbeddings | bool | None = None,
    ) -> "Model":
        """Return the model with these rows too. `more_classes` may name some that have none yet."""
        bank = bank.with_columns(self.columns)
        self._check_source(bank.dim, bank.model)
        own = _respelled(bank.classes, self.classes)
        classes = _union(self.classes, own)
        if more_classes is not None:
            classes = _union(classes, _respelled(_union(as_numpy(more_classes)), classes))
        names = self._names_for(classes, bank, class_embeddings)
        learner = self.learner.renumbered(classes.searchsorted(self.classes), len(classes))
        bank = bank.to(float64_home(bank.device))
        return self._with(learner.added(bank, classes.searchsorted(own)), classes, names)

    def without(self, labels: list[Hashable]) -> "Model":
        """Return the model with neither these classes nor their rows."""
        labels = list(dict.fromkeys(labels))
        dropped = match_labels(label_array(labels), self.classes)
        if unknown := [repr(label) for label, at in zip(labels, dropped, strict=True) if at < 0]:
            raise ValueError(f"there is no class {first_few(unknown, len(unknown))} to forget")
        is_kept = ~np.isin(np.arange(len(self.classes)), dropped)
        if np.count_nonzero(self.learner.counts[is_kept]) < 2:
            raise ValueError("forgetting these would leave fewer than two classes")
        places, names = np.where(is_kept, is_kept.cumsum() - 1, -1), self.learner.class_embeddings
        learner = self.learner.renumbered(places, int(is_kept.sum()))
        kept_names = None if names is None else names[torch.from_numpy(is_kept)]
        return self._with(learner, self.classes[is_kept], kept_names)

    def calibrated(self, reject: float | None = None) -> Self:
        """Do now what would wait for the first prediction, and raise if `reject` cannot be had."""
        _, calibration = self.learner.predictor, self.learner.calibration
        if reject is not None:
            calibration.threshold(reject)
        return self

    def checked(self, rows: Rows) -> Tensor:
        """Return the features of rows to label, once they are known to be of this model's kind."""
        features = rows.features
        if features.ndim != 2 or features.numel() == 0:
            shape = list(features.shape)
            raise ValueError(f"the features must have shape [n, D] and not be empty; got {shape}")
        self._check_source(features.shape[1], rows.model)
        return features

    def probabilities(
        self, rows: Tensor, device: torch.device | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield chunks of the rows, with their probabilities [chunk, C]."""
        predictor, calibration = self.learner.predictor, self.learner.calibration
        if calibration.accuracy is None and len(predictor.places) > 1:
            warnings.warn(
                "the probabilities are not calibrated, as no row can be left out of its class",
                stacklevel=3,
            )
        for span, table in predictor.chunks(rows, device):
            yield span, predictor.logits(table, calibration.temperature).softmax(1)

    def novelty(self, rows: Tensor, device: torch.device | None = None) -> np.ndarray:
        predictor, found = self.learner.predictor, np.empty(len(rows))
        for span, table in predictor.chunks(rows, device):
            found[span] = predictor.novelty(table).cpu().numpy()
        return found

    def _with(self, learner: Means | Supports, classes: np.ndarray, names: Tensor | None) -> Self:
        if isinstance(learner, Supports):
            learner = replace(learner, class_embeddings=names)
            if learner.counts.sum() <= _EAGER_ROWS or not learner.chain.is_fitted:
                _ = learner.predictor  # here a fit may fail, and the caller must hear of it now
        elif names is not None:
            raise ValueError(
                "this classifier keeps class means and not rows, so class_embeddings cannot be "
                "added to it; fit it again with them"
            )
        return replace(self, learner=learner, classes=classes)

    def _names_for(
        self, classes: np.ndarray, bank: FeatureBank, given: ClassEmbeddings | bool | None
    ) -> Tensor | None:
        """Return the embeddings [C, D] of `classes`: those given, else known, else the bank's."""
        known = self.learner.class_embeddings
        if given is False or (given is None and known is None):
            return None
        sources: list[ClassEmbeddings] = [bank.class_embeddings or {}]
        if known is not None:
            sources.append(dict(zip(self.classes.tolist(), known, strict=True)))
        if given is not None and given is not True:
            sources.append(given)
            _check_names(given, classes)
        if not any(sources):
            raise ValueError("the features record no class embeddings; pass {label: vector}")
        merged: dict[Any, Any] = {}
        for source in filter(None, sources):
            labels = respell_labels(label_array(list(source)), classes).tolist()
            merged |= dict(zip(labels, source.values(), strict=True))
        return stack_class_embeddings(merged, classes, self.width)

    def _check_source(self, width: int, embedding_model: str | None) -> None:
        check_same_model("the features", embedding_model, self.embedding_model)
        if width != self.width:
            raise ValueError(
                f"the classifier was fitted on features of width {self.width}, "
                f"but these have width {width}"
            )


def _check_names(given: ClassEmbeddings, classes: np.ndarray) -> None:
    if not hasattr(given, "keys") or not given:
        raise TypeError("class_embeddings must map each label to a vector")
    labels = label_array(list(given))
    if unknown := [repr(x) for x in labels[match_labels(labels, classes) < 0].tolist()]:
        raise ValueError(
            f"class_embeddings names unknown classes: {first_few(unknown, len(unknown))}"
        )


def _respelled(labels: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return the labels as `known` writes them, in their own array if that changes nothing."""
    if not len(known) or (labels.dtype.kind == known.dtype.kind and known.dtype.kind in "iub"):
        return labels
    # Numbers beside names alone are more likely the codes of those names than new classes.
    is_numeric = any(re.fullmatch(r"0|-?[1-9]\d*", label_key(x)) for x in known.tolist())
    if labels.dtype.kind in "iuf" and not is_numeric:
        return labels
    return respell_labels(labels, known)


def _union(*parts: np.ndarray) -> np.ndarray:
    kinds = {isinstance(label, str | bytes) for part in parts for label in part.tolist()}
    if len(kinds) > 1:
        raise ValueError("the labels mix strings and numbers; a classifier's must be of one kind")
    union = np.unique(np.concatenate([part for part in parts if len(part)] or parts))
    is_plain = union.dtype == object and set(map(type, union)) in ({float}, {bool}, {bytes})
    return np.array(union.tolist()) if is_plain else union  # which a file can hold

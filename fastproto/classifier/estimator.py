"""The classifier as scikit-learn expects one."""

import os
import warnings
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
from torch import Tensor

from fastproto.classifier.model import Model
from fastproto.data.arrays import as_numpy, as_tensor
from fastproto.data.bank import FeatureBank
from fastproto.data.inputs import as_bank
from fastproto.transforms import Chain
from fastproto.utils.checks import require_memory


class PrototypeClassifier(ClassifierMixin, BaseEstimator):
    """Gives each row the class with the nearest mean. It computes where the rows are.

    Args:
        transform: a fitted transform, or a name such as "lda+l2" or an unfitted transform, which
            is fitted on the first training rows and then frozen.

    Attributes:
        classes_: the labels [C], sorted.
        class_counts_: the training rows in each [C].
        prototypes_: their means [C, d], after the transform.
        transform_: the fitted transform.
        temperature_: what the squared distances are divided by in `predict_proba`.
    """

    def __init__(self, transform: Any = None) -> None:
        self._transform = transform

    # scikit-learn takes anything with an attribute called `transform` for a transformer.

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {"transform": self._transform}

    def set_params(self, **params: Any) -> Self:
        if unknown := set(params) - {"transform"}:
            raise ValueError(f"Invalid parameter {unknown.pop()!r}; there is only 'transform'")
        self._transform = params.get("transform", self._transform)
        return self

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn afresh from rows [n, D] and their labels, or from a FeatureBank or a file."""
        return self._adopt(Model.fit(self._bank(X, y, PrototypeClassifier()), self._transform))

    def partial_fit(self, X: Any, y: Any = None, classes: Any = None) -> Self:
        """Add rows, of known classes or new ones. `classes` may name some that will come later."""
        if not hasattr(self, "_model"):
            return self._adopt(
                Model.fit(self._bank(X, y, PrototypeClassifier()), self._transform, classes)
            )
        return self._adopt(self._model.extended(self._bank(X, y, self), classes))

    def predict(self, X: Any) -> np.ndarray:
        """Return the label [n] of each row."""
        rows = self._rows_to_label(X)
        return self.classes_[self._model.predict(rows)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities [n, C], in float64 for rows of float64 and else in float32."""
        rows = self._rows_to_label(X)
        shape = (len(rows), len(self.classes_))
        dtype = np.float64 if rows.dtype == torch.float64 else np.float32
        require_memory(
            shape[0] * shape[1] * dtype().itemsize, "the probabilities", "pass fewer rows"
        )
        found = np.empty(shape, dtype)
        for span, part in self._model.probabilities(rows, rows.device):
            torch.from_numpy(found[span]).copy_(part)
        return found

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the classifier, atomically, in a versioned format that holds no code."""
        check_is_fitted(self)
        self._model.save(path, self._transform if isinstance(self._transform, str) else None)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a saved classifier, which can go on learning."""
        model, name = Model.load(path)
        return cls(name or (model.transform if model.transform.steps else None))._adopt(model)

    def _adopt(self, model: Model) -> Self:
        self._model, self.classes_, self.n_features_in_ = model, model.classes, model.width
        self.class_counts_ = model.centroids.counts.cpu().numpy().copy()
        self.prototypes_ = model.centroids.means.cpu().numpy()
        self.transform_: Chain = model.transform
        self.temperature_ = model.temperature
        if model.columns is not None:
            self.feature_names_in_ = np.array(model.columns, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self

    def _bank(self, X: Any, y: Any, judge: "PrototypeClassifier") -> FeatureBank:
        """`judge` holds X to its own width and names; a new one records them, and is dropped."""
        if isinstance(X, FeatureBank | str | os.PathLike):
            return as_bank(X, y).with_columns(getattr(judge, "feature_names_in_", None))
        if y is None:
            raise ValueError(
                "PrototypeClassifier requires y to be passed, but the target y is None"
            )
        rows, labels = judge._rows(X), column_or_1d(as_numpy(y), warn=True)
        with warnings.catch_warnings():  # a row or two a class is no sign of a mistake here
            warnings.filterwarnings("ignore", "The number of unique classes")
            check_classification_targets(labels)
        bank = FeatureBank(rows, labels)
        bank.index.names = bank.classes.astype(labels.dtype)
        bank.columns = list(getattr(judge, "feature_names_in_", ())) or None
        return bank

    def _rows_to_label(self, X: Any) -> Tensor:
        check_is_fitted(self)
        if isinstance(X, FeatureBank):
            return X.with_columns(self._model.columns).features
        return self._rows(X)

    def _rows(self, X: Any) -> Tensor:
        is_first = not hasattr(self, "_model")
        if not (isinstance(X, Tensor) or hasattr(X, "__cuda_array_interface__")):
            # Values are checked later, a run at a time, as they are read.
            return as_tensor(validate_data(self, X, reset=is_first, ensure_all_finite=False), "X")
        rows = as_tensor(X, "X")
        if rows.ndim != 2 or rows.numel() == 0:
            raise ValueError(f"X must have shape [n, D] and not be empty; got {list(rows.shape)}")
        return rows

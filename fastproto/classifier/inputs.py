"""An estimator's X and y as banks and rows: arrays by scikit-learn's rules, the rest by ours."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d
from torch import Tensor

from fastproto.classifier.model import Model
from fastproto.data.arrays import as_numpy, as_tensor
from fastproto.data.bank import FeatureBank
from fastproto.data.inputs import Rows, as_bank, as_rows
from fastproto.io.files import is_path
from fastproto.io.frames import is_table


def bank_to_learn(estimator: BaseEstimator, X: Any, y: Any, model: Model | None) -> FeatureBank:
    """Return labelled rows, with the columns of `model` if they are to join one."""
    columns = None if model is None else model.columns
    names_labels = y is None or is_path(y)  # or their column
    if _describes_itself(X) and (names_labels or not _is_matrix(X) or columns is not None):
        return as_bank(X, y, columns=columns)
    if y is None:
        if getattr(X, "ndim", None) == 3:
            return as_bank(X)
        name = type(estimator).__name__
        raise ValueError(f"{name} requires y to be passed, but the target y is None")
    rows, labels = _matrix(estimator, X, model), column_or_1d(as_numpy(y), warn=True)
    with warnings.catch_warnings():  # a row or two a class is no sign of a mistake here
        warnings.filterwarnings("ignore", "The number of unique classes")
        check_classification_targets(labels)
    bank = FeatureBank(rows, labels)
    bank.index.names = bank.classes.astype(labels.dtype)
    if _is_matrix(X) and all(isinstance(name, str) for name in X.columns):
        bank.columns = list(X.columns)
    return bank


def rows_to_label(estimator: BaseEstimator, X: Any, model: Model) -> Tensor:
    """Return the features [n, D]. Their values are checked later, a chunk at a time."""
    if type(X) is np.ndarray and X.dtype.kind == "f" and X.shape[1:] == (model.width,) and len(X):
        return as_tensor(X, "X")  # scikit-learn's checks take longer than one row's prediction
    if _describes_itself(X) and (model.columns is not None or not _is_matrix(X)):
        return model.checked(as_rows(X, model.columns))
    return model.checked(Rows(_matrix(estimator, X, model)))


def _describes_itself(X: Any) -> bool:
    is_mapping = isinstance(X, Mapping) and not hasattr(X, "toarray")  # SciPy's DOK is a dict
    return isinstance(X, FeatureBank) or is_mapping or is_path(X) or is_table(X)


def _is_matrix(X: Any) -> bool:
    """Return whether X is a DataFrame of numbers alone, all of which scikit-learn would use."""
    if not (is_table(X) and hasattr(type(X), "dtypes") and hasattr(type(X), "columns")):
        return False
    return all(
        kind.is_numeric() if hasattr(kind, "is_numeric") else kind.kind in "biuf"
        for kind in set(X.dtypes)
    )


def _matrix(estimator: BaseEstimator, X: Any, model: Model | None) -> Tensor:
    if isinstance(X, Tensor) or hasattr(X, "__cuda_array_interface__"):
        return as_tensor(X, "X")
    array = check_array(X, ensure_all_finite=False, estimator=estimator, input_name="X")
    if model is not None and array.shape[1] != model.width:
        raise ValueError(
            f"X has {array.shape[1]} features, but {type(estimator).__name__} is expecting "
            f"{model.width} features as input."
        )
    return as_tensor(array, "X")

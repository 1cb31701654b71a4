"""The classifiers, as scikit-learn expects them."""

from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d

from fastproto.classifier import storage
from fastproto.classifier.calibration import checked_share
from fastproto.classifier.inputs import bank_to_learn, rows_to_label
from fastproto.classifier.means import Means
from fastproto.classifier.model import Model
from fastproto.classifier.module import ClassifierModule
from fastproto.classifier.parameters import nested_parameters, with_parameters
from fastproto.data.arrays import Array, ClassEmbeddings, Labels, as_numpy
from fastproto.data.bank import FeatureBank
from fastproto.data.inputs import Features, as_bank
from fastproto.data.labels import Grouping, match_labels
from fastproto.io.files import is_path
from fastproto.io.layouts import Path
from fastproto.methods.method import MethodLike, make_method
from fastproto.transforms import Chain
from fastproto.utils.checks import require_memory
from fastproto.utils.progress import progress_if_slow


class _Classifier(ClassifierMixin, BaseEstimator):
    """What the classifiers share. A call that fails leaves one as it was."""

    _method_parameter: ClassVar[str]
    _model: Model
    method: MethodLike
    reject: float | None

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters and, if `deep`, the arguments of the method's steps."""
        own = self._method_parameter
        nested = nested_parameters(self.method) if deep else {}
        params = {own: self.method} | {f"{own}__{name}": x for name, x in nested.items()}
        return params | ({"reject": self.reject} if "reject" in vars(self) else {})

    def set_params(self, **params: Any) -> Self:
        """Set parameters, among them nested ones such as `method__kernel__gamma`."""
        own, known = self._method_parameter, self.get_params(deep=False)
        prefix = f"{own}__"
        nested = {k.removeprefix(prefix): x for k, x in params.items() if k.startswith(prefix)}
        if unknown := [k for k in params if k not in known and not k.startswith(prefix)]:
            raise ValueError(f"Invalid parameter {unknown[0]!r}; there are {list(known)}")
        method = params.get(own, self.method)
        self.method = with_parameters(method, nested) if nested else method
        if "reject" in params:
            self.reject = params["reject"]
        return self

    def forget(self, labels: Hashable | Iterable[Hashable]) -> Self:
        """Drop a class, or several, with their rows.

        Raises:
            ValueError: if a class is unknown, or fewer than two would be left.
        """
        is_one = isinstance(labels, str | bytes) or not isinstance(labels, Iterable)
        given: Any = [labels] if is_one or getattr(labels, "ndim", 1) == 0 else labels
        given = [x.item() if hasattr(x, "item") else x for x in given]
        return self._adopt(self._fitted().without(given))

    def predict(self, X: Features) -> np.ndarray:
        """Return the label [n] of each row. With `reject`, an unfamiliar row gets None.

        Raises:
            ValueError: if the rows are not finite, or of another width or model.
        """
        model = self._fitted()
        rows = rows_to_label(self, X, model)
        if rows.shape[0] == 1 and self.reject is None:  # spared the cost of watching progress
            return model.classes[model.learner.predictor.predict(rows)]
        with progress_if_slow():
            labels = model.classes[model.learner.predictor.predict(rows)]
            if (threshold := self.threshold_) is None:
                return labels
            labels = labels.astype(object)
            labels[model.novelty(rows) > threshold] = None
            return labels

    @progress_if_slow()
    def predict_proba(self, X: Features) -> np.ndarray:
        """Return calibrated probabilities [n, C]: float64 for rows of float64, else float32."""
        model = self._fitted()
        rows = rows_to_label(self, X, model)
        dtype = np.dtype(np.float64 if rows.dtype == torch.float64 else np.float32)
        shape = len(rows), len(model.classes)
        require_memory(shape[0] * shape[1] * dtype.itemsize, "the probabilities", "pass fewer rows")
        found = np.empty(shape, dtype)
        for span, part in model.probabilities(rows):
            torch.from_numpy(found[span]).copy_(part)
        return found

    @progress_if_slow()
    def novelty(self, X: Features) -> np.ndarray:
        """Return a score [n] that is larger for a row that is less like any class."""
        model = self._fitted()
        return model.novelty(rows_to_label(self, X, model))

    def score(
        self, X: Features, y: Labels | Path | None = None, sample_weight: Array | None = None
    ) -> float:
        """Return the accuracy on rows and their labels. A rejected row counts as wrong."""
        model = self._fitted()
        if y is None or is_path(y):
            X = bank = as_bank(X, y, columns=model.columns)
            y = bank.labels
        codes, names = Grouping.from_labels(column_or_1d(as_numpy(y)))
        places, predictions = match_labels(names, model.classes)[codes], self.predict(X)
        if len(places) != len(predictions):
            raise ValueError(f"X has {len(predictions)} rows, but there are {len(places)} labels")
        weights = None if sample_weight is None else as_numpy(sample_weight)
        is_right = (places >= 0) & (predictions == model.classes[places])
        return float(np.average(is_right, weights=weights))

    def to_module(
        self, novelty: bool = False, dtype: torch.dtype = torch.float32
    ) -> torch.nn.Module:
        """Return a module from features [n, D] to logits [n, C], whose softmax is `predict_proba`.

        It is a copy, which later learning does not change. With `novelty` it returns that too.

        Example:
            >>> network = torch.nn.Sequential(backbone, model.to_module()).eval()
            >>> torch.onnx.export(network, (images,), "model.onnx")
        """
        return ClassifierModule(self._fitted(), novelty, dtype)

    def save(self, path: Path) -> None:
        """Write the classifier, atomically. The file holds no code, but does hold training rows."""
        asked = self.method if isinstance(self.method, str) else None
        storage.save(path, storage.Saved(self._fitted(), asked, checked_share(self.reject)))

    @property
    def class_counts_(self) -> np.ndarray:
        return self._fitted().learner.counts.copy()

    @property
    def transform_(self) -> Chain:
        return self._fitted().learner.predictor.chain

    @property
    def temperature_(self) -> float:
        return self._fitted().learner.calibration.temperature

    @property
    def accuracy_(self) -> float | None:
        return self._fitted().learner.calibration.accuracy

    @property
    def threshold_(self) -> float | None:
        share = checked_share(self.reject)
        return None if share is None else self._fitted().learner.calibration.threshold(share)

    def _fitted(self) -> Model:
        if not hasattr(self, "_model"):
            check_is_fitted(self)
        return self._model

    def _adopt(self, model: Model) -> Self:
        self._model, self.classes_, self.n_features_in_ = model, model.classes, model.width
        self.embedding_model_ = model.embedding_model
        if model.columns is not None:
            self.feature_names_in_ = np.array(model.columns, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self


class FewShotClassifier(_Classifier):
    """Any inductive method as a scikit-learn classifier. It computes where the rows are.

    Args:
        method: a name that `compare` takes, such as "l2+logistic(C=30)", or the steps themselves.
            Transforms that are not yet fitted are fitted on the training rows.
        reject: the share of rows of the known classes to turn away, as the least familiar.

    Attributes:
        classes_, class_counts_: the sorted labels [C], and the training rows of each.
        accuracy_: the cross-validated accuracy, or None if no row can be left out of its class.
        temperature_: what the logits are divided by in `predict_proba`.
        threshold_: the novelty above which `predict` gives None, if there is a `reject`.
        transform_: the fitted transforms of the bank.
        embedding_model_: the model that gave the features, if their bank recorded one.

    Example:
        >>> model = fp.FewShotClassifier(reject=0.05).fit(features, labels)
        >>> model.predict(new_features)
    """

    _method_parameter = "method"

    def __init__(self, method: MethodLike = "auto", reject: float | None = None) -> None:
        self.method, self.reject = method, reject

    @progress_if_slow()
    def fit(
        self,
        X: Features,
        y: Labels | Path | None = None,
        class_embeddings: ClassEmbeddings | bool | None = None,
    ) -> Self:
        """Learn afresh from rows [n, D] and their labels, or from a bank, a table or a file.

        `class_embeddings` is {label: [D]} for every class, such as the embeddings of their names.
        By default it is what the bank records, and False is none.

        Raises:
            ValueError: if the method is transductive, or the embeddings do not match the classes.
        """
        bank = bank_to_learn(self, X, y, None)
        model = Model.fit(bank, make_method(self.method), None, class_embeddings)
        return self._adopt(model.calibrated(checked_share(self.reject)))

    @progress_if_slow()
    def partial_fit(
        self,
        X: Features,
        y: Labels | Path | None = None,
        classes: Labels | None = None,
        class_embeddings: ClassEmbeddings | bool | None = None,
    ) -> Self:
        """Add rows, of known classes or new ones, as if all had been given to `fit`.

        `classes` may name some that will come later. If the model has class embeddings, a new
        class needs one too; False drops them all.
        """
        model = getattr(self, "_model", None)
        bank = bank_to_learn(self, X, y, model)
        if model is None:
            return self._adopt(Model.fit(bank, make_method(self.method), classes, class_embeddings))
        return self._adopt(model.extended(bank, classes, class_embeddings))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read any saved classifier, which can go on learning.

        Raises:
            ValueError: if the file is no classifier, is damaged, or is of a later version.
        """
        saved = storage.load(path)
        return cls(saved.method, saved.reject)._adopt(saved.model)


class PrototypeClassifier(_Classifier):
    """Gives each row the class with the nearest mean, and keeps the means in place of the rows.

    It has the methods and attributes of `FewShotClassifier`, and `prototypes_`, the means [C, d]
    after the transform.

    Args:
        transform: a fitted transform, or a name such as "lda+l2" or an unfitted transform, which
            is fitted on the first training rows and then frozen. Read it back with `get_params`:
            scikit-learn takes anything with an attribute of that name for a transformer.

    Example:
        >>> fp.PrototypeClassifier("l2").fit(features, labels).predict(new_features)
    """

    _method_parameter, reject = "transform", None

    def __init__(self, transform: MethodLike = None) -> None:
        self._transform = transform

    @property
    def method(self) -> MethodLike:
        return self._transform

    @method.setter
    def method(self, transform: MethodLike) -> None:
        self._transform = transform

    @progress_if_slow()
    def fit(self, X: Features, y: Labels | Path | None = None) -> Self:
        """Learn afresh from rows [n, D] and their labels, or from a bank, a table or a file."""
        return self._adopt(self._start(bank_to_learn(self, X, y, None), None).calibrated())

    @progress_if_slow()
    def partial_fit(
        self, X: Features, y: Labels | Path | None = None, classes: Labels | None = None
    ) -> Self:
        """Add rows, of known classes or new ones. `classes` may name some that will come later."""
        model = getattr(self, "_model", None)
        bank = bank_to_learn(self, X, y, model)
        return self._adopt(model.extended(bank, classes) if model else self._start(bank, classes))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a saved classifier of prototypes, which can go on learning."""
        saved = storage.load(path)
        if not isinstance(saved.model.learner, Means) or saved.reject is not None:
            raise ValueError(f"{path} holds a FewShotClassifier; read it with that class's load")
        return cls(saved.method)._adopt(saved.model)

    @property
    def prototypes_(self) -> np.ndarray:
        learner = self._fitted().learner
        assert isinstance(learner, Means)
        return learner.prototypes.cpu().numpy()

    def _start(self, bank: FeatureBank, classes: Labels | None) -> Model:
        method = make_method(self._transform)
        if not method.is_fused:
            raise ValueError(
                f"a PrototypeClassifier takes transforms such as l2 or lda+l2, not {method.name}; "
                "a FewShotClassifier takes any inductive method"
            )
        return Model.fit(bank, method, classes, False, frozen=True)

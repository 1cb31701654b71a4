"""A classifier's file: plain settings and arrays, which run no code."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastproto.classifier.calibration import Calibration, Evidence
from fastproto.classifier.fast_predictors import make_predictor
from fastproto.classifier.folds import Block
from fastproto.classifier.means import Means, Sample
from fastproto.classifier.model import Model
from fastproto.classifier.parameters import steps_of
from fastproto.classifier.supports import Supports, unfitted
from fastproto.data.labels import label_array
from fastproto.heads import ClassPrior, Prototype
from fastproto.io.layouts import Path
from fastproto.io.records import read_record, write_record
from fastproto.methods.method import Method, MethodLike, make_method
from fastproto.transforms import Chain
from fastproto.transforms.records import UnknownKindError, as_array, describe_step, rebuild_step

FORMAT_VERSION = 2
Arrays = dict[str, np.ndarray]


class Saved(NamedTuple):
    model: Model
    asked: str | None = None  # the method's name, if it was given as one
    reject: float | None = None

    @property
    def method(self) -> MethodLike:
        """The argument that would make such a classifier."""
        chain, head = self.model.learner.chain, self.model.learner.head
        if self.asked is None and type(head) is Prototype:
            return chain if chain.steps else None
        return self.asked or steps_of(Method(chain, head))


def describe_rows(model: Model) -> str:
    """Say which of the training rows the model holds."""
    if isinstance(model.learner, Supports):
        return f"all {model.learner.counts.sum():,} training rows, as they were given"
    count = len(model.learner.sample.rows)
    return f"each class's sum and {count:,} training rows, after the transform"


def save(path: Path, saved: Saved) -> None:
    model, learner = saved.model, saved.model.learner
    classes = (
        label_array(model.classes.tolist()) if model.classes.dtype == object else model.classes
    )
    if classes.dtype == object:
        raise ValueError("a classifier can be saved only if its labels are numbers or strings")
    transform, fitted = learner.predictor.chain.to_record()
    temperature, accuracy, novelties = learner.calibration
    settings, arrays = _means_record(learner) if isinstance(learner, Means) else _record(learner)
    settings |= {
        "holds": describe_rows(model), "method": model.name, "asked": saved.asked,
        "width": model.width, "columns": model.columns, "model": model.embedding_model,
        "transform": transform, "temperature": temperature, "accuracy": accuracy,
        "reject": saved.reject,
    }  # fmt: skip
    arrays |= {f"transform.{name}": array for name, array in fitted.items()}
    arrays |= {"classes": classes, "novelties": np.array(novelties)}
    write_record(path, "classifier", FORMAT_VERSION, settings, arrays)


def load(path: Path) -> Saved:
    """Read a classifier of any version onto the CPU."""
    settings, arrays = read_record(path, "classifier", FORMAT_VERSION)
    try:
        chain = Chain(Chain.from_record(settings["transform"], _under("transform.", arrays))).eval()
        learner = (_means if "sums" in arrays else _supports)(chain, settings, arrays)
        described = settings["width"], settings["columns"], settings.get("model")
        model = Model(learner, arrays["classes"], *described)
        _check_whole(model)
        if "novelties" in arrays:
            found = Calibration(0, settings["accuracy"], arrays["novelties"].tolist())
        else:  # version 1 has the evidence, but of what it says only the temperature
            found = learner.calibration
        if not settings["temperature"] > 0:
            raise ValueError("its temperature is not positive")
        vars(learner)["calibration"] = found._replace(temperature=settings["temperature"])
        return Saved(model, settings["asked"], settings.get("reject"))
    except UnknownKindError as error:
        raise ValueError(f"{path} cannot be opened: {error}") from None
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is a damaged classifier: {error}") from None


def _means_record(learner: Means) -> tuple[dict[str, Any], Arrays]:
    arrays = _named("sample_", learner.sample._asdict()) | _named("folds.", learner.folds._asdict())
    return {}, arrays | {"sums": as_array(learner.sums), "counts": learner.counts}


def _means(chain: Chain, settings: Any, arrays: Arrays) -> Means:
    if "fold_gaps" in arrays:  # version 1
        gaps = torch.from_numpy(arrays["fold_gaps"]).double()
        unknown = gaps.new_full((len(gaps),), math.nan)
        folds = Evidence.joined([Evidence.from_gaps(gaps, unknown)] if gaps.numel() else [])
    else:
        folds = Evidence(**_tensors("folds.", arrays))
    sums, sample = torch.from_numpy(arrays["sums"]).double(), Sample(**_tensors("sample_", arrays))
    return Means(chain, sums, arrays["counts"].astype(np.int64), sample, folds)


def _record(learner: Supports) -> tuple[dict[str, Any], Arrays]:
    """The head's state is stored too, so that opening the file fits nothing."""
    (rows, labels, keys), steps = learner.whole(), []
    stored = rows.cpu().numpy() if rows.dtype == torch.float16 else as_array(rows)
    arrays = {"rows": stored, "labels": labels, "keys": keys}
    for place, step in enumerate(steps_of(Method(Chain(), learner.head))):
        described, arguments = describe_step(step, f"head.{place}.")
        steps.append(described)
        arrays |= arguments
    if learner.class_embeddings is not None:
        arrays["class_embeddings"] = as_array(learner.class_embeddings)
    settings = {"head": steps, "refitted": [not step.is_fitted for step in learner.chain.steps]}
    return settings, arrays | _named("state.", learner.predictor.state)


def _supports(chain: Chain, settings: Any, arrays: Arrays) -> Supports:
    steps = [rebuild_step(x, arrays, f"head.{place}.") for place, x in enumerate(settings["head"])]
    pairs = zip(chain.steps, settings["refitted"], strict=True)
    given = Chain(*(unfitted(step) if is_refitted else step for step, is_refitted in pairs))
    block = Block(torch.from_numpy(arrays["rows"]), arrays["labels"], arrays["keys"])
    if block.rows.shape != (len(block.labels), settings["width"]):
        raise ValueError("its arrays differ in size")
    names = torch.from_numpy(arrays["class_embeddings"]) if "class_embeddings" in arrays else None
    head, classes = make_method(steps).head, len(arrays["classes"])
    learner, places = Supports(given, head, classes, (block,), names), np.unique(block.labels)
    head = Prototype() if len(places) == 1 else head if names is None else ClassPrior(head)
    state = _tensors("state.", arrays)
    vars(learner)["predictor"] = make_predictor(chain, head, state, places, classes)
    return learner


def _check_whole(model: Model) -> None:
    if model.learner.counts.shape != model.classes.shape:
        raise ValueError("its arrays differ in size")
    predictor = model.learner.predictor
    _, table = next(predictor.chunks(torch.ones(1, model.width, dtype=torch.float64, device="cpu")))
    logits = predictor.logits(table)
    if logits.shape[1] != len(model.classes) or not logits.max().isfinite():
        raise ValueError("it has impossible values")


def _named(prefix: str, tensors: dict[str, Tensor]) -> Arrays:
    return {prefix + name: as_array(tensor) for name, tensor in tensors.items()}


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def _tensors(prefix: str, arrays: Arrays) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in _under(prefix, arrays).items()}

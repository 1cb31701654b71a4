"""Few-shot evaluation and prototypical networks on fused C++ and Triton kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastproto import compat as compat
    from fastproto import heads as heads
    from fastproto import nn as nn
    from fastproto import theory as theory
    from fastproto.bank import FeatureBank as FeatureBank
    from fastproto.classifier.estimator import PrototypeClassifier as PrototypeClassifier
    from fastproto.comparison import Comparison as Comparison
    from fastproto.comparison import compare as compare
    from fastproto.confusion import ByClass as ByClass
    from fastproto.diagnosis import Diagnosis as Diagnosis
    from fastproto.diagnosis import diagnose as diagnose
    from fastproto.episodes.source import Episodes as Episodes
    from fastproto.evaluation import evaluate as evaluate
    from fastproto.functional import prototypes as prototypes
    from fastproto.functional import prototypical_logits as prototypical_logits
    from fastproto.functional import prototypical_loss as prototypical_loss
    from fastproto.inputs import load as load
    from fastproto.ranks import spread as spread
    from fastproto.results import Difference as Difference
    from fastproto.results import Result as Result
    from fastproto.sampler import EpisodeSampler as EpisodeSampler
    from fastproto.stats import ClassStats as ClassStats
    from fastproto.stats import class_stats as class_stats
    from fastproto.training.backbones import build_backbone as build_backbone
    from fastproto.training.datasets import load_images as load_images
    from fastproto.training.extraction import extract as extract
    from fastproto.training.images import ImageSet as ImageSet
    from fastproto.training.loop import train as train
    from fastproto.training.runs import Run as Run
    from fastproto.training.runs import load_run as load_run
    from fastproto.training.studies.reproduction import reproduce as reproduce
    from fastproto.transforms import EST as EST
    from fastproto.transforms import L2 as L2
    from fastproto.transforms import LDA as LDA
    from fastproto.transforms import PCA as PCA
    from fastproto.transforms import Center as Center
    from fastproto.transforms import Chain as Chain
    from fastproto.transforms import Transform as Transform

__version__ = "0.1.0"

# Names are imported on first use, so that the command line's help does not wait for torch.
_MODULE_OF = {
    "Difference": "results",
    "EpisodeSampler": "sampler",
    "Episodes": "episodes.source",
    "FeatureBank": "bank",
    "Result": "results",
    "evaluate": "evaluation",
    "load": "inputs",
    "prototypes": "functional",
    "prototypical_logits": "functional",
    "prototypical_loss": "functional",
    "spread": "ranks",
    "ByClass": "confusion",
    "PrototypeClassifier": "classifier.estimator",
    "Comparison": "comparison",
    "compare": "comparison",
    "Diagnosis": "diagnosis",
    "diagnose": "diagnosis",
    "ClassStats": "stats",
    "class_stats": "stats",
    "EST": "transforms",
    "LDA": "transforms",
    "PCA": "transforms",
    "L2": "transforms",
    "Center": "transforms",
    "Chain": "transforms",
    "Transform": "transforms",
    "ImageSet": "training.images",
    "Run": "training.runs",
    "build_backbone": "training.backbones",
    "extract": "training.extraction",
    "load_images": "training.datasets",
    "load_run": "training.runs",
    "reproduce": "training.studies.reproduction",
    "train": "training.loop",
}
_SUBMODULES = ["compat", "heads", "nn", "theory"]
__all__ = [*_MODULE_OF, *_SUBMODULES]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        return value

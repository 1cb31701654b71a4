"""A fitted classifier as a torch module, to follow a backbone and be exported with it."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from fastproto.classifier.model import Model


class ClassifierModule(torch.nn.Module):
    """Maps features [n, D] to calibrated logits [n, C], by plain tensor operations.

    Attributes:
        classes: the label of each column.
    """

    columns: Tensor
    precision: Tensor  # its type follows `to`, whatever the head keeps

    def __init__(self, model: Model, novelty: bool, dtype: torch.dtype) -> None:
        super().__init__()
        predictor = model.learner.predictor
        self.classes = model.classes.tolist()
        self.transform, self._head = copy.deepcopy(predictor.chain), predictor.head
        self._temperature, self._gives_novelty = model.learner.calibration.temperature, novelty
        self._names = {name: f"state_{name.replace('.', '_')}" for name in predictor.state}
        for name, value in predictor.state.items():
            self.register_buffer(self._names[name], value.clone())
        self.register_buffer("precision", torch.zeros((), device=model.learner.device))
        # A class with no rows reads a last column, of -inf.
        ways = len(predictor.places)
        columns = torch.full((predictor.classes,), ways, device="cpu")
        columns[predictor.places.tolist()] = torch.arange(ways, device="cpu")
        self.register_buffer("columns", columns.to(model.learner.device))
        self._has_all_classes = ways == predictor.classes
        self.to(dtype).eval()

    def forward(self, features: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        if not torch.jit.is_tracing():
            return self._outputs(features)
        with _PlainTransposes():
            return self._outputs(features)

    def _outputs(self, features: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        dtype = self.precision.dtype
        rows = self.transform(features.flatten(1).to(dtype)).to(dtype)[None]
        state = {name: getattr(self, buffer) for name, buffer in self._names.items()}
        logits = self._head.logits(state, rows)[0] / self._temperature
        if not self._has_all_classes:
            logits = pad(logits, (0, 1), value=-math.inf)[:, self.columns]
        return (logits, self._head.novelty(state, rows)[0]) if self._gives_novelty else logits


class _PlainTransposes(TorchFunctionMode):
    """Spells x.mT as x.transpose(-2, -1), for ONNX's tracing exporter, which lacks the former."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func == Tensor.mT.__get__:  # type: ignore[attr-defined]
            return args[0].transpose(-2, -1)
        return func(*args, **kwargs or {})

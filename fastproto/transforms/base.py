"""What every transform shares: fitting, chaining, saving and loading."""

import copy
import os
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.data.arrays import as_tensor
from fastproto.data.inputs import as_bank
from fastproto.data.stats import Moments
from fastproto.io.records import read_record, write_record
from fastproto.transforms.leaks import fingerprints
from fastproto.utils.names import Named, build_steps

FORMAT_VERSION = 1
KINDS: dict[str, type] = {}  # the steps that a name can hold


class Transform(Named, torch.nn.Module):
    """A map of features [..., D], applied to supports and queries before they are averaged.

    Attributes:
        backend: the array module that fitted it: "numpy", "cupy" or "torch".
        fitted_rows: hashes of the rows it was fitted on, which `evaluate` refuses to test on.
    """

    learns: ClassVar[tuple[str, ...]] = ()  # the buffers that fitting fills
    needs_labels: ClassVar[bool] = False
    fitted_rows: Tensor

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    def __init__(self) -> None:
        super().__init__()
        self.backend: str | None = None
        self.register_buffer("fitted_rows", torch.empty(0, dtype=torch.int64, device="cpu"))
        for name in self.learns:
            self.register_buffer(name, torch.empty(0))

    @property
    def steps(self) -> list["Transform"]:
        return [self]

    @property
    def is_fitted(self) -> bool:
        return all(getattr(step, name).numel() for step in self.steps for name in step.learns)

    def fit(self, features: Any, labels: Any = None) -> Self:
        """Fit on any form that `evaluate` takes; of a bank with a split, on its train classes."""
        is_matrix = labels is None and len(getattr(features, "shape", ())) == 2
        if is_matrix and any(step.needs_labels for step in self.steps):
            raise ValueError(f"fitting {self.name} on features [n, D] needs their labels")
        bank = as_bank(as_tensor(features, "features")[None] if is_matrix else features, labels)
        return self.fit_moments(Moments(bank.as_base()))

    def fit_moments(self, moments: Moments) -> Self:
        """Fit on statistics that several transforms can share."""
        if self.learns:
            rows = fingerprints(moments.hashes)  # first: afterwards, BLAS threads would slow it
            for name, value in zip(self.learns, self._learn(moments), strict=True):
                setattr(self, name, value.to(moments.bank.device, moments.dtype))
            self._remember(moments, rows)
        return self

    def _learn(self, moments: Moments) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _remember(self, moments: Moments, rows: Tensor) -> None:
        self.fitted_rows, self.backend = rows.to(moments.bank.device), moments.algebra.name

    def _accept(self, features: Any) -> Tensor:
        """Return the input as float32 or float64, once it is known to fit."""
        rows = features if isinstance(features, Tensor) else as_tensor(features, "features")
        if self.learns:
            width = getattr(self, self.learns[0]).shape[-1]
            if width == 0:
                raise ValueError(f"{self.name} is not fitted; call .fit(features, labels) first")
            if rows.shape[-1:] != (width,):
                raise ValueError(
                    f"{self.name} was fitted on features of width {width}, "
                    f"but these have shape {list(rows.shape)}"
                )
        return rows if rows.dtype == torch.float64 else rows.float()

    def __add__(self, other: "Transform | str") -> "Chain":
        return Chain(self, other)

    def __repr__(self) -> str:
        state = "not fitted" if not self.is_fitted else self.backend and f"fitted by {self.backend}"
        return f"<{', '.join(filter(None, [self.name, state]))}>"

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Fitting decides the buffers' shapes, so loading must too.
        for name, buffer in self.named_buffers(recurse=False):
            if isinstance(stored := state.get(prefix + name), Tensor):
                setattr(self, name, torch.empty_like(stored, device=buffer.device))
        super()._load_from_state_dict(state, prefix, *rest)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the transform, atomically, in a versioned format that holds no code."""
        write_record(path, "transform", FORMAT_VERSION, *self.to_record())

    def to_record(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        settings = {
            "steps": [{"name": step.name, "backend": step.backend} for step in self.steps],
            "chain": isinstance(self, Chain),
            "backend": self.backend,
        }
        state = {name: x.float() if x.itemsize < 4 else x for name, x in self.state_dict().items()}
        return settings, {name: tensor.cpu().numpy() for name, tensor in state.items()}

    @staticmethod
    def from_record(settings: Any, arrays: dict[str, np.ndarray]) -> "Transform":
        chain = Chain(*(step["name"] for step in settings["steps"]))
        for step, stored in zip(chain.steps, settings["steps"], strict=True):
            step.backend = stored["backend"]
        transform = chain if settings["chain"] else chain.steps[0]
        transform.backend = settings["backend"]
        transform.load_state_dict({name: torch.from_numpy(x) for name, x in arrays.items()})
        return transform

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a saved transform onto the CPU. `Transform.load` reads one of any kind."""
        settings, arrays = read_record(path, "transform", FORMAT_VERSION)
        try:
            transform = cls.from_record(settings, arrays)
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{path} is a damaged transform: {error}") from None
        if not isinstance(transform, cls):
            raise ValueError(f"{path} holds {transform.name}; read it with Transform.load")
        return transform


class Chain(Transform):
    """Transforms, or their names, applied left to right: Chain("est+l2"), or EST() + L2()."""

    def __init__(self, *parts: Transform | str) -> None:
        super().__init__()
        self.links = torch.nn.ModuleList()
        for part in parts:
            if not isinstance(part, Transform | str):
                raise TypeError(f"a chain holds transforms or their names, not {part!r}")
            self.links.extend(build_steps(part, KINDS) if isinstance(part, str) else part.steps)
        known = [part.fitted_rows.cpu() for part in parts if isinstance(part, Chain)]
        if known:
            self.fitted_rows = torch.cat(known).unique()

    @property
    def steps(self) -> list[Transform]:
        return [step for step in self.links if isinstance(step, Transform)]

    @property
    def name(self) -> str:
        return "+".join(step.name for step in self.steps) or "none"

    def fit_moments(self, moments: Moments) -> Self:
        """Fit each step on the output of those before it."""
        for place, step in enumerate(self.steps):
            step.fit_moments(moments.after(Chain(*self.steps[:place])) if place else moments)
        if any(step.learns for step in self.steps):
            self._remember(moments, fingerprints(moments.hashes))
        return self

    def completed(self, moments: Moments, known: dict[str, Transform] | None = None) -> "Chain":
        """Return a chain in which fitted copies replace the steps that were not fitted.

        `known` keeps those copies, for other chains that start alike on the same `moments`.
        """
        known, steps, is_shared = {} if known is None else known, list[Transform](), True
        for place, step in enumerate(self.steps):
            is_shared = is_shared and not (step.is_fitted and step.learns)
            if not step.is_fitted:
                key = Chain(*self.steps[: place + 1]).name if is_shared else ""
                if not key or key not in known:
                    before = moments.after(Chain(*steps)) if steps else moments
                    known[key] = copy.deepcopy(step).fit_moments(before)
                step = known[key]
            steps.append(step)
        return Chain(*steps)

    def forward(self, features: Any) -> Tensor:
        rows = self._accept(features)
        for step in self.links:
            rows = step(rows)
        return rows

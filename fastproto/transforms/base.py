"""What every transform shares: fitting, chaining, saving and loading."""

import copy
import os
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.data.arrays import Labels, as_tensor
from fastproto.data.bank import FeatureBank
from fastproto.data.fingerprints import Fingerprints
from fastproto.data.inputs import Features, as_bank, as_rows
from fastproto.data.labels import ClassIndex
from fastproto.data.stats import Moments
from fastproto.io.frames import is_table
from fastproto.io.records import read_record, write_record
from fastproto.transforms.records import UnknownKindError, as_array, describe_step, rebuild_step
from fastproto.utils.names import Named, build_steps, kinds_of

FORMAT_VERSION = 2
_PLAIN_FIELDS = ("backend", "columns", "model")


class Transform(Named, torch.nn.Module):
    """A map of features [..., D], applied to supports and queries before they are averaged.

    A subclass defines `forward`. Its constructor may take arrays or parameters, which it keeps
    under the same names. One that is fitted names its buffers in `learns`, and returns their
    values from `_learn`.

    Attributes:
        backend: the array module that fitted it: "numpy", "cupy" or "torch".
        columns: the features' names, if it was fitted on a table. Tables are then matched by name.
        model: the model that gave those features, if their bank recorded one.
        fitted_rows, fitted_cells: exact and tolerant hashes of the rows it was fitted on, which
            `evaluate` refuses to test on.
    """

    learns: ClassVar[tuple[str, ...]] = ()  # the buffers that fitting fills
    needs_labels: ClassVar[bool] = False
    skips_l2 = False  # whether a chain leaves out an l2 that directly follows this step
    fitted_rows: Tensor
    fitted_cells: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.backend: str | None = None
        self.columns: list[str] | None = None
        self.model: str | None = None
        for name in ("fitted_rows", "fitted_cells"):
            self.register_buffer(name, torch.empty(0, dtype=torch.int64, device="cpu"))
        for name in self.learns:
            self.register_buffer(name, torch.empty(0, device="cpu"))

    @property
    def steps(self) -> list["Transform"]:
        return [self]

    @property
    def is_fitted(self) -> bool:
        return all(getattr(step, name).numel() for step in self.steps for name in step.learns)

    @property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints(self.fitted_rows.cpu(), self.fitted_cells.cpu())

    def fit(self, features: Features, labels: Labels | None = None) -> Self:
        """Fit on any form that `evaluate` takes; of a bank with a split, on its train classes.

        Returns:
            This transform.

        Raises:
            ValueError: if it needs labels and there are none, or the classes are too few for it.

        Example:
            >>> fp.Chain("lda+l2").fit(base_features, base_labels)(features)
        """
        bank = as_bank(features, labels)
        if not bank.has_labels:
            if any(step.needs_labels for step in self.steps):
                raise ValueError(f"fitting {self.name} on features [n, D] needs their labels")
            bank = as_one_class(bank)
        return self.fit_moments(Moments(bank.as_base()))

    def fit_moments(self, moments: Moments) -> Self:
        """Fit on statistics that several transforms can share."""
        if self.learns:
            seen = moments.fingerprints  # first: afterwards, BLAS threads would slow it
            for name, value in zip(self.learns, self._learn(moments), strict=True):
                setattr(self, name, value.to(moments.bank.device, moments.dtype))
            self._remember(moments, seen)
        return self

    def _learn(self, moments: Moments) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _remember(self, moments: Moments, seen: Fingerprints) -> None:
        bank = moments.bank
        self.fitted_rows, self.fitted_cells = (
            seen.hashes.to(bank.device),
            seen.cells.to(bank.device),
        )
        self.backend, self.model = moments.algebra.name, bank.model
        self.columns = bank.columns if moments.dim == bank.dim else None

    def _accept(self, features: Features) -> Tensor:
        """Return the input as float32 or float64, once it is known to fit."""
        if isinstance(features, Tensor):
            rows = features
        elif is_table(features) or isinstance(features, FeatureBank | str | os.PathLike):
            rows = as_rows(features, self.columns).features
        else:
            rows = as_tensor(features, "features")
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
        state.setdefault(prefix + "fitted_cells", self.fitted_cells[:0])  # new in version 2
        # Fitting decides the buffers' shapes, so loading must too.
        for name, buffer in self.named_buffers(recurse=False):
            if isinstance(stored := state.get(prefix + name), Tensor):
                setattr(self, name, torch.empty_like(stored, device=buffer.device))
        super()._load_from_state_dict(state, prefix, *rest)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the transform, atomically, in a versioned format that holds no code."""
        write_record(path, "transform", FORMAT_VERSION, *self.to_record())

    def to_record(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        arrays = {name: as_array(tensor) for name, tensor in self.state_dict().items()}
        steps = []
        for place, step in enumerate(self.steps):
            described, arguments = describe_step(step, f"arguments.{place}.")
            steps.append(described | {name: getattr(step, name) for name in _PLAIN_FIELDS})
            arrays |= arguments
        return {"steps": steps, "chain": isinstance(self, Chain), "backend": self.backend}, arrays

    @staticmethod
    def from_record(settings: Any, arrays: dict[str, np.ndarray]) -> "Transform":
        arrays, steps = dict(arrays), []
        for place, stored in enumerate(settings["steps"]):
            steps.append(rebuild_step(stored, arrays, f"arguments.{place}."))
            for name in _PLAIN_FIELDS:
                setattr(steps[-1], name, stored.get(name))
        transform = Chain(*steps) if settings["chain"] else steps[0]
        transform.backend = settings["backend"]
        transform.load_state_dict({name: torch.from_numpy(x) for name, x in arrays.items()})
        return transform

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a saved transform onto the CPU. `Transform.load` reads one of any kind."""
        settings, arrays = read_record(path, "transform", FORMAT_VERSION)
        try:
            transform = cls.from_record(settings, arrays)
        except UnknownKindError as error:
            raise ValueError(f"{path} cannot be opened: {error}") from None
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
            self.links.extend(
                build_steps(part, kinds_of(Transform)) if isinstance(part, str) else part.steps
            )
        self.columns = next((step.columns for step in self.steps if step.columns), None)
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
            self._remember(moments, moments.fingerprints)
        return self

    def completed(self, moments: Moments, known: dict[str, Transform] | None = None) -> "Chain":
        """Return a chain in which fitted copies replace the steps that were not fitted.

        `known` keeps those copies, for other chains that start alike on the same `moments`.
        """
        known, steps, is_shared = {} if known is None else known, list[Transform](), True
        for place, step in enumerate(self.steps):
            is_shared = is_shared and step.is_built_in and not (step.is_fitted and step.learns)
            if not step.is_fitted:
                key = Chain(*self.steps[: place + 1]).name if is_shared else ""
                if not key or key not in known:
                    before = moments.after(Chain(*steps)) if steps else moments
                    known[key] = copy.deepcopy(step).fit_moments(before)
                step = known[key]
            steps.append(step)
        return Chain(*steps)

    @property
    def active_steps(self) -> list[Transform]:
        """The steps that are applied: all, but an l2 after a projection for very few classes."""
        steps = self.steps
        return [
            step
            for place, step in enumerate(steps)
            if not (place and step.kind == "l2" and steps[place - 1].skips_l2)
        ]

    def forward(self, features: Features) -> Tensor:
        rows = self._accept(features)
        for step in self.active_steps:
            rows = step(rows)
        return rows


def as_one_class(bank: FeatureBank) -> FeatureBank:
    """Return an unlabelled bank as a single class, on which `center` or `pca` can be fitted."""
    whole = copy.copy(bank)
    whole.index = ClassIndex.from_sizes(np.arange(1), np.array([len(bank)]))
    return whole

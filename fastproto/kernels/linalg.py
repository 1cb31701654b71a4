"""The array module that does covariances and eigensolvers: NumPy and SciPy, CuPy, or torch."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from importlib.metadata import distributions
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

Array = Any  # of the chosen module
_LARGE = 1024  # the width of a matrix
_BLAS_LOCK = threading.RLock()


class Algebra:
    """torch as the array module `xp`. Arrays share their memory with tensors, both ways."""

    name = "torch"
    xp: Any = torch
    failures: tuple[type[Exception], ...] = (torch.linalg.LinAlgError,)

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def array(self, tensor: Tensor) -> Array:
        return tensor

    def tensor(self, array: Array) -> Tensor:
        if not self.xp.isfinite(array).all():
            raise ValueError(f"{self.name} gave values that are not finite; rescale the features")
        return torch.from_dlpack(array)

    def top_eigenpairs(self, matrix: Array, count: int) -> tuple[Array, Array]:
        """Return the largest eigenvalues [..., count], descending, and their columns."""
        values, vectors = self.xp.linalg.eigh(matrix)
        return self.xp.flip(values[..., -count:], (-1,)), self.xp.flip(vectors[..., -count:], (-1,))

    def top_eigenpairs_near(self, matrix: Array, count: int, guess: Array) -> tuple[Array, Array]:
        """The same, for a matrix with at most as many positive eigenvalues as `guess` has rows,
        whose span is likely close to theirs.
        """
        return self.top_eigenpairs(matrix, count)

    def product_dtype(self) -> torch.dtype:
        """Return the narrowest type whose matrix products have all of float32's digits."""
        return exact_product_dtype(self.device)

    @contextlib.contextmanager
    def working(self, width: int) -> Iterator[Any]:
        """Yield `xp`, set up for matrices so wide, on torch's stream, and reporting failures."""
        try:
            with self._settings(width):
                yield self.xp
        except self.failures as error:
            raise ValueError(f"the {self.name} solver failed: {error}") from error

    def _settings(self, width: int) -> contextlib.AbstractContextManager[Any]:
        return without_autocast(self.device)


class NumPyAlgebra(Algebra):
    name, xp, failures = "numpy", np, (np.linalg.LinAlgError,)

    def array(self, tensor: Tensor) -> Array:
        return tensor.numpy()

    def tensor(self, array: Array) -> Tensor:
        return super().tensor(np.array(array, order="C"))  # torch has no negative strides

    def top_eigenpairs(self, matrix: Array, count: int) -> tuple[Array, Array]:
        size = matrix.shape[-1]
        # SciPy can stop at the top few, which repays its slow import only on a large matrix.
        if matrix.ndim > 2 or size < _LARGE or count > size // 4:
            return super().top_eigenpairs(matrix, count)
        from scipy.linalg import eigh

        values, vectors = eigh(matrix, subset_by_index=(size - count, size - 1), driver="evx")
        return values[::-1], vectors[:, ::-1]

    def top_eigenpairs_near(self, matrix: Array, count: int, guess: Array) -> tuple[Array, Array]:
        size, rank = matrix.shape[-1], guess.shape[-2]
        if not count <= rank <= size // 4:
            return self.top_eigenpairs(matrix, count)
        matrices = matrix.reshape(-1, size, size)
        values, vectors, is_settled = _iterate(matrices, guess.reshape(-1, rank, size).mT)
        values, vectors = values[:, :count], vectors[..., :count]
        if not is_settled.all():
            rest = matrix if matrix.ndim == 2 else matrices[~is_settled]
            values[~is_settled], vectors[~is_settled] = self.top_eigenpairs(rest, count)
        return values.reshape(*matrix.shape[:-2], count), vectors.reshape(*matrix.shape[:-1], count)

    def product_dtype(self) -> torch.dtype:
        return torch.float32

    @contextlib.contextmanager
    def _settings(self, width: int) -> Iterator[None]:
        if width >= _LARGE:
            yield
            return
        # Waking BLAS's threads while torch's still spin can take longer than the whole job. The
        # lock keeps two callers from restoring each other's limit.
        with _BLAS_LOCK, _thread_pools().limit(limits=1, user_api="blas"):
            yield


_thread_pools = functools.cache(ThreadpoolController)


def _iterate(matrices: Array, start: Array) -> tuple[Array, Array, Array]:
    """Return Ritz pairs from subspace iteration, descending, and which matrices' have settled.

    Settled pairs are converged and positive, so they must be the top ones.
    """
    values, vectors = np.empty(start.shape[::2]), start.copy()
    errors, active = np.full(len(start), np.inf), np.arange(len(start))
    while len(active):
        some, image = matrices if len(active) == len(start) else matrices[active], vectors[active]
        for _ in range(4):  # products cost less than the factorisations that follow
            image = some @ (image / np.abs(image).max((1, 2), keepdims=True).clip(1e-300))
        basis = np.linalg.qr(image).Q
        image = some @ basis
        found, mixes = (x[..., ::-1] for x in np.linalg.eigh(basis.mT @ image))
        values[active], vectors[active], is_positive = found, basis @ mixes, found[:, -1] > 0
        with np.errstate(all="ignore"):
            misses = image @ mixes / found[:, None] - vectors[active]
            error = np.where(is_positive, np.linalg.norm(misses, axis=1).max(1), np.inf)
        # Where the error falls slowly, the direct solver will be sooner.
        is_going, errors[active] = (error >= 1e-9) & (error < errors[active] / 1000), error
        active = active[is_going]
    return values, vectors, errors < 1e-9


class CuPyAlgebra(Algebra):
    name, failures = "cupy", (np.linalg.LinAlgError,)

    def __init__(self, device: torch.device) -> None:
        import cupy

        self.device, self.xp = device, cupy

    def array(self, tensor: Tensor) -> Array:
        return self.xp.from_dlpack(tensor)

    def tensor(self, array: Array) -> Tensor:
        # The copy moves the result into torch's pool, whose reuse of memory follows its streams.
        return super().tensor(array.copy(order="C")).clone()

    def product_dtype(self) -> torch.dtype:
        return torch.float64 if os.environ.get("CUPY_TF32", "0") != "0" else torch.float32

    @contextlib.contextmanager
    def _settings(self, width: int) -> Iterator[None]:
        import cupyx

        cuda, index = self.xp.cuda, self.device.index
        with torch.cuda.device(index), cuda.Device(index), without_autocast(self.device):
            stream = cuda.Stream.from_external(torch.cuda.current_stream())
            try:
                with stream, cupyx.errstate(linalg="raise"):
                    yield
            except cuda.memory.OutOfMemoryError as error:
                raise torch.OutOfMemoryError(str(error)) from error


def algebra_for(device: torch.device) -> Algebra:
    """Return the array module for `device`, or torch if FASTPROTO_LINALG says so."""
    asked = os.environ.get("FASTPROTO_LINALG", "")
    if asked not in ("", "torch"):
        raise ValueError(f"FASTPROTO_LINALG may only be 'torch', not {asked!r}")
    if not asked and device.type == "cpu":
        return NumPyAlgebra(device)
    if not asked and device.type == "cuda" and _has_cupy():
        return CuPyAlgebra(device)
    return Algebra(device)


@functools.cache
def _has_cupy() -> bool:
    """Return whether CuPy is installed, in version 14 or later, for the CUDA that torch uses."""
    cuda = (torch.version.cuda or "").partition(".")[0]
    builds = (f"cupy-cuda{cuda}x", "cupy")  # the second is conda's, or built from source
    found = [package.version for name in builds for package in distributions(name=name)]
    return any(int(version.partition(".")[0]) >= 14 for version in found)


def float64_home(device: torch.device) -> torch.device:
    """Return where to do float64 work for features on `device`; Apple's GPUs have none."""
    return torch.device("cpu") if device.type == "mps" else device


def exact_product_dtype(device: torch.device) -> torch.dtype:
    """Return float32, or float64 if the program has let torch round float32 products to less."""
    settings: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    exact = device.type == "mps" or settings.matmul.fp32_precision in ("none", "ieee")
    return torch.float32 if exact else torch.float64


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()

"""The .npz layout of a feature bank, which docs/banks.md describes."""

import os
import zipfile
import zlib
from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np

from fastproto.io.atomic import atomic_write


class BankArrays(NamedTuple):
    features: np.ndarray
    labels: np.ndarray | None = None
    class_names: np.ndarray | None = None  # [C], which the labels index
    split: np.ndarray | None = None  # [C], likewise


def read_arrays(
    path: str | os.PathLike[str], names: Container[str] | None = None
) -> dict[str, np.ndarray]:
    """Return the arrays with these names, or all of them. Pickles are refused."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: archive[name] for name in archive if names is None or name in names}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
        raise ValueError(f"{path} cannot be read as an .npz file of arrays: {error}") from None


def write_arrays(path: str | os.PathLike[str], arrays: Mapping[str, np.ndarray]) -> None:
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_npz(path: str | os.PathLike[str]) -> BankArrays:
    arrays = read_arrays(path, BankArrays._fields)
    if "features" not in arrays:
        raise ValueError(f"{path} has no array called 'features'")
    bank = BankArrays(**arrays)
    labels = (
        np.arange(len(bank.features))
        if bank.labels is None and bank.features.ndim == 3
        else bank.labels
    )
    for name, values in (("class_names", bank.class_names), ("split", bank.split)):
        if values is None or labels is None:
            continue
        whole = labels.dtype.kind in "iu" and values.ndim == 1
        if not whole or ((labels < 0) | (labels >= len(values))).any():
            raise ValueError(
                f"{path}: '{name}' must have one entry a class, and 'labels' must be integers "
                f"that index it, from 0 to {values.size - 1}"
            )
    return bank


def write_npz(path: str | os.PathLike[str], bank: BankArrays) -> None:
    write_arrays(path, {name: x for name, x in bank._asdict().items() if x is not None})

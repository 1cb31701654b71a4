"""Versioned files of plain settings and arrays: an .npz with a JSON header, which runs no code."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastproto.io.layouts import Path
from fastproto.io.npz import read_arrays, write_arrays


def write_record(
    path: Path, kind: str, version: int, settings: Any, arrays: Mapping[str, np.ndarray]
) -> None:
    header = {"format": f"fastproto.{kind}", "version": version, "settings": settings}
    write_arrays(path, {"header": np.array(json.dumps(header)), **arrays})


def read_record(path: Path, kind: str, version: int) -> tuple[Any, dict[str, np.ndarray]]:
    """Return the settings and arrays of a file of this kind, in `version` or an earlier one."""
    arrays = read_arrays(path)
    try:
        header = json.loads(arrays.pop("header").item())
        found = header["format"]
        is_newer = header["version"] > version
        settings = header["settings"]
    except (KeyError, TypeError, ValueError):
        found = None
    if found != f"fastproto.{kind}":
        raise ValueError(f"{path} is not a saved fastproto {kind}")
    if is_newer:
        raise ValueError(
            f"{path} has format version {header['version']}; upgrade fastproto to read it"
        )
    return settings, arrays

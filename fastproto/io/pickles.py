"""Pickles and torch files, read through an allow-list of arrays and containers.

NumPy's own rebuilding functions trust their arguments, so a pickle only ever meets stand-ins, which
build each array from its bytes.
"""

import codecs
import gc
import io
import pickle
import re
import zipfile
from typing import IO, Any

import numpy as np
import torch

from fastproto.io.layouts import Path
from fastproto.io.limits import require_room


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(str(code))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.shape, self.kind, self.is_fortran, self.data = state[-4:]


def _from_buffer(data: Any, kind: _Dtype, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    if kind.dtype.hasobject:
        return np.fromiter(_resolved(data), object).reshape(shape)
    array = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, kind.dtype)
    return (
        array.reshape(shape, order=order) if axes is None else array.reshape(shape).transpose(axes)
    )


def _scalar(kind: _Dtype, data: Any) -> Any:
    return _from_buffer(data, kind, (), "C").item()


def _plain_dict(_factory: Any = None) -> dict[Any, Any]:
    return {}


def _storage(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


_STAND_INS: dict[str, Any] = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _Dtype,
    "collections.defaultdict": _plain_dict,
    "builtins.list": list,
}
for _core in ("numpy.core", "numpy._core"):
    _STAND_INS[f"{_core}.multiarray._reconstruct"] = _Array
    _STAND_INS[f"{_core}.multiarray.scalar"] = _scalar
    _STAND_INS[f"{_core}.numeric._frombuffer"] = _from_buffer
_ALLOWED: dict[str, Any] = _STAND_INS | {
    "__builtin__.list": list,
    "_codecs.encode": lambda text, _encoding: codecs.latin_1_encode(text)[0],
    "collections.OrderedDict": dict,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch.storage._load_from_bytes": _storage,
}


def _refusal(name: str) -> ValueError:
    return ValueError(f"it holds a {name}, but only arrays, tensors, lists and dicts are allowed")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (allowed := _ALLOWED.get(f"{module}.{name}")) is None:
            raise _refusal(f"{module}.{name}")
        # A fresh wrapper, because a pickle can set attributes on whatever it is handed.
        return lambda *arguments: allowed(*arguments)


def _resolved(value: Any) -> Any:
    if isinstance(value, _Array):
        return _from_buffer(value.data, value.kind, value.shape, "F" if value.is_fortran else "C")
    if isinstance(value, dict):
        return {key: _resolved(item) for key, item in value.items()}
    if isinstance(value, list) and value and all(type(row) is _Array for row in value):
        # A class as a list of rows: one array is much cheaper to build than one a row.
        forms = {(row.shape, row.kind.dtype, type(row.data), len(row.data)) for row in value}
        if len(forms) == 1 and len(value[0].shape) == 1 and isinstance(value[0].data, bytes):
            joined = b"".join([row.data for row in value])
            return _from_buffer(joined, value[0].kind, (len(value), *value[0].shape), "C")
    is_nested = isinstance(value, list | tuple) and value and not isinstance(value[0], float | str)
    return [_resolved(item) for item in value] if is_nested else value


def unpickle(file: IO[bytes]) -> Any:
    # The collector would walk the whole heap again and again as a stand-in appears for each row.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return _resolved(_Unpickler(file, encoding="latin1").load())
    finally:
        if was_collecting:
            gc.enable()


def read_torch(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            require_room(sum(member.file_size for member in archive.infolist()))
    stand_ins: list[Any] = [(stand_in, name) for name, stand_in in _STAND_INS.items()]
    try:
        with torch.serialization.safe_globals(stand_ins), open(path, "rb") as file:
            return _resolved(torch.load(file, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        # torch's own message advises turning the check off.
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise _refusal(named[1] if named else "pickle that torch refuses") from None

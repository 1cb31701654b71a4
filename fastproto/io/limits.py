"""What every reader refuses, and how."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from fastproto.io.layouts import Path
from fastproto.utils.checks import require_memory


def require_room(declared_bytes: int) -> None:
    require_memory(declared_bytes, "its declared contents", "an .npy file is read in place")


def optional(module: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError:
        package = module.partition(".")[0]
        raise ImportError(f"{purpose} needs {package}: pip install {package}") from None


@contextmanager
def reading(path: Path, encoding: str | None = None) -> Iterator[None]:
    """Name the file in any error. On a damaged file, readers raise errors of every kind."""
    with open(path, "rb"):  # a missing or forbidden file stays the OSError that it is
        pass
    try:
        yield
    except ImportError:
        raise
    except UnicodeError as error:
        raise ValueError(
            f"{path} cannot be read: it is not {encoding or 'UTF-8'} text ({error}); name its "
            "encoding with encoding= (--encoding), such as cp1252 or utf-16"
        ) from None
    except Exception as error:
        is_explained = type(error) in (ValueError, LookupError)  # such as an unknown encoding
        cause = (
            error if is_explained else f"it is damaged, cut short or of another format ({error})"
        )
        raise ValueError(f"{path} cannot be read: {cause}") from None

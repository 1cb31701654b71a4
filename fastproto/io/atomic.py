"""The one writer of outputs. A failure or a kill leaves the old contents, and no other file."""

import errno
import fcntl
import glob
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def is_stream(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a pipe, a terminal or an open descriptor such as /dev/stdout."""
    if os.path.abspath(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")):
        return True  # even when the shell has pointed it at a file
    return Path(path).is_fifo() or Path(path).is_char_device()


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise the OSError that `atomic_write` would raise for this path."""
    if is_stream(path):
        return
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {target.parent}")
    if target.is_dir():
        raise IsADirectoryError(f"{path} cannot be written: it is a folder")
    if target.exists() and not target.is_file():
        raise OSError(f"{path} cannot be written: it is not a regular file")
    for each in (target, target.parent):
        if each.exists() and not os.access(each, os.W_OK):
            raise PermissionError(f"{path} cannot be written: {each} is read-only")


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a seekable file whose contents reach `path` if the block ends without an error.

    An existing file keeps its mode and group, and a symbolic link its target. A stream is written
    to, never replaced.
    """
    check_writable(path)
    if is_stream(path):
        with tempfile.TemporaryFile() as spool:
            yield spool
            spool.seek(0)
            with open(path, "ab") as stream:
                shutil.copyfileobj(spool, stream)
        return
    target = Path(path).resolve()
    prefix = f".{target.name[:50]}."  # a name has at most 255 bytes
    _remove_abandoned(target.parent, prefix)
    partial = target.with_name(f"{prefix}{secrets.token_hex(4)}.partial")
    try:
        with open(_create(partial), "wb") as file:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            _copy_permissions(target, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
            if not partial.exists():  # src_dir_fd makes Python call linkat, which follows the link
                os.link(f"/proc/self/fd/{file.fileno()}", partial, src_dir_fd=file.fileno())
            partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(path: str | os.PathLike[str]) -> Iterator[None]:
    """Make others who lock `path` wait, while this block reads it and writes it once."""
    target = Path(path).resolve()
    while True:
        exists = target.exists()
        held = os.open(*((target, os.O_RDWR) if exists else (target.parent, os.O_RDONLY)))
        try:
            try:
                fcntl.flock(held, fcntl.LOCK_EX)
            except OSError as error:
                if exists or error.errno != errno.EBADF:  # NFS locks files, but not folders
                    raise
            # Whoever held the lock before may have put a new file there.
            if os.path.samestat(
                os.fstat(held), (target if target.exists() else target.parent).stat()
            ):
                yield
                return
        finally:
            os.close(held)


def _create(partial: Path) -> int:
    """Open a new file. Where the system allows, it has no name, so it dies with the process."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return os.open(partial.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return os.open(partial, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Remove the partial files of writers that were killed. A live writer holds a lock on its."""
    for partial in folder.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError), open(partial, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_size:  # an empty one may be about to take its lock
                partial.unlink()


def _copy_permissions(source: Path, descriptor: int) -> None:
    with suppress(FileNotFoundError):
        old = source.stat()
        for owner in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(PermissionError):
                os.fchown(descriptor, *owner)
        with suppress(PermissionError):  # FAT and some mounts have no modes
            os.fchmod(descriptor, stat.S_IMODE(old.st_mode))

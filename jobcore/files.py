"""File operations that are safe on a shared filesystem and under root squash."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Union


def write_atomic(
    path: Path,
    data: Union[bytes, Iterable[bytes]],
    mode: int = 0o600,
    *,
    sync: bool = True,
    owner: tuple[int, int] = (-1, -1),
) -> None:
    """Write a file so that readers see the old one or the whole new one. The temporary name starts with a dot."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            os.fchmod(file.fileno(), mode)
            if owner != (-1, -1):
                with contextlib.suppress(OSError):  # only root may give a file away
                    os.fchown(file.fileno(), *owner)
            file.writelines([data] if isinstance(data, bytes) else data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def read_replaceable(path: Path) -> bytes:
    """Read a file that another machine may replace or remove. Raises FileNotFoundError if it fails so twice.

    NFS fails a reader whose file is replaced while it reads, and a second look finds the new one.
    """
    for _ in range(2):
        try:
            return path.read_bytes()
        except OSError as error:
            if error.errno not in (errno.ESTALE, errno.ENOENT):
                raise
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))


def make_directory(path: Path, mode: int = 0o700) -> Path:
    """Create a directory with exactly this mode, and return it. One that exists is left as the admin made it."""
    if not path.is_dir():
        if not path.parent.is_dir():
            make_directory(path.parent, 0o755 if mode & 0o001 else 0o700)
        with contextlib.suppress(FileExistsError):
            path.mkdir(mode)
            path.chmod(mode)
    return path


def finished_files(directory: Path) -> list[Path]:
    """Return a directory's entries in name order, without the temporary files of `write_atomic`."""
    try:
        return [directory / name for name in sorted(os.listdir(directory)) if not name.startswith(".")]
    except FileNotFoundError:
        return []


@contextlib.contextmanager
def as_owner_of(directory: Path) -> Iterator[None]:
    """Make root's file operations, in this thread only, those of the directory's owner."""
    owner = directory.stat() if os.geteuid() == 0 and directory.exists() else None
    if owner is None or owner.st_uid == 0:
        yield
        return
    import ctypes

    libc = ctypes.CDLL(None)
    gid, uid = libc.setfsgid(owner.st_gid), libc.setfsuid(owner.st_uid)
    try:
        yield
    finally:
        libc.setfsuid(uid)
        libc.setfsgid(gid)

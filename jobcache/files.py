"""File operations that are safe on a shared filesystem and under root squash."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Union


def write_atomic(path: Path, data: Union[bytes, Iterable[bytes]], mode: int = 0o600, *, sync: bool = True) -> None:
    """Readers see the old file or the whole new one. The temporary name starts with a dot."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            os.fchmod(file.fileno(), mode)
            file.writelines([data] if isinstance(data, bytes) else data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def make_directory(path: Path, mode: int = 0o700) -> Path:
    """Create it with exactly this mode, whatever the umask. One that exists is left as the admin made it."""
    if not path.is_dir():
        if not path.parent.is_dir():
            make_directory(path.parent, 0o755 if mode & 0o001 else 0o700)
        with contextlib.suppress(FileExistsError):
            path.mkdir(mode)
            path.chmod(mode)
    return path


def finished_files(directory: Path) -> list[Path]:
    """What `write_atomic` has put there, in name order."""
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

"""Makes and removes bind mounts. It needs CAP_SYS_ADMIN."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

_BIND, _DETACH = 4096, 2


def bind(source: Path, target: Path) -> None:
    """Mount `source` at `target`, without the mounts that are below it. Raises OSError."""
    libc = ctypes.CDLL(None, use_errno=True)
    _check(libc.mount(os.fsencode(source), os.fsencode(target), None, ctypes.c_ulong(_BIND), None), target)


def detach(target: Path) -> None:
    """Unmount `target`, even while it is in use. Raises OSError."""
    _check(ctypes.CDLL(None, use_errno=True).umount2(os.fsencode(target), _DETACH), target)


def _check(result: int, target: Path) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(target))

"""Tells when a file has been written to."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
from pathlib import Path

_MODIFY = 2
_EVENT = struct.Struct("iIII")  # with no name after it, since only files are watched


class Inotify:
    """Watches files for writes. Its `descriptor` becomes readable when there has been one."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self.descriptor = _checked(self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))

    def watch(self, file: Path) -> int:
        """Start to watch a file, and return the number by which `written` will name it."""
        return _checked(self._libc.inotify_add_watch(self.descriptor, os.fsencode(file), _MODIFY))

    def unwatch(self, number: int) -> None:
        self._libc.inotify_rm_watch(self.descriptor, number)

    def written(self) -> set[int]:
        """Return the numbers of the files that were written to since the last call. It does not block."""
        with contextlib.suppress(BlockingIOError):
            return {event[0] for event in _EVENT.iter_unpack(os.read(self.descriptor, 4096 * _EVENT.size))}
        return set()

    def close(self) -> None:
        os.close(self.descriptor)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result

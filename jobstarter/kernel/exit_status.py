"""Reads the exit status of a process that is not our child, with no privilege beyond that of its user."""

from __future__ import annotations

import fcntl
import os
import struct
from typing import Optional

from jobstarter.kernel import procfs

_INFO = struct.Struct("=Q52xi")  # struct pidfd_info: the mask of what is asked or given, and the status
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_STATE, _START, _EXIT_CODE = 0, 19, 49  # in /proc/PID/stat, after the name


def read(pid: int, start: int, pidfd: int) -> Optional[int]:
    """Return the wait status of the process that had this pid and start time, or None if the kernel does not tell.

    /proc has it until the parent has waited for the process. From then on the pidfd has it, since Linux 6.15.
    """
    status = _of_zombie(pid, start)
    return _of_pidfd(pidfd) if status is None else status


def _of_zombie(pid: int, start: int) -> Optional[int]:
    try:
        os.readlink(f"/proc/{pid}/exe")
    except FileNotFoundError:  # a zombie has no program
        pass
    except OSError:  # to one who may not inspect the process, its status reads as 0
        return None
    fields = procfs.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if len(fields) <= _EXIT_CODE or fields[_STATE] != b"Z" or int(fields[_START]) != start:
        return None
    return int(fields[_EXIT_CODE])


def _of_pidfd(pidfd: int) -> Optional[int]:
    try:
        given, status = _INFO.unpack(fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _INFO.pack(_PIDFD_INFO_EXIT, 0)))
    except OSError:
        return None
    return int(status) if given & _PIDFD_INFO_EXIT else None

"""Readers of /proc. A process can vanish at any moment, so what is gone reads as empty."""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import re
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Optional, Union

from jobcore.units import KIB

PAGE = os.sysconf("SC_PAGE_SIZE")
TICKS = os.sysconf("SC_CLK_TCK")
_NUMBERS = re.compile(rb"^(\w+):?[ \t]+(\d+)( kB)?", re.M)
_MEMORY = re.compile(rb"^(VmHWM|RssAnon|RssFile|RssShmem|VmSwap):\s+(\d+)", re.M)
_INFO = struct.Struct("=Q52xi")  # struct pidfd_info: the mask of what is asked or given, and the status
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_STATE, _START, _EXIT_CODE = 0, 19, 49  # in /proc/PID/stat, after the name


def read(path: Union[str, os.PathLike[str]]) -> bytes:
    """Return the file's contents, or no bytes if it cannot be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        chunks = [os.read(descriptor, 1 << 14)]
        while len(chunks[-1]) > 2048:  # the kernel fills a page or more at a time, so a short read is the last
            chunks.append(os.read(descriptor, 1 << 16))
        return b"".join(chunks)
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def write(path: Union[str, os.PathLike[str]], value: object) -> None:
    """Write the value as text in one call, to a file that exists. Raises OSError."""
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)


def numbers(text: bytes) -> dict[str, int]:
    """Parse lines of `name value` or `name: value kB`. The latter are converted to bytes."""
    return {name.decode(): int(value) * (KIB if unit else 1) for name, value, unit in _NUMBERS.findall(text)}


@dataclass(frozen=True)
class Stat:
    """Fields of /proc/PID/stat."""

    state: str
    parent: int
    group: int
    cpu_s: float  # with that of the children that it has waited for
    threads: int
    start: int  # in ticks since boot; with the pid, it names a process for good

    @property
    def ended(self) -> bool:
        """Whether the process is a zombie with no thread still running."""
        return self.state in "ZX" and self.threads <= 1


def stat(pid: int) -> Optional[Stat]:
    fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if len(fields) < 20:
        return None
    cpu_s = sum(map(int, fields[11:15])) / TICKS
    return Stat(fields[0].decode(), int(fields[1]), int(fields[2]), cpu_s, int(fields[17]), int(fields[19]))


def is_alive(pid: int, start: int) -> bool:
    """Return whether the process that had this pid and this start time still runs."""
    status = stat(pid)
    return status is not None and status.start == start and not status.ended


def real_uid(pid: int) -> Optional[int]:
    return numbers(read(f"/proc/{pid}/status")).get("Uid")


def _status_numbers(pid: int, name: bytes) -> list[int]:
    line = read(f"/proc/{pid}/status").partition(b"\n%b:" % name)[2].partition(b"\n")[0]
    return list(map(int, line.split()))


def credentials(pid: int) -> tuple[int, int, list[int]]:
    """Return a process's real user, real group and other groups. Raises IndexError if it is gone."""
    return _status_numbers(pid, b"Uid")[0], _status_numbers(pid, b"Gid")[0], _status_numbers(pid, b"Groups")


def namespace_pids(pid: int) -> list[int]:
    """Return a process's id in this PID namespace, and then in each one down to its own."""
    return _status_numbers(pid, b"NSpid")


def lineage(pid: int) -> Iterator[int]:
    """Yield the process and its ancestors."""
    for _ in range(256):
        status = stat(pid) if pid > 1 else None
        if status is None:
            return
        yield pid
        pid = status.parent


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def threads(pid: int) -> list[int]:
    with contextlib.suppress(OSError):
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    return []


def schedstat(pid: int, tid: int) -> Optional[tuple[int, int]]:
    """Return the nanoseconds for which a thread has run, and for which it has waited on a run queue."""
    fields = read(f"/proc/{pid}/task/{tid}/schedstat").split()
    return (int(fields[0]), int(fields[1])) if fields else None


def is_runnable(tid: int) -> bool:
    """Return whether a thread is on a CPU or waits for one."""
    return read(f"/proc/{tid}/task/{tid}/stat").rpartition(b")")[2].startswith(b" R")


def has_schedstat() -> bool:
    """Return whether schedstat has figures. It needs CONFIG_SCHED_INFO, and before Linux 5.14 may be off."""
    return any(map(int, read("/proc/self/schedstat").split()))


def cpu_clock_ns(pid: int) -> Optional[int]:
    """Return the CPU time of all a process's threads. Anyone may ask, and it costs less than opening a file."""
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # the id that clock_getcpuclockid(3) gives
    except OSError:
        return None


@dataclass(frozen=True)
class ProcessMemory:
    """A process's memory, in bytes. A page that processes share counts in each."""

    resident: int  # anonymous and shared
    swapped: int
    file: int
    high_water: int  # of resident and file together


def memory(pid: int) -> ProcessMemory:
    found = _MEMORY.findall(read(f"/proc/{pid}/status"))
    if not found:  # the main thread may have left while others work on
        found = _MEMORY.findall(b"".join(read(f"/proc/{pid}/task/{tid}/status") for tid in threads(pid)[-1:]))
    kib = {name: int(value) * KIB for name, value in found}
    resident = kib.get(b"RssAnon", 0) + kib.get(b"RssShmem", 0)
    return ProcessMemory(resident, kib.get(b"VmSwap", 0), kib.get(b"RssFile", 0), kib.get(b"VmHWM", 0))


def proportional(pid: int) -> Optional[tuple[int, int]]:
    """Return resident and swapped bytes, with each shared page divided among its users. It walks the page tables."""
    rollup = numbers(read(f"/proc/{pid}/smaps_rollup"))
    if "Pss" not in rollup:
        return None
    # Pss_File came with Linux 5.3. Without it, mapped files count too, which errs on the safe side.
    return rollup["Pss"] - rollup.get("Pss_File", 0), rollup.get("SwapPss", 0)


def pending_signals(pid: int) -> int:
    """Return a mask with a bit for each signal that waits for the process and is not blocked."""
    masks = dict(re.findall(rb"^(SigPnd|ShdPnd|SigBlk):\s+(\w+)", read(f"/proc/{pid}/status"), re.M))
    pending, shared, blocked = (int(masks.get(name, b"0"), 16) for name in (b"SigPnd", b"ShdPnd", b"SigBlk"))
    return shared | (pending & ~blocked)  # another thread may take one that is sent to the process


def rss_limit(pid: int) -> Optional[int]:
    """Return the process's soft RLIMIT_RSS in bytes, or None if it has none."""
    match = re.search(rb"^Max resident set\s+(\d+)", read(f"/proc/{pid}/limits"), re.M)
    return int(match[1]) if match else None


def lockable(pid: int) -> float:
    """Return the bytes that the process may lock in memory."""
    match = re.search(rb"^Max locked memory\s+(\w+)", read(f"/proc/{pid}/limits"), re.M)
    if match is None:
        return 0
    return int(match[1]) if match[1].isdigit() else math.inf


def meminfo() -> dict[str, int]:
    """Return the figures of /proc/meminfo, with sizes in bytes."""
    return numbers(read("/proc/meminfo"))


def delay_accounting_is_on() -> bool:
    switch = read("/proc/sys/kernel/task_delayacct").strip()
    return switch == b"1" if switch else b"nodelayacct" not in read("/proc/cmdline").split()  # no switch before 5.14


def catches(pid: int, signal: int) -> bool:
    """Return whether the process has a handler for the signal."""
    try:
        mask = read(f"/proc/{pid}/status").partition(b"\nSigCgt:")[2].split()[0]
    except (OSError, IndexError):
        return False
    return bool(int(mask, 16) >> (signal - 1) & 1)


def exit_status(pid: int, start: int, pidfd: int) -> Optional[int]:
    """Return the wait status of the process that had this pid and start time, or None if the kernel does not tell.

    /proc has it until the parent has waited for the process. From then on the pidfd has it, since Linux 6.15.
    """
    status = _status_of_zombie(pid, start)
    return _status_of_pidfd(pidfd) if status is None else status


def _status_of_zombie(pid: int, start: int) -> Optional[int]:
    try:
        os.readlink(f"/proc/{pid}/exe")
    except FileNotFoundError:  # a zombie has no program
        pass
    except OSError:  # to one who may not inspect the process, its status reads as 0
        return None
    fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if len(fields) <= _EXIT_CODE or fields[_STATE] != b"Z" or int(fields[_START]) != start:
        return None
    return int(fields[_EXIT_CODE])


def _status_of_pidfd(pidfd: int) -> Optional[int]:
    try:
        given, status = _INFO.unpack(fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _INFO.pack(_PIDFD_INFO_EXIT, 0)))
    except OSError:
        return None
    return int(status) if given & _PIDFD_INFO_EXIT else None

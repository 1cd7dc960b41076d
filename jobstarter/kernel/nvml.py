"""Reads NVIDIA's GPUs, in a process of its own, since a call into a broken driver may never return.

`main` prints a line of JSON for each reading, until nobody reads them.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import json
import random
import re
import select
import subprocess
import sys
import time
from typing import Any, NamedTuple, Optional

from jobcore.units import KIB, MIB
from jobstarter.kernel import procfs

_SHORTEST_PAUSE_S, _PAUSE_S, _LONGEST_PAUSE_S = 0.1, 1.0, 10.0
_SHARE_OF_A_CPU = 0.003
# Pinned and managed memory are the driver's pages, mapped from its devices, so the kernel counts them as files.
_DRIVER_PAGES = re.compile(rb" /dev/nvidia(?:ctl|-uvm)\n(?:.*\n)+?Pss: +(\d+)")
_NOTABLE = 4 * MIB


class Process(NamedTuple):
    """A process that has a GPU open. None is for a figure that the driver does not give."""

    pid: int
    memory: Optional[int] = None  # bytes on the GPU
    util_pct: Optional[int] = None
    host_memory: int = 0  # pinned and managed bytes, for all its GPUs together


class Device(NamedTuple):
    """A GPU. Its `util_pct` is the share of the time in which it ran a kernel, and None if unknown, as under MIG."""

    uuid: str
    util_pct: Optional[int]
    processes: tuple[Process, ...] = ()


def is_installed() -> bool:
    return importlib.util.find_spec("pynvml") is not None


def start() -> subprocess.Popen[bytes]:
    """Start a process that runs `main` with this one's libraries. Its lines come on its `stdout`."""
    code = f"import sys; sys.path[:] = {sys.path!a}; from {__name__} import main; main()"
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", code],
        bufsize=0,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def read_once(patience_s: float) -> Optional[list[Device]]:
    """Return one reading, or None if the driver gives none in time."""
    reader = start()
    try:
        has_spoken = reader.stdout and select.select([reader.stdout], [], [], patience_s)[0]
        return parse(reader.stdout.readline()) if reader.stdout and has_spoken else None
    except ValueError:
        return None
    finally:
        reader.kill()


def parse(line: bytes) -> list[Device]:
    """Return the reading in a line that `main` has printed."""
    return [Device(uuid, util, tuple(map(Process._make, processes))) for uuid, util, processes in json.loads(line)]


def main() -> None:
    nvml: Any = importlib.import_module("pynvml")
    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        sys.exit(str(error))
    began, last_us = time.monotonic(), time.time_ns() // 1000
    while True:
        cpu_s, since_us, last_us = time.process_time(), last_us, time.time_ns() // 1000
        print(json.dumps([_device(nvml, index, since_us) for index in range(count)]), flush=True)
        pause_s = min(max((time.monotonic() - began) / 10, _SHORTEST_PAUSE_S), _PAUSE_S)
        sparing_s = min((time.process_time() - cpu_s) / _SHARE_OF_A_CPU, time.monotonic() - began, _LONGEST_PAUSE_S)
        # An even pace could fall in step with a program that works in rounds.
        time.sleep(max(pause_s, sparing_s) * random.uniform(0.5, 1.5))


def _device(nvml: Any, index: int, since_us: int) -> Device:
    uuid, util_pct, memory = str(index), None, {}
    with contextlib.suppress(nvml.NVMLError):
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        uuid = str(nvml.nvmlDeviceGetUUID(handle))
        memory = {each.pid: each.usedGpuMemory for each in nvml.nvmlDeviceGetComputeRunningProcesses(handle)}
        with contextlib.suppress(nvml.NVMLError):
            memory.update({each.pid: each.usedGpuMemory for each in nvml.nvmlDeviceGetGraphicsRunningProcesses(handle)})
        util_pct = nvml.nvmlDeviceGetUtilizationRates(handle).gpu
        if not util_pct:  # a job may use only the video engines
            util_pct = _other_use_pct(nvml, handle)
    shares = _process_shares(nvml, handle, since_us) if util_pct and len(memory) > 1 else {}
    processes = (
        Process(pid, size, shares.get(pid, 0) if shares else None, _host_memory(pid)) for pid, size in memory.items()
    )
    return Device(uuid, util_pct, tuple(processes))


def _other_use_pct(nvml: Any, handle: object) -> int:
    most = 0
    for name in ("nvmlDeviceGetEncoderUtilization", "nvmlDeviceGetDecoderUtilization"):
        with contextlib.suppress(nvml.NVMLError, AttributeError):
            most = max(most, getattr(nvml, name)(handle)[0])
    return most


def _process_shares(nvml: Any, handle: object, since_us: int) -> dict[int, int]:
    """Return the latest utilisation of each process that was busy. The driver raises if none was."""
    try:
        samples = nvml.nvmlDeviceGetProcessUtilization(handle, since_us)
    except nvml.NVMLError:
        return {}
    return {each.pid: each.smUtil for each in sorted(samples, key=lambda each: each.timeStamp) if each.smUtil}


def _host_memory(pid: int) -> int:
    status = procfs.stat(pid)
    return _driver_pages(pid, status.start, procfs.memory(pid).file // _NOTABLE) if status else 0


@functools.lru_cache(maxsize=1024)
def _driver_pages(pid: int, _start: int, _mapped: int) -> int:
    """Return the process's share of the driver's pages. That walks its page tables, so it is done only on a change."""
    return sum(map(int, _DRIVER_PAGES.findall(procfs.read(f"/proc/{pid}/smaps")))) * KIB

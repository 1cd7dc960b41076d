"""Works out from a reading of a node's GPUs what each job did on its own. What is in doubt stays unknown.

No scheduler tells a node's GPUs apart in a way that holds everywhere, so a GPU is a job's once one of its processes
has been seen on it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Optional

from jobcore.records import Curve
from jobstarter.kernel.nvml import Device, Process
from jobstarter.measure.activity import Activity


@dataclass(eq=False)
class GpuUse:
    """What a job has done on its GPUs on this host."""

    held: int = 0  # by its scheduler's word
    seen: set[str] = field(default_factory=set)  # the UUIDs of those on which it has had a process
    activity: Activity = field(default_factory=Activity)  # in percent, as the mean over its GPUs
    memory: Optional[int] = None  # bytes on them at the latest reading
    peak: Optional[int] = None
    host_memory: int = 0

    @property
    def count(self) -> int:
        return max(self.held, len(self.seen))

    def curve(self) -> Curve:
        return self.activity.curve() if self.count else ()


Owners = Mapping[int, GpuUse]  # by pid, for the processes that are some job's


def take_in(devices: Sequence[Device], owners: Owners) -> None:
    """Note which jobs have been on which GPUs."""
    for device in devices:
        for process in device.processes:
            if use := owners.get(process.pid):
                use.seen.add(device.uuid)


def measure(use: GpuUse, devices: Sequence[Device], owners: Owners) -> Optional[float]:
    """Set the job's memory from a reading, and return the mean utilisation of its GPUs, or None if it is unknown."""
    own = [process for device in devices for process in device.processes if owners.get(process.pid) is use]
    use.host_memory = sum({process.pid: process.host_memory for process in own}.values())
    levels = [_on_own_device(use, device, owners) for device in devices if device.uuid in use.seen]
    if len(levels) < use.count:
        others = [device for device in devices if device.uuid not in use.seen]
        is_clear = len(devices) >= use.count and all(_is_accounted_for(device, owners) for device in others)
        levels.append(0 if is_clear else None)
    sizes = [process.memory for process in own]
    is_known = None not in sizes and (bool(own) or None not in levels)
    use.memory = sum(filter(None, sizes)) if is_known else None
    if use.memory is not None:
        use.peak = max(use.peak or 0, use.memory)
    return None if None in levels else sum(filter(None, levels)) / max(use.count, 1)


def _working(device: Device) -> list[Process]:
    """Return the processes that may have kept a GPU busy."""
    return [process for process in device.processes if process.util_pct != 0]


def _on_own_device(use: GpuUse, device: Device, owners: Owners) -> Optional[int]:
    if not device.util_pct:
        return device.util_pct
    working = _working(device)
    own = [process for process in working if owners.get(process.pid) is use]
    if len(own) == len(working):  # with none, it was a process that has ended since
        return device.util_pct
    if not own:  # a process that is no job's may work for this one, as the server of MPS does
        return 0 if _is_accounted_for(device, owners) else None
    return min(sum(process.util_pct or 0 for process in own), 100) or None


def _is_accounted_for(device: Device, owners: Owners) -> bool:
    """Return whether the GPU does nothing, or works only for processes whose jobs are known."""
    working = _working(device)
    if device.util_pct and working:
        return all(process.pid in owners for process in working)
    return device.util_pct == 0

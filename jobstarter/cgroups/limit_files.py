"""Reads and writes the memory limits of one cgroup directory. Nothing else in jobfit writes a job's limits."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Optional

from jobcore.tag import OwnMemory
from jobstarter.cgroups import covers
from jobstarter.cgroups.hierarchy import read_number
from jobstarter.kernel import procfs

_SWAP_FILES = ("memory.swap.max", "memory.memsw.limit_in_bytes")
_V1_NO_LIMIT = 9223372036854771712


@dataclass(frozen=True)
class Limits:
    """A cgroup's memory limits in bytes, with None for no limit."""

    hard: Optional[int] = None
    soft: Optional[int] = None  # Slurm sets it to the reservation. On v2 it throttles; on v1 it only guides reclaim
    swap: Optional[int] = None  # on top of the hard limit
    waits: bool = False  # on v1, a job at its hard limit waits and is not killed

    @property
    def total(self) -> Optional[int]:
        """The limit on memory and swap together."""
        return None if self.hard is None or self.swap is None else self.hard + self.swap


@dataclass(frozen=True)
class LimitFiles:
    """The files that hold a cgroup's memory limits."""

    directory: Path
    unified: bool  # cgroup v2

    @property
    def kernel_directory(self) -> Path:
        """The directory in which the files are the kernel's, and not covers."""
        return covers.kernel_directory(self.directory, covers.MEMORY)

    def read(self) -> Limits:
        """Return the limits that are in force. A cgroup that is gone has none."""
        directory = self.kernel_directory
        if self.unified:
            hard, soft, swap = (read_number(directory / f"memory.{name}") for name in ("max", "high", "swap.max"))
            return Limits(hard, soft, swap)
        names = ("limit", "soft_limit", "memsw.limit")
        hard, soft, total = (read_number(directory / f"memory.{name}_in_bytes") for name in names)
        waits = bool(procfs.numbers(procfs.read(directory / "memory.oom_control")).get("oom_kill_disable"))
        return Limits(hard, soft, None if hard is None or total is None else total - hard, waits)

    def write(self, limits: Limits) -> None:
        """Write the limits that differ from those in force. On v1 the soft limit is the guard's. Raises OSError."""
        present = self.read()
        if self.unified:
            self._write_if_changed("memory.swap.max", present.swap, limits.swap)
            self._write_if_changed("memory.max", present.hard, limits.hard)
            self._write_if_changed("memory.high", present.soft, limits.soft)
            return
        # The kernel never lets the limit on memory be above that on memory and swap together.
        total_falls = limits.total is not None and (present.total is None or limits.total < present.total)
        if not total_falls:
            self._write_if_changed("memory.memsw.limit_in_bytes", present.total, limits.total)
        self._write_if_changed("memory.limit_in_bytes", present.hard, limits.hard)
        if total_falls:
            self._write_if_changed("memory.memsw.limit_in_bytes", present.total, limits.total)
        if limits.waits != present.waits:
            procfs.write(self.directory / "memory.oom_control", int(limits.waits))

    def show(self, limits: Limits) -> None:
        """Have programs that read the files see these limits, if the files are covered."""
        if self.unified:
            shown = {"memory.max": limits.hard, "memory.high": limits.soft, "memory.swap.max": limits.swap}
        else:
            shown = {"memory.limit_in_bytes": limits.hard, "memory.memsw.limit_in_bytes": limits.total}
        for name, value in shown.items():
            covers.show(self.directory, name, ("max" if self.unified else _V1_NO_LIMIT) if value is None else value)

    def _write_if_changed(self, name: str, present: Optional[int], wanted: Optional[int]) -> None:
        if present == wanted or (present and wanted and abs(present - wanted) < procfs.PAGE):
            return
        if name in _SWAP_FILES and not (self.directory / name).exists():  # this kernel does not account swap
            return
        directory, no_limit = self.kernel_directory, "max" if self.unified else -1
        if (directory / name).exists() and covers.is_cover(directory, name):
            raise OSError("its limit files are covered, and their anchor is gone")
        procfs.write(directory / name, no_limit if wanted is None else wanted)


@dataclass
class LimitState:
    """What the sidecar knows of a job's memory limits, apart from its ceiling and its resident cap."""

    files: LimitFiles
    found: Limits  # what the scheduler has set
    written: Limits  # what the files held after jobfit's last write
    has_steps: bool = False  # the scheduler limits each step too, and sets the job's limits again when one starts
    own: Optional[OwnMemory] = None  # how the limits follow from `own_bytes`; None leaves the scheduler's
    own_bytes: int = 0  # the memory that the job asked for on this node
    steps: dict[LimitFiles, Limits] = field(default_factory=dict)  # the limits that each step should have

    @classmethod
    def of(cls, files: LimitFiles) -> LimitState:
        """Return the state of a cgroup in which jobfit has written nothing yet."""
        found = files.read()
        return cls(files, found, found)

    def notice_changes(self) -> None:
        """Take each limit that has changed since jobfit's last write as the scheduler's, as after `bmod -M`."""
        present = self.files.read()
        for name in ("hard", "swap", "soft") if self.files.unified else ("hard", "swap"):
            if getattr(present, name) != getattr(self.written, name):
                self.found = replace(self.found, **{name: getattr(present, name)})
        self.written = present

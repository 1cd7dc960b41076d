"""The facts about a cluster that site.yaml states. Every default serves one machine."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Optional

DEFAULT_SERVER_TYPE = "default"


@dataclass(frozen=True)
class LsfSite:
    unit: str = "MB"
    reserve_per: str = "job"
    limit_per: str = "job"
    parses_scripts: Optional[bool] = None  # LSB_BSUB_PARSE_SCRIPT; None where the site does not say
    job_description: bool = True


@dataclass(frozen=True)
class SlurmSite:
    user: str = "slurm"
    constrain_ram: bool = False


@dataclass(frozen=True)
class NodeSite:
    cgroup: str = "auto"  # auto, off, or the path of the cgroup under which jobs get theirs
    ceilings: bool = True
    guard: bool = True
    system_cpus: tuple[int, ...] = ()


@dataclass(frozen=True)
class StewardSite:
    interval_s: float = 15.0
    updates_per_minute: int = 120


@dataclass(frozen=True)
class Queue:
    name: str
    min_reservation_mib: Optional[int] = None
    max_reservation_mib: Optional[int] = None


@dataclass(frozen=True)
class ServerType:
    name: str
    hosts: tuple[str, ...] = ()
    queues: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    memory_mib: Optional[int] = None  # of one node, for jobs
    slots: Optional[int] = None
    price_per_hour: Optional[float] = None
    swap_iops: Optional[int] = None


@dataclass(frozen=True)
class Directories:
    state: Optional[str] = None
    shared: Optional[str] = None
    run: Optional[str] = None


@dataclass(frozen=True)
class Site:
    lsf: LsfSite = LsfSite()
    slurm: SlurmSite = SlurmSite()
    node: NodeSite = NodeSite()
    directories: Directories = Directories()
    server_types: tuple[ServerType, ...] = ()
    queues: tuple[Queue, ...] = ()
    default_queue: Optional[str] = None
    submit_deadline_s: float = 0.4
    start_deadline_s: float = 5.0
    steward: StewardSite = StewardSite()
    retention_s: Optional[int] = None

    def server_type(self, name: str) -> ServerType:
        return next((kind for kind in self.server_types if kind.name == name), ServerType(name))

    def server_type_of(self, host: str) -> str:
        """The first type that lists the host, by its full or short name. A type with no list takes any host."""
        names = (host, host.partition(".")[0])
        for kind in self.server_types:
            if not kind.hosts or any(fnmatchcase(name, pattern) for pattern in kind.hosts for name in names):
                return kind.name
        return DEFAULT_SERVER_TYPE

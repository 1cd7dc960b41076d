"""The facts about a cluster that site.yaml states. Every default serves one machine."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Optional

from jobcore.site.cluster import Cluster, KnownQueue, SlurmConfig

DEFAULT_SERVER_TYPE = "default"
ROOM_FOR_STEPS_PCT = 500  # an AllowedRAMSpace of this or more is room for jobfit, and no allowance for users


@dataclass(frozen=True)
class LsfSite:
    """The `lsf` section: how the site's LSF interprets a request."""

    unit: str = "MB"  # KB stands for IBM's unset default, under which `rusage` is still in MB
    reserve_per: str = "job"
    limit_per: str = "job"
    parses_scripts: Optional[bool] = None  # LSB_BSUB_PARSE_SCRIPT; None where the site does not say
    job_description: bool = True
    ibm: bool = True  # Volclava has another name for -Ep
    reserves_on_each_host: bool = False  # not from site.yaml: the running LSF does, where a `span` tells how many


@dataclass(frozen=True)
class SlurmSite:
    """The `slurm` section, and the configuration that the running Slurm reports."""

    user: str = "slurm"
    constrain_ram: bool = False  # counts only while `config` is not known
    ceilings_asked: bool = False  # site.yaml says `constrain_ram: false` explicitly
    directory: Optional[str] = None  # of scontrol and squeue
    allowance_pct: Optional[int] = None  # the share of its request that a job may use
    config: Optional[SlurmConfig] = None  # not from site.yaml, but from scontrol

    def allowed_pct(self, limit_pct: int) -> int:
        """Return the share of its request that a job may use, where Slurm's limit is `limit_pct` of its reservation."""
        by_default = 100 if limit_pct >= ROOM_FOR_STEPS_PCT else limit_pct
        return min(self.allowance_pct or by_default, limit_pct)


@dataclass(frozen=True)
class NodeSite:
    """The `node` section: what the sidecar may do on a worker."""

    # auto, off, or the path of the cgroup under which jobs get theirs. `jobfit run` makes one only for a path.
    cgroup: str = "auto"
    ceilings: bool = True
    guard: bool = True
    system_cpus: tuple[int, ...] = ()
    ceilings_asked: bool = False  # site.yaml says `ceilings: true` explicitly
    longest_wait_s: float = 600.0  # or as long as the job had run, if that is more
    report_interval_s: float = 60.0


@dataclass(frozen=True)
class StewardSite:
    """The `steward` section: how often it looks at the queue, and how fast it may update jobs."""

    interval_s: float = 15.0
    updates_per_minute: int = 120


@dataclass(frozen=True)
class MailSite:
    """The `mail` section: how a mail reaches a user."""

    sender: Optional[str] = None
    domain: str = ""  # of users' addresses; with none, the mail system completes the name
    smtp: Optional[tuple[str, int]] = None  # the host and port of a server that takes the place of sendmail
    sendmail: str = "/usr/sbin/sendmail"
    templates: str = "/etc/jobfit/mail"  # a file there takes the place of jobfit's own of that name
    no_digest: tuple[str, ...] = ()  # the users who have opted out of `report --mail`


@dataclass(frozen=True)
class Queue:
    """The range of reservations that a queue accepts."""

    name: str
    min_reservation_mib: Optional[int] = None
    max_reservation_mib: Optional[int] = None


@dataclass(frozen=True)
class ServerType:
    """Nodes that behave alike: how to recognise them, and their size and price."""

    name: str
    hosts: tuple[str, ...] = ()
    queues: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    memory_mib: Optional[int] = None  # of one node, for jobs
    slots: Optional[int] = None
    price_per_hour: Optional[float] = None
    swap_iops: Optional[int] = None
    gpus: Optional[int] = None


@dataclass(frozen=True)
class Directories:
    """The `directories` section. None means the default."""

    state: Optional[str] = None
    shared: Optional[str] = None
    run: Optional[str] = None


@dataclass(frozen=True)
class Site:
    """All of site.yaml."""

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
    submit_workers: Optional[int] = None  # processes of the submit service; None goes by the machine's CPUs
    clusters: tuple[Cluster, ...] = ()  # not from site.yaml, but from the schedulers
    currency: str = "USD"  # of every price_per_hour
    helpdesk_group: Optional[str] = None  # whose members may read every user's history
    mail: MailSite = MailSite()

    def asks_for_ceilings(self, scheduler: str) -> bool:
        """Return whether the admin has asked the sidecar to hold this scheduler's jobs to their ceilings."""
        return self.node.ceilings and (self.node.ceilings_asked or (scheduler == "slurm" and self.slurm.ceilings_asked))

    def cluster(self, scheduler: str) -> Optional[Cluster]:
        """Return what this scheduler has said of itself, or None on a machine that does not have it."""
        return next((each for each in self.clusters if each.scheduler == scheduler), None)

    def known_queues(self, scheduler: str) -> tuple[KnownQueue, ...]:
        """Return the queues that this scheduler has told of."""
        cluster = self.cluster(scheduler)
        return cluster.queues if cluster else ()

    def server_type(self, name: str) -> ServerType:
        """Return the server type of this name, or one with no facts if site.yaml does not list it."""
        return next((kind for kind in self.server_types if kind.name == name), None) or ServerType(name)

    def server_type_of(self, host: str) -> str:
        """Return the first type that lists the host's full or short name. A type with no list takes any host."""
        names = (host, host.partition(".")[0])
        for kind in self.server_types:
            if not kind.hosts or any(fnmatchcase(name, pattern) for pattern in kind.hosts for name in names):
                return kind.name
        return DEFAULT_SERVER_TYPE

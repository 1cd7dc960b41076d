"""The submit side's interface to a scheduler. `esub.lsf` and `esub.slurm` implement it."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Optional, Union

from esub.request import Submitter
from esub.scheduler.messages import Job, Preview, Submission, Update
from esub.settings import Settings
from jobcache.learning.r_predict import Estimate, Knowledge
from jobcore.findings import Finding
from jobcore.records import Kept, TypeReport
from jobcore.resources import MemoryBasis, Notation, Resources
from jobcore.service.wire import Message, prefixed
from jobcore.site.cluster import Cluster
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobcore.tag import Keeping

if TYPE_CHECKING:  # a decision needs none of these, and an esub that decides alone has little time
    from esub.scheduler.attempts import Attempt
    from esub.scheduler.client import Client, NodeGroup, WholeNodes
    from esub.scheduler.queue import Queue


@dataclass(frozen=True)
class Unprotected:
    """Why a job that was given less might come to harm."""

    reason: str
    kind: Kept = Kept.NO_SIDECAR  # what to report of the job


@dataclass(frozen=True)
class Allowance:
    """What the scheduler's cgroup limits allow a job, as shares of its request, and how the sidecar keeps that."""

    limit_pct: int
    swap_pct: int
    keeping: Keeping
    v2_swap_pct: int = 0  # see OwnMemory


class MemoryLimits:
    """A scheduler's memory limits. This base class is for one that does not hold a job to its reservation."""

    def allowance(self, site: Site, knowledge: Optional[Knowledge]) -> Optional[Allowance]:
        """Return how much memory and swap a job may use for its reservation, or None if no such limit is known."""
        return None

    def why_unprotected(
        self,
        site: Site,
        knowledge: Optional[Knowledge],
        server_type: str,
        estimate: Optional[Estimate],
        report: Optional[TypeReport],
    ) -> Optional[Unprotected]:
        """Return why the scheduler could harm a lowered job on this server type, or None if it could not.

        `estimate` is what a sidecar there has measured of such jobs, and `report` what the nodes say of themselves.
        """
        return None

    def why_no_swap(self, site: Site, knowledge: Optional[Knowledge]) -> Optional[str]:
        """Return why a job could not swap out what lies above its reservation, or None if it could."""
        return None

    def kill_wait_s(self, site: Site) -> Optional[int]:
        """Return the time between the scheduler's signals when it ends a job, where the site has set one."""
        return None


class Scheduler(abc.ABC):
    """All that the submit side has to know of one scheduler, apart from its `jobcore.schedulers.traits.Traits`."""

    operations: tuple[str, ...]  # what its hooks send as `op`: its name, or its name, a hyphen and a word
    variables: tuple[str, ...] = ()  # the scheduler's environment variables that change what a submission means
    memory_limits = MemoryLimits()
    hook_files: tuple[str, ...] = ()  # templates in etc/hooks, each before whatever loads it
    shared_hook_files: tuple[str, ...] = ()  # hook files that are not overwritten if the site has its own
    spellings: Mapping[str, str] = {}  # its option for each thing that a policy can `require`, if it has one
    settable: frozenset[str] = frozenset()  # the keys under `set` that its hook can write
    folds_case = False  # whether it ignores case in the name of a project or QOS

    @abc.abstractmethod
    def read(self, message: Message, settings: Settings, user: str) -> Union[Job, Preview, Update, Message]:
        """Return what a hook of `user` asks about, or the reply's fields if there is nothing to decide.

        Raises Unreadable if the message cannot be understood.
        """

    @abc.abstractmethod
    def read_command_line(
        self, words: Sequence[str], site: Site, environment: Mapping[str, str], read_stdin: Callable[[], str]
    ) -> Submission:
        """Return the messages that the hook would send for this command, without the user's variables."""

    def read_reply(self, reply: Message) -> tuple[dict[str, str], dict[str, str]]:
        """Return the options and the variables that the hook would set on getting this reply."""
        return prefixed(reply, "set."), prefixed(reply, "env.")

    def limit_basis(self, site: Site) -> Optional[MemoryBasis]:
        """Return what a memory limit counts by default, such as a task or a host. None if there are no limits."""
        return None

    def controller_account(self, site: Site) -> Optional[str]:
        """Return the account that may speak for any user, where hooks run in the scheduler's controller."""
        return None

    def ask_cluster(self, site: Site) -> Optional[Cluster]:
        """Ask the running scheduler for its queues, limits and settings. None on a machine that does not have it."""
        return None

    def apply_cluster(self, site: Site, cluster: Cluster) -> Site:
        """Return the site with the scheduler's own settings, from an answer of `ask_cluster`."""
        return site

    def known_qos(self, site: Site) -> Optional[tuple[str, ...]]:
        """Ask the scheduler for the names of its QOSs. None where it has none, or does not answer."""
        return None

    @abc.abstractmethod
    def is_here(self, site: Site) -> bool:
        """Return whether this machine has the scheduler's commands."""

    @abc.abstractmethod
    def queue(self, site: Site) -> Queue:
        """Return the queue through which the steward reads and changes jobs."""

    @abc.abstractmethod
    def client(self, site: Site, options: Sequence[str] = ()) -> Client:
        """Return the client that `tune` and `profile` submit with. `options` are the user's own, such as a queue."""

    def attempts(self, site: Site, job_id: str) -> list[Attempt]:
        """Return the attempts of the latest job or array with this id, oldest first. Raises JobfitError."""
        return []

    def recent_jobs(self, site: Site, user: Submitter) -> list[Attempt]:
        """Return the latest attempt of each waiting, running or just ended job of a user. Raises JobfitError."""
        return []

    def is_administrator(self, site: Site, user: Submitter) -> bool:
        """Return whether the scheduler on this machine counts this user among its administrators."""
        return False

    def spell_request(self, site: Site, asked: Resources, wanted: Resources, notation: Notation) -> list[str]:
        """Return the options that turn the request `asked` into `wanted`, in the user's own notation."""
        return []

    def ask_for_nodes(self, groups: Sequence[NodeGroup], site: Site) -> Optional[WholeNodes]:
        """Return one job that has all of these nodes at once, or None if the scheduler cannot express that."""
        return None

    def check_install(self, places: Places) -> None:  # noqa: B027
        """Raise InputError if the hooks could not work with these directories."""

    def unit_settings(self) -> Optional[str]:
        """Return a systemd drop-in with which the services can run the commands, or None if they need none.

        Raises JobfitError, with the remedy, if they need one and this machine cannot tell what it should be.
        """
        return None

    def install_steps(self, directory: Path, kept: Sequence[str]) -> list[str]:
        """Return what the admin must do once the hooks are in `directory`. `kept` are the site's own files there."""
        return []

    def checkup(self, site: Site, places: Places) -> Iterable[Finding]:
        """Check the cluster on this machine for `doctor`. There are no findings if it has none."""
        return ()

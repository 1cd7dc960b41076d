"""The submit side's interface to a scheduler. `esub.lsf` and `esub.slurm` implement it."""

from __future__ import annotations

import abc
import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Optional

from esub.request import Submitter
from esub.scheduler.hook_call import HookCall, HookReply, Submission
from esub.scheduler.memory_limits import MemoryLimits
from jobcore.findings import Finding
from jobcore.notation import MemoryBasis, Notation
from jobcore.resources import Resources
from jobcore.schedulers import traits
from jobcore.service.wire import Message, prefixed
from jobcore.site.cluster import Cluster
from jobcore.site.model import Site
from jobcore.site.paths import Places

if TYPE_CHECKING:  # a decision needs neither, and an esub that decides alone has little time
    from esub.scheduler.attempts import Attempt
    from esub.scheduler.client import Client
    from esub.scheduler.queue import Queue
    from esub.scheduler.whole_nodes import NodeGroup, WholeNodes


class Scheduler(abc.ABC):
    """All that the submit side has to know of one scheduler, apart from its `jobcore.schedulers.traits.Traits`."""

    operations: tuple[str, ...]  # what its hooks send as `op`: its name, or its name, a hyphen and a word
    variables: tuple[str, ...] = ()  # of its own, which change what a submission means
    memory_limits = MemoryLimits()
    hook_files: tuple[str, ...] = ()  # templates in etc/hooks, each before whatever loads it
    shared_hook_files: tuple[str, ...] = ()  # those of which a site may have its own, which is then kept
    spellings: Mapping[str, str] = {}  # its option for each thing that a policy can `require`, if it has one
    settable: frozenset[str] = frozenset()  # the keys under `set` that its hook can write
    folds_case = False  # of a project's or QOS's name

    @abc.abstractmethod
    def answer(self, call: HookCall) -> HookReply:
        """Read a hook's message as a Request, have it processed, and write the changes in the scheduler's terms."""

    @abc.abstractmethod
    def read_command_line(
        self, words: Sequence[str], site: Site, environment: Mapping[str, str], read_stdin: Callable[[], str]
    ) -> Submission:
        """The messages that its hook would send for this command, without the user's variables."""

    def read_reply(self, reply: Message) -> tuple[dict[str, str], dict[str, str]]:
        """What its hook would do with a reply: the options that it sets, and the variables."""
        return prefixed(reply, "set."), prefixed(reply, "env.")

    def limit_basis(self, site: Site) -> Optional[MemoryBasis]:
        """What a memory limit is given for, unless the job says otherwise. None where there is no such limit."""
        return None

    def controller_account(self, site: Site) -> Optional[str]:
        """The account that may speak for any user, where hooks run in the scheduler's controller."""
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
        """Whether this machine has the scheduler's commands."""

    @abc.abstractmethod
    def queue(self, site: Site) -> Queue:
        """For the steward."""

    @abc.abstractmethod
    def client(self, site: Site, options: Sequence[str] = ()) -> Client:
        """For `tune` and `profile`. `options` are the user's own, such as a queue."""

    def attempts(self, site: Site, job_id: str) -> list[Attempt]:
        """For `why`: those of the latest job with this id, or of its elements, oldest first. Raises JobfitError."""
        return []

    def recent_jobs(self, site: Site, user: Submitter) -> list[Attempt]:
        """The present attempts of this user's jobs, those that have just ended included. Raises JobfitError."""
        return []

    def is_administrator(self, site: Site, user: Submitter) -> bool:
        """Whether the scheduler on this machine counts this user among its administrators."""
        return False

    def spell_request(self, site: Site, asked: Resources, wanted: Resources, notation: Notation) -> list[str]:
        """The options with which a user who has `asked` in this form asks for `wanted` in its place."""
        return []

    def ask_for_nodes(self, groups: Sequence[NodeGroup], site: Site) -> Optional[WholeNodes]:
        """For `insitu`: one job that has all of these nodes at once. None if it has no way to say that."""
        return None

    def check_install(self, places: Places) -> None:  # noqa: B027
        """Raise InputError if its hooks could not work with these directories."""

    def unit_settings(self) -> Optional[str]:
        """Return a systemd drop-in with which the services can run its commands, or None if they need none.

        Raises JobfitError, with the remedy, if they need one and this machine cannot tell what it should be.
        """
        return None

    def install_steps(self, directory: Path, kept: Sequence[str]) -> list[str]:
        """What the admin has to do once the hooks are in `directory`. `kept` are the site's own files there."""
        return []

    def checkup(self, site: Site, places: Places) -> Iterable[Finding]:
        """What `doctor` says of the cluster on this machine, if there is one."""
        return ()


def get(name: str) -> Scheduler:
    """The scheduler of this name. Its code is imported only now."""
    return _load(traits.traits_of(name).submit_side)


def every() -> dict[str, Scheduler]:
    """All registered schedulers, by name."""
    return {name: get(name) for name in traits.REGISTRY}


def of_operation(operation: str) -> Optional[Scheduler]:
    """The scheduler whose hooks send this `op`, if any does."""
    name = operation.partition("-")[0]
    return get(name) if name in traits.REGISTRY and operation in get(name).operations else None


@functools.cache
def _load(module: str) -> Scheduler:
    scheduler: Scheduler = importlib.import_module(module).SCHEDULER
    return scheduler

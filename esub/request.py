"""The scheduler-neutral request that each scheduler's adapter reads and the decision works on."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Optional

from jobcore.resources import Notation, Resources
from jobcore.schedulers.traits import Traits, traits_of

MAX_NAME, MAX_NAMES = 256, 256
# The scheduler's options that jobfit only matches and sets, by their names in the policy.
OPTIONS = ("app", "wckey", "mail", "advance_reservation", "switches", "admin_comment", "pre_exec", "post_exec")
HAS_DEADLINE = "it has a deadline, so time that it lost could not be given back"
IN_ADVANCE_RESERVATION = "it runs in an advance reservation, so time that it lost could not be given back"
MAX_CONSTRAINT = 8192
_GROUP = re.compile(r"\([^()]*\)|\[[^][]*\]")
_DEEPEST_BRACKETS = 4


class Unreadable(Exception):
    """The submission cannot be understood, so it passes untouched and the scheduler has the last word."""


@dataclass(frozen=True)
class Submitter:
    """The user who submits, as the policy matches on them."""

    uid: int
    name: str = ""
    groups: tuple[str, ...] = ()


@dataclass(frozen=True)
class Work:
    """What the job runs."""

    text: Optional[str] = None  # a shell command or a whole script; None where the scheduler does not show it
    arguments: tuple[str, ...] = ()  # of the script
    cwd: str = ""
    name: str = ""
    container: str = ""
    environment: tuple[tuple[str, str], ...] = ()  # only the variables that jobfit looks at


@dataclass(frozen=True)
class Placement:
    """What narrows down the hosts that the job may get, and all else that a policy may `set` but its project."""

    queues: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    by_default: bool = False  # the job names no queue, and `queues` are the scheduler's default
    qos: Optional[str] = None
    constraint: Optional[str] = None  # in Slurm's notation, with & and |
    licences: tuple[tuple[str, int], ...] = ()
    exclusive: bool = False
    options: tuple[tuple[str, str], ...] = ()  # the OPTIONS that the job gives, with their values
    fixed: tuple[tuple[str, str], ...] = ()  # keys under `set` that cannot be written, each with the reason


def distinct_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return each name once, cut to a number and a length that no scheduler would accept more than."""
    return tuple([name[:MAX_NAME] for name in itertools.islice(filter(None, dict.fromkeys(names)), MAX_NAMES)])


def required_features(constraint: str) -> list[str]:
    """Return the terms of a constraint that every host must meet, whatever alternatives it has in brackets."""
    outside = _outside_brackets(constraint)
    return [] if "|" in outside else [term for term in re.split("[&,]", outside) if term]


def has_open_alternatives(constraint: str) -> bool:
    """Return whether a constraint needs brackets around it before a term can be added."""
    return "|" in _outside_brackets(constraint)


def _outside_brackets(constraint: str) -> str:
    outside = constraint[:MAX_CONSTRAINT]
    for _ in range(_DEEPEST_BRACKETS):
        outside = _GROUP.sub("", outside)
    return outside


@dataclass(frozen=True)
class Request:
    """One submission, with its amounts as job totals."""

    scheduler: str
    resources: Resources
    work: Work = Work()
    notation: Notation = Notation()
    placement: Placement = Placement()
    project: Optional[str] = None
    interactive: bool = False
    holds_licence: bool = False
    not_understood: Optional[str] = None  # why its CPUs and memory are left alone
    keeps_request: Optional[str] = None  # why it must not get a learned value
    has_time_estimate: bool = False  # its user's own: Slurm's --time-min, or LSF's -We
    rerunnable: Optional[bool] = None  # None where the submission does not say
    keeps_output: bool = True  # a second run would not overwrite the output of the first
    gpu_types: tuple[str, ...] = ()
    layout: frozenset[str] = frozenset()  # which of hosts, tasks and host_list the job gives
    default_memory: bool = False  # it names no memory, and `resources` has the scheduler's default
    default_project: Optional[str] = None  # the scheduler's, for a job that names none
    if_shared: Optional[tuple[Resources, Notation]] = None  # an exclusive job's amounts if it were not exclusive
    unseen: frozenset[str] = frozenset()  # keys of `match` whose values its source does not show
    user: str = ""  # the user whose limits apply; empty for a past job

    @property
    def traits(self) -> Traits:
        return traits_of(self.scheduler)

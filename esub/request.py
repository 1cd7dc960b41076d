"""The scheduler-neutral request that each scheduler's adapter reads and the decision works on."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Optional

from jobcache.notation import MemoryBasis, Notation
from jobcache.resources import Resources
from jobcache.schedulers import Traits, traits_of

MAX_NAME, MAX_NAMES = 256, 256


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
    """What narrows down the hosts that the job may get."""

    queues: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    features: tuple[str, ...] = ()


def distinct_names(names: Iterable[str]) -> tuple[str, ...]:
    """Each once, for a Placement. No scheduler would accept more, or longer ones, so the rest is dropped."""
    return tuple([name[:MAX_NAME] for name in itertools.islice(filter(None, dict.fromkeys(names)), MAX_NAMES)])


@dataclass(frozen=True)
class Request:
    """One submission, with its amounts as job totals."""

    scheduler: str
    resources: Resources
    work: Work = Work()
    form: Notation = Notation()
    placement: Placement = Placement()
    project: Optional[str] = None
    interactive: bool = False
    holds_licence: bool = False
    not_understood: Optional[str] = None  # why its CPUs and memory are left alone
    keeps_request: Optional[str] = None  # why it must not get a learned value
    rerunnable: Optional[bool] = None  # None where the submission does not say
    keeps_output: bool = True  # if it is run again

    @property
    def traits(self) -> Traits:
        return traits_of(self.scheduler)


# Released names.
Form = Notation
Share = MemoryBasis

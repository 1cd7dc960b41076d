"""The admin's policy as data, and the files that it comes from."""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Union

from esub.request import OPTIONS
from jobcore.resources import Amount
from jobcore.tag import IoLimit

MATCH_FIELDS = ("user", "group", "queue", "project", "name", "command", "scheduler")
RANGE_KEYS = ("cpus", "memory", "hosts", "walltime", "gpus", "cpus_per_gpu", "cpus_per_host", "arguments")
PLACE_KEYS = ("queue", "qos", "project", "constraint", "licences", "exclusive", *OPTIONS)  # what `set` can change
# What a job can give or leave out, for `require` and `given`.
GIVEN_KEYS = (*PLACE_KEYS, "cpus", "memory", "hosts", "walltime", "gpus", "gpu_type", "tasks", "host_list")
ABSENT_WORD = "absent"


class Word(str, enum.Enum):
    """A word that the policy file allows for some action. It is equal to its text."""

    def __str__(self) -> str:
        return str(self.value)


class Off(Word):
    """The word that cancels what an earlier rule set."""

    OFF = "off"


class Reservation(Word):
    """The words for `reservation:`."""

    KEEP = "keep"
    STRIP = "strip"
    PREDICTED = "predicted"
    OPTIMAL = "optimal"


class MemoryLimit(Word):
    """The words for `memory_limit:`."""

    KEEP = "keep"
    STRIP = "strip"
    RESERVATION = "reservation"


class ResidentCap(Word):
    """The words for `resident_cap:`."""

    OFF = "off"
    RESERVATION = "reservation"


class Walltime(Word):
    """The words for `walltime:`."""

    KEEP = "keep"
    PLANNED = "planned"


class Cpus(Word):
    """The words for `cpus:`."""

    KEEP = "keep"
    PREDICTED = "predicted"


class TimeEstimate(Word):
    """The words for `time_estimate:`."""

    KEEP = "keep"
    PREDICTED = "predicted"


class Sharing(Word):
    """The words for `share:`, which says whose runs count."""

    USER = "user"
    PROJECT = "project"
    SITE = "site"


class IdleOf(Word):
    """The words for `of:` under `idle:`."""

    GPUS = "gpus"
    CPUS = "cpus"


class Then(Word):
    """The words for `then:` under `idle:`."""

    MAIL = "mail"
    CANCEL = "cancel"


@dataclass(frozen=True)
class Idle:
    """What is done to a job whose GPUs or CPUs have done nothing for `after_s`."""

    of: IdleOf
    after_s: float
    then: Then = Then.MAIL


class Multiple(float):
    """A size given as so many times what the user asked for, such as 1.5x."""


Mib = int


@dataclass(frozen=True)
class Range:
    """A range of amounts that includes its ends. None leaves an end open."""

    low: Optional[int] = None
    high: Optional[int] = None

    def holds(self, value: float) -> bool:
        return (self.low or 0) <= value and (self.high is None or value <= self.high)


Ranges = tuple[tuple[str, tuple[Range, ...]], ...]  # each key is one of RANGE_KEYS


@dataclass(frozen=True)
class Match:
    """The condition of a rule. Each field that it gives must fit one of its patterns or ranges, or be `absent`."""

    user: tuple[str, ...] = ()
    group: tuple[str, ...] = ()
    queue: tuple[str, ...] = ()
    project: tuple[str, ...] = ()
    name: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    scheduler: tuple[str, ...] = ()
    interactive: Optional[bool] = None
    texts: tuple[tuple[str, tuple[str, ...]], ...] = ()  # the patterns of further keys; true and false are text here
    ranges: Ranges = ()
    absent: tuple[str, ...] = ()  # the keys that match a job which does not give them
    granted: Ranges = ()

    def patterns(self) -> dict[str, tuple[str, ...]]:
        """Return the patterns of each key that has some."""
        found = {field: getattr(self, field) for field in MATCH_FIELDS if getattr(self, field)}
        if self.interactive is not None:
            found["interactive"] = (str(self.interactive).lower(),)
        return {**found, **dict(self.texts)}

    def keys(self) -> set[str]:
        """Return the keys that the condition gives, without the keys under `granted`."""
        return {*self.patterns(), *dict(self.ranges), *self.absent}


@dataclass(frozen=True)
class Actions:
    """What a rule does to a job. None leaves an action to other rules."""

    default_cpus: Optional[int] = None
    default_memory_mib: Optional[Mib] = None
    default_walltime_s: Optional[int] = None
    reservation: Union[Reservation, Mib, None] = None
    memory_per_cpu_mib: Union[Off, Mib, None] = None
    memory_limit: Union[MemoryLimit, Mib, None] = None
    ceiling: Union[Off, Mib, Multiple, None] = None
    resident_cap: Union[ResidentCap, Mib, None] = None
    max_cpus: Union[Off, int, None] = None
    max_memory_mib: Union[Off, Mib, None] = None
    max_hosts: Union[Off, int, None] = None
    max_walltime_s: Union[Off, int, None] = None
    max_processes: Union[Off, int, None] = None
    io: Optional[IoLimit] = None
    exclusive_cpus: Optional[bool] = None
    allow_opt_out: Optional[bool] = None
    signature: Optional[str] = None
    slowdown_budget: Optional[float] = None
    trial_share: Optional[float] = None
    raise_risky: Union[Off, Multiple, None] = None  # the most that a request may grow
    control_share: Optional[float] = None
    resize_pending: Optional[bool] = None
    requeue: Optional[bool] = None
    walltime: Optional[Walltime] = None
    cpus: Optional[Cpus] = None
    time_estimate: Optional[TimeEstimate] = None
    min_runs: Optional[int] = None
    never_below: Union[Off, Mib, float, None] = None  # a float is a share of the request
    from_family: Optional[bool] = None
    from_prior: Optional[bool] = None
    share: Optional[Sharing] = None
    follow_running: Optional[bool] = None
    cpus_per_gpu: Union[Off, int, None] = None
    max_gpus: Union[Off, int, None] = None
    min_cpus: Union[Off, int, None] = None
    min_memory_mib: Union[Off, Mib, None] = None
    min_hosts: Union[Off, int, None] = None
    min_walltime_s: Union[Off, int, None] = None
    min_gpus: Union[Off, int, None] = None
    idle: Union[Idle, str, None] = None  # the text is Off.OFF; a stored union can have only one class of its own

    def __post_init__(self) -> None:
        for name in ("ceiling", "raise_risky"):  # callers may give a multiple as a plain float
            if type(value := getattr(self, name)) is float:
                object.__setattr__(self, name, Multiple(value))

    @property
    def learns(self) -> bool:
        """Return whether the job is to get a learned reservation, or a learned number of CPUs."""
        return self.reservation in (Reservation.PREDICTED, Reservation.OPTIMAL) or self.sizes_cpus

    @property
    def amends(self) -> bool:
        """Return whether the job's size is to come from measurements, of earlier runs or of its own."""
        return self.learns or bool(self.follow_running)

    def allows_cpus(self, cpus: Optional[int]) -> bool:
        """Return whether this many CPUs are within the `max`."""
        return not (isinstance(self.max_cpus, int) and cpus and cpus > self.max_cpus)

    @property
    def sizes_cpus(self) -> bool:
        """Return whether the job is to get a learned number of CPUs."""
        return self.cpus == Cpus.PREDICTED

    @property
    def starts_from_family(self) -> bool:
        """Return whether a new signature is sized from its family. By default it is under `min_runs: 1`."""
        return self.min_runs == 1 if self.from_family is None else self.from_family

    @property
    def starts_from_prior(self) -> bool:
        """Return whether a job of no known signature is sized from the prior. It never is if a low guess kills."""
        return bool(self.from_prior) and not self.ties_limit

    @property
    def ties_limit(self) -> bool:
        """Return whether the job may use no more memory than is reserved for it."""
        return self.memory_limit == MemoryLimit.RESERVATION

    @property
    def shares_runs(self) -> bool:
        """Return whether the runs of other users may size the job."""
        return self.share in (Sharing.PROJECT, Sharing.SITE)

    @property
    def has_bounds(self) -> bool:
        """Return whether there is a `max` or a `min` on the request."""
        bounds = (value for name, value in vars(self).items() if re.match("(max|min)_(?!runs|processes)", name))
        return any(isinstance(value, int) for value in bounds)

    @property
    def keeps_limit(self) -> bool:
        """Return whether the job's memory limit stays what its user made it."""
        return self.memory_limit in (None, MemoryLimit.KEEP)


@dataclass(frozen=True)
class Rule:
    """One entry of `rules:`."""

    name: str
    match: Match = Match()
    mode: Optional[str] = None
    actions: Actions = Actions()
    environment: tuple[tuple[str, str], ...] = ()
    clamp: bool = False  # this rule's `max` and `min` change the request, where they would reject it
    message: Optional[str] = None
    unless: Optional[Match] = None
    sets: tuple[tuple[str, tuple[str, ...]], ...] = ()  # each key is one of PLACE_KEYS
    require: tuple[str, ...] = ()
    reject: Optional[str] = None
    warn: Optional[str] = None

    @property
    def only_sets_mode(self) -> bool:
        return not self.admits and not self.environment and self.actions == _NO_ACTIONS

    @property
    def admits(self) -> bool:
        """Return whether the rule moves, rejects or warns."""
        return bool(self.sets or self.require or self.reject or self.warn)

    @property
    def conditions(self) -> tuple[Match, ...]:
        return (self.match, self.unless) if self.unless else (self.match,)

    @property
    def after_sizing(self) -> bool:
        """Return whether the rule looks at what a job is granted."""
        return any(condition.granted for condition in self.conditions)


_NO_ACTIONS = Actions()


@dataclass(frozen=True)
class Example:
    """A submission with what the admin expects of it, for `jobfit check`."""

    where: str
    argv: tuple[str, ...]
    user: str = "someone"
    groups: tuple[str, ...] = ()
    granted: tuple[tuple[str, Amount], ...] = ()
    rejected: bool = False
    placement: tuple[tuple[str, Optional[str]], ...] = ()  # each key is one of PLACE_KEYS; None for absent
    warned: Optional[bool] = None
    says: Optional[str] = None  # a part of the rejection, or of a warning


@dataclass(frozen=True)
class Policy:
    """The policy file together with its conf.d."""

    mode: str = "enforce"
    rules: tuple[Rule, ...] = ()
    notices: bool = True
    examples: tuple[Example, ...] = ()
    version: str = ""  # a digest of what it says

    @functools.cached_property
    def enforces(self) -> bool:
        """Return whether any rule is in enforce mode."""
        return any((rule.mode or self.mode) == "enforce" for rule in self.rules)

    @functools.cached_property
    def requeues(self) -> bool:
        """Return whether any rule consents to a requeue on behalf of users."""
        return any(rule.actions.requeue for rule in self.rules)

    @functools.cached_property
    def admits(self) -> bool:
        """Return whether the rules could treat a rewritten job otherwise than they treated its request."""
        return any(rule.admits or any(_sees_rewrites(each) for each in rule.conditions) for rule in self.rules)

    @functools.cached_property
    def minds_updates(self) -> bool:
        """Return whether any rule could reject a change to a submitted job, or warn of it."""
        return self.enforces and any(rule.admits or rule.actions.has_bounds for rule in self.rules)


def _sees_rewrites(condition: Match) -> bool:
    return bool(condition.ranges or condition.absent or condition.texts)


def policy_files(policy: Path) -> list[Path]:
    """Return the policy file and the files in the conf.d beside it, in the order in which they apply."""
    directory = policy.parent / "conf.d"
    names: list[str] = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        names = [name for name in os.listdir(directory) if name.endswith((".yaml", ".yml")) and name[0] != "."]
    return [policy, *(directory / name for name in sorted(names))]

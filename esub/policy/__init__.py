"""The admin's policy as data, and the files that it comes from."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Union

from jobcache.resources import Amount
from jobcache.tag import IoLimit

MATCH_FIELDS = ("user", "group", "queue", "project", "name", "command", "scheduler")


@dataclass(frozen=True)
class Match:
    """Every field that is given must match, by any one of its patterns."""

    user: tuple[str, ...] = ()
    group: tuple[str, ...] = ()
    queue: tuple[str, ...] = ()
    project: tuple[str, ...] = ()
    name: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    scheduler: tuple[str, ...] = ()
    interactive: Optional[bool] = None


@dataclass(frozen=True)
class Actions:
    """None leaves the action to other rules; "off" cancels what an earlier rule set."""

    default_cpus: Optional[int] = None
    default_memory_mib: Optional[int] = None
    default_walltime_s: Optional[int] = None
    reservation: Union[str, int, None] = None
    memory_per_cpu_mib: Union[str, int, None] = None
    memory_limit: Union[str, int, None] = None
    ceiling: Union[str, int, float, None] = None  # a float is a multiple of what the user asked for
    resident_cap: Union[str, int, None] = None
    max_cpus: Union[str, int, None] = None
    max_memory_mib: Union[str, int, None] = None
    max_hosts: Union[str, int, None] = None
    max_walltime_s: Union[str, int, None] = None
    max_processes: Union[str, int, None] = None
    io: Optional[IoLimit] = None
    exclusive_cpus: Optional[bool] = None
    allow_opt_out: Optional[bool] = None
    signature: Optional[str] = None
    slowdown_budget: Optional[float] = None
    trial_share: Optional[float] = None
    raise_risky: Union[str, float, None] = None  # to at most this multiple of the request
    control_share: Optional[float] = None
    resize_pending: Optional[bool] = None
    requeue: Optional[bool] = None
    walltime: Optional[str] = None

    @property
    def learns(self) -> bool:
        return self.reservation in ("predicted", "optimal")


@dataclass(frozen=True)
class Rule:
    name: str
    match: Match = Match()
    mode: Optional[str] = None
    actions: Actions = Actions()
    environment: tuple[tuple[str, str], ...] = ()
    clamp: bool = False  # this rule's caps lower the request, where they would reject it
    message: Optional[str] = None

    @property
    def only_sets_mode(self) -> bool:
        return self.actions == Actions() and not self.environment


@dataclass(frozen=True)
class Example:
    """A submission with what the admin expects of it, for `jobfit check`."""

    where: str
    argv: tuple[str, ...]
    user: str = "someone"
    groups: tuple[str, ...] = ()
    granted: tuple[tuple[str, Amount], ...] = ()
    rejected: bool = False


@dataclass(frozen=True)
class Policy:
    mode: str = "enforce"
    rules: tuple[Rule, ...] = ()
    notices: bool = True
    examples: tuple[Example, ...] = ()
    version: str = ""  # a digest of what it says


def policy_files(policy: Path) -> list[Path]:
    directory = policy.parent / "conf.d"
    names: list[str] = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        names = [name for name in os.listdir(directory) if name.endswith((".yaml", ".yml")) and name[0] != "."]
    return [policy, *(directory / name for name in sorted(names))]

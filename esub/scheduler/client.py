"""The interface to a scheduler's commands as a user runs them, for `tune`, `profile` and `insitu`."""

from __future__ import annotations

import abc
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Optional

from jobcore import commands
from jobcore.errors import JobfitError
from jobcore.site.model import Site

SCRIPT = "./job.sh"  # stands for the user's own script


@dataclass(frozen=True)
class Host:
    """A worker node and its size, as its scheduler reports them."""

    name: str
    memory_mib: int
    cpus: int


@dataclass(frozen=True)
class Program:
    """A program, with its part of each node of its group. It runs one task on each core."""

    command: str
    cores: int
    memory_mib: int


@dataclass(frozen=True)
class NodeGroup:
    """Whole nodes of one kind, with the size of each. The job ends if the first group's first program fails."""

    count: int
    cores: int
    memory_mib: int
    needed_mib: int
    programs: tuple[Program, ...]


@dataclass(frozen=True)
class WholeNodes:
    """The command that submits SCRIPT, and the script's lines if the scheduler can start the programs itself."""

    command: tuple[str, ...]
    script: tuple[str, ...] = ()


class Client(abc.ABC):
    """Submits and follows one user's jobs on a scheduler."""

    def __init__(self, site: Site, options: Sequence[str] = ()) -> None:
        """Keep the user's own `options`, such as a queue, to add to each job."""
        self._site, self._options = site, options

    @abc.abstractmethod
    def request(self, cpus: int, memory_mib: int, host: Optional[str]) -> list[str]:
        """Return the command line of a job whose script is on stdin."""

    @abc.abstractmethod
    def submit(
        self, request: Sequence[str], script: str, output: str, environment: Mapping[str, str], held: bool
    ) -> str:
        """Submit `script` with the command line from `request`, and return the job id.

        The job writes to the file `output`. A `held` job waits for `release`.
        """

    @abc.abstractmethod
    def release(self, job_ids: Collection[str]) -> None:
        """Let jobs that were submitted as held start."""

    @abc.abstractmethod
    def unfinished(self) -> set[str]:
        """Return the ids of this user's waiting and running jobs."""

    @abc.abstractmethod
    def host(self, name: Optional[str]) -> Host:
        """Return the host of this name, or with no name the least busy one."""


def call(
    command: Sequence[str],
    script: str = "",
    environment: Optional[Mapping[str, str]] = None,
    fine: str = "\0",
    timeout_s: float = 600,
) -> str:
    """Run the command with `script` on stdin, and return its output.

    Raises JobfitError if it fails, unless its output or error contains `fine`.
    """
    try:
        done = commands.run(command, timeout_s, input=script, env=environment, text=True, errors="surrogateescape")
    except TimeoutError as error:
        raise JobfitError(str(error)) from None
    except FileNotFoundError:
        raise JobfitError(f"{command[0]} is not on PATH; run this on a login node, or use --on local") from None
    if done.returncode and fine not in done.stderr + done.stdout:
        raise JobfitError(f"{command[0]} failed: {(done.stderr or done.stdout).strip()[-500:]}")
    return str(done.stdout)

"""A job that takes whole nodes of several kinds, and shares each node out between programs.

The first program of the first group is the main one: the job ends if that fails.
"""

from __future__ import annotations

from dataclasses import dataclass

SCRIPT = "./job.sh"  # stands for the user's own script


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

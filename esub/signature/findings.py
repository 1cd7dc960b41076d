"""What a walk through a job's commands collects."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Optional

from esub.signature.details import Details
from esub.signature.variables import Variables


@dataclass
class Stream:
    """The tokens of release ab691ba's signature, with all that bears on them.

    Sites have history under the digest of these, so they stay as they are even where they misread a command.
    """

    variables: Variables
    cwd: str
    chars_left: int
    tokens: list[str] = field(default_factory=list)
    programs: list[str] = field(default_factory=list)
    in_workflow: bool = False
    forks: int = 0

    def fork(self) -> Stream:
        """One in which a command can be read again, with no effect on this."""
        return Stream(self.variables.copy(), self.cwd, self.chars_left, [], [], self.in_workflow, self.forks + 1)


@dataclass
class Findings:
    """All else. Most fields become those of `Identity`."""

    telling: list[str] = field(default_factory=list)  # further tokens of the signature
    data: list[str] = field(default_factory=list)  # the values that make the variant
    renamed: dict[str, str] = field(default_factory=dict)  # tokens of the stream that the signature has otherwise
    places: set[str] = field(default_factory=set)  # tokens that only say where it runs
    members: set[str] = field(default_factory=set)  # the programs that make the family
    family: Optional[str] = None  # that of a workflow's step, in place of those
    labels: list[str] = field(default_factory=list)  # all that was read as a program
    shown: list[str] = field(default_factory=list)  # those that surely are one; see `labels.py`
    wrapper: Optional[str] = None  # the name of the first script that was followed, should none be shown
    programs: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    directives: dict[str, str] = field(default_factory=dict)
    floor_mib: Optional[int] = None
    step: Optional[str] = None
    unlearnable: Optional[str] = None
    was_unlearnable: bool = False  # for ab691ba, whose digest therefore stood for any program
    read_files: bool = False
    starts_steps: bool = False

    def add(self, details: Details) -> None:
        """Take in what some arguments tell."""
        self.telling += details.telling
        self.data += details.data

    def forget_details(self) -> None:
        """For a job that is not known by its arguments."""
        self.telling, self.data, self.renamed = [], [], {}

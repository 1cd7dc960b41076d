"""What a scheduler's adapter reads a hook's message into, and the decision that it is given to write back."""

from __future__ import annotations

import abc
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, Optional

from esub.policy.model import Actions
from esub.request import Placement, Request, Unreadable, Work
from esub.signature.identify import Identity
from jobcore.errors import InputError
from jobcore.hook_client import read_script
from jobcore.records import DecisionRecord, Outcome
from jobcore.service.wire import Message
from jobcore.tag import Controls

MAX_SCRIPT = 4 << 20  # Slurm's default max_script_size

_WORD = re.compile(r"""\s*(?:(#.*)|((?:[^\s'"\\]|\\.?|'[^']*'|"[^"]*")+)|(['"]))""")


class SubmitResult(NamedTuple):
    """A request that has been decided on."""

    record: DecisionRecord
    environment: Mapping[str, str]  # to add to the job's
    repeat: bool = False  # the request was already rewritten, and keeps its tag
    controls: Controls = Controls()
    placed: Optional[Request] = None  # the request where `set` has put it; None if it is rejected or a repeat
    own_cpus: Optional[int] = None  # what it would have had without `cpus: predicted`; None under any other policy

    @property
    def outcome(self) -> Outcome:
        return self.record.outcome


@dataclass(frozen=True)
class Update:
    """A change that a user asks for to a job that is already submitted."""

    before: Optional[Request]  # None where the job could not be looked up
    after: Request
    named: frozenset[str]  # what the update gives, in the words of `require`
    running: bool = False


@dataclass(frozen=True)
class Verdict:
    """The policy's answer to an update, which it accepts or rejects but never rewrites."""

    rejected: Optional[str] = None
    warnings: tuple[str, ...] = ()


class Job(abc.ABC):
    """A submission as a scheduler's adapter has read it. It translates, and calls nothing outside the adapter."""

    request: Request
    at_terminal = False  # the user is there to see a notice

    def with_hint(self, identity: Identity) -> Optional[Identity]:
        """Return the identity with what a `Preview` has passed along, or None if that is damaged."""
        return identity

    def fill_defaults(self, place: Placement, actions: Actions) -> bool:
        """Add to `request` what the scheduler will give the job in `place`, and return whether it changed."""
        return False

    @abc.abstractmethod
    def write(self, result: SubmitResult, actions: Actions) -> Message:
        """Return the fields of the reply that have the hook carry out the decision."""


class Preview(abc.ABC):
    """A job that is about to be submitted, seen by a hook that can read the user's files when the next one cannot."""

    work: Work

    @abc.abstractmethod
    def write(self, identity: Identity) -> Message:
        """Return the fields of the reply that have the hook pass the identity along."""


@dataclass(frozen=True)
class Submission:
    """A command line, as the messages that the scheduler's hook would send for it."""

    messages: tuple[Message, ...]  # one for each component; none if the options cannot be read
    argv: tuple[str, ...] = ()  # the job's command, or the arguments of its script
    script: Optional[str] = None
    directory: Optional[str] = None
    unreadable: Optional[str] = None


def read_whole_script(file: BinaryIO, name: str) -> str:
    """Return a job script as the scheduler's own command would read it. Raises InputError if it is too long."""
    data = file.read(MAX_SCRIPT + 1)
    if len(data) > MAX_SCRIPT:
        raise InputError(f"{name}: a job script may be {MAX_SCRIPT >> 20} MiB long; keep its data in a file of its own")
    return os.fsdecode(data)


def read_file(path: str) -> Optional[str]:
    """Return as much of a script as a hook would read, or None if it is not a text file."""
    return os.fsdecode(read_script(os.fsencode(path))) or None


def directive_words(line: str) -> list[str]:
    """Split a #BSUB or #SBATCH line as a shell would, but expand nothing. Raises Unreadable for an unclosed quote."""
    words = []
    for _comment, word, stray_quote in _WORD.findall(line):
        if stray_quote:
            raise Unreadable("a directive has an unclosed quote")
        if word:
            words.append(re.sub(r"""'([^']*)'|"([^"]*)"|\\(.)""", r"\1\2\3", word))
    return words

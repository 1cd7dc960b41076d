"""What passes between a scheduler's code and the rest of jobfit while one message of a hook is answered."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import BinaryIO, Optional

from esub.policy.model import Actions
from esub.request import Request, Work
from esub.settings import Settings
from esub.signature.identify import Identity
from jobcore.errors import InputError
from jobcore.hook_client import read_script
from jobcore.records import DecisionRecord, Outcome
from jobcore.service.wire import Message
from jobcore.tag import Controls

MAX_SCRIPT = 4 << 20  # Slurm's default max_script_size

FROM_CONTROLLER = "from_controller"  # the service adds it to a message in which a controller speaks for a user


@dataclass(frozen=True)
class SubmitResult:
    """A request that has been decided on."""

    record: DecisionRecord
    environment: Mapping[str, str]  # to add to the job's
    repeat: bool = False  # the request was already rewritten, and keeps its tag
    controls: Controls = Controls()
    placed: Optional[Request] = None  # the request where `set` has put it; None if it is rejected or a repeat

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
    """What the policy says to an update. It never rewrites one."""

    rejected: Optional[str] = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class HookCall:
    """A hook's message, with the steps that are the same for every scheduler."""

    message: Message
    settings: Settings
    identify: Callable[[Work], Identity]  # may have the hook read a file and call again
    actions_for: Callable[[Request, Identity], Actions]  # of the rules that match, in shadow mode too
    process: Callable[[Request, Identity], SubmitResult]
    judge: Callable[[Update], Verdict] = lambda update: Verdict()
    place: Callable[[Request, Identity], Request] = lambda request, identity: request  # before it is sized
    user: str = ""  # the caller's name


@dataclass(frozen=True)
class HookReply:
    """What the hook is to write. The status, a rejection and the notice are added for every scheduler alike."""

    fields: Message
    request: Optional[Request] = None  # this and the next are None for a message that is no submission
    result: Optional[SubmitResult] = None
    terminal: bool = False  # the user is there to see a notice
    fault: Optional[str] = None  # to be counted; see `jobcore.service.faults`
    verdict: Verdict = Verdict()  # for an update


@dataclass(frozen=True)
class Submission:
    """A command line as the scheduler's hook would send it."""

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
    """As much of a script as a hook would read. None for what is not a text file."""
    return os.fsdecode(read_script(os.fsencode(path))) or None

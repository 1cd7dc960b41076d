"""A job set on disk: its commands, and a directory from which a stopped `tune` carries on.

    FILE.tune/N/state.json    the batches, and the choice
    FILE.tune/N/handles       the id under which each job was handed out
    FILE.tune/N/JOB.claim     made by the job itself as it starts; a second copy finds it there, and ends
    FILE.tune/N/JOB.status    its exit status
    FILE.tune/N/JOB.out       its output

N counts the times that the set has been run, and JOB is its line in FILE.
"""

from __future__ import annotations

import codecs
import hashlib
import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Optional

from jobcache.shared_fs.spool import NewerFormat
from jobcore import codec
from jobcore.errors import InputError
from jobcore.files import write_atomic
from jobfit.local.tuning.cost import Batch

VERSION = 1
MAX_BYTES = 32 << 20
MAX_JOBS = 100_000
MAX_COMMAND_BYTES = 60_000
LOST = -1  # the status of a job that started and left none


@dataclass(frozen=True)
class Job:
    """A command, and its line in the file of jobs."""

    line: int
    command: str


@dataclass(frozen=True)
class State:
    """The contents of state.json. `jobfit_tune` is the version of the format."""

    jobfit_tune: int
    digest: str
    batches: tuple[Batch, ...] = ()
    upper_mib: Optional[int] = None
    signatures: tuple[str, ...] = ()
    chosen_mib: Optional[int] = None
    reason: str = ""
    spent_s: float = 0.0
    finished: bool = False


def read_jobs(path: Path) -> list[Job]:
    """Read one command from each line, skipping blank lines and comments. Raises InputError."""
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: larger than {MAX_BYTES >> 20} MiB; split the set")
    if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        data = data.decode("utf-16", "replace").encode()
    jobs = []
    for number, line in enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        command = os.fsdecode(line).strip()
        if not command or command.startswith("#"):
            continue
        if b"\0" in line or len(line) > MAX_COMMAND_BYTES:
            raise InputError(f"{path}:{number}: this is not a command; give a text file with one command a line")
        if command.endswith("\\") and not command.endswith("\\\\"):
            raise InputError(f"{path}:{number}: a command cannot go on in the next line; join the two")
        if command.split()[0] in ("bsub", "sbatch"):
            raise InputError(f"{path}:{number}: tune does the submitting; give only the job's own command, and --on")
        jobs.append(Job(number, command))
        if len(jobs) > MAX_JOBS:
            raise InputError(f"{path}: more than {MAX_JOBS} jobs; split the set")
    if not jobs:
        raise InputError(f"{path}: no commands; write one on each line")
    return jobs


class JobSet:
    """The jobs of a set, and the directory that records their progress."""

    def __init__(self, jobs: list[Job], home: Path, runner: str, *, restart: bool = False) -> None:
        """Carry on with the latest attempt in `home`, or begin another if the latest is finished."""
        self.jobs = jobs
        digest = hashlib.sha256(codec.dumps((runner, *jobs)).encode()).hexdigest()
        home.mkdir(parents=True, exist_ok=True)
        latest = max((int(name) for name in os.listdir(home) if name.isascii() and name.isdigit()), default=0)
        state = None if restart else _read_state(home / str(latest) / "state.json")
        if state and not state.finished and state.digest != digest and (home / str(latest) / "handles").exists():
            raise InputError(
                f"{home / str(latest)}: the jobs or --on have changed since this unfinished run; "
                "put them back to carry on, or add --restart to run all of them anew"
            )
        self.resumed = bool(state and not state.finished and state.digest == digest)
        self.directory = Path(os.path.abspath(home / str(latest if self.resumed else latest + 1)))
        self.directory.mkdir(exist_ok=True)
        self.state = state if state and self.resumed else State(VERSION, digest)
        self.update()

    def update(self, **changes: Any) -> None:
        """Change these fields of the state, and save it."""
        self.state = replace(self.state, **changes)
        write_atomic(self.directory / "state.json", codec.dumps(self.state).encode(), 0o644)

    def file(self, job: Job, kind: str) -> Path:
        """Return the path of the job's `claim`, `status` or `out` file."""
        return self.directory / f"{job.line}.{kind}"

    def script(self, job: Job) -> str:
        """Return the job's command in a script that claims the job and records its exit status.

        The added lines are shell built-ins that signatures ignore, so the script has the plain command's signature.
        """
        claim, status = (shlex.quote(str(self.file(job, kind))) for kind in ("claim", "status"))
        ending = shlex.quote(f"echo $? >{status}")
        return f"#!/bin/sh\nset -C\n: >{claim}\nset +C\ntrap {ending} EXIT\n(\n{job.command}\n)\n"

    def record_handle(self, job: Job, handle: str) -> None:
        with open(self.directory / "handles", "a") as file:
            file.write(f"\n{job.line} {handle} .")

    def handles(self) -> dict[int, str]:
        """Return the handles by the job's line, ignoring an entry that a crash cut off before its full stop."""
        path = self.directory / "handles"
        entries = (line.split() for line in (path.read_text().splitlines() if path.exists() else []))
        return {int(words[0]): words[1] for words in entries if len(words) == 3}

    def has_started(self, job: Job) -> bool:
        return self.file(job, "claim").exists()

    def status(self, job: Job) -> Optional[int]:
        """Return the job's exit status, or None if it has recorded none."""
        try:
            return int(self.file(job, "status").read_text())
        except (FileNotFoundError, ValueError):
            return None


def _read_state(path: Path) -> Optional[State]:
    try:
        state = codec.loads(State, path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        raise InputError(f"{path}: damaged; add --restart to run all the jobs anew") from None
    if state.jobfit_tune > VERSION:
        raise NewerFormat(path, state.jobfit_tune, VERSION)
    return state

"""Collects what a walk through a job's commands finds."""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Optional

from esub.signature import arguments, choices, details, digests, directives, engines, staging
from esub.signature.details import Details, Role
from esub.signature.shell import CHARS_A_WORD, SCANNED_A_WORD, TooCostly, basename, without_comments
from esub.signature.variables import Variables
from jobcore.hook_client import MAX_SCRIPT_BYTES

HEAP_VARIABLES = ("JAVA_TOOL_OPTIONS", "_JAVA_OPTIONS", "JAVA_OPTS", "NODE_OPTIONS")
PILOT = "a pilot job's work is decided after it starts"
MAX_PARSED_CHARS = 16_384  # beyond this, text counts whole but for its digits, so that no job holds up the service
_MAX_FILES = 4
_MAX_FURTHER_FILES = 2  # behind a launcher, or an engine's list of inputs. A hook asks 8 times at most
_MAX_CHARS = 250 << 10  # the hooks send little more of a script, so a longer one may not be whole
_MAX_SAMPLES = 4
_NAME = re.compile(r"\w+")
_INNER_WORD = re.compile(r"""(?:(?!\$\()[^\s()`'"<|;])+""")  # of a command substitution
_START_NAMES = "SLURM_SUBMIT_DIR|LS_SUBCWD|LS_EXECCWD|PBS_O_WORKDIR"
_START = re.compile(rf"(?:^|/)\$(?:(?:{_START_NAMES})|\{{(?:{_START_NAMES})(?::?[-=?][^/]*)?\}})(?=/|$)")
_HERE = re.compile(r"/(?:\$PWD|\$\{PWD\}|\$\(pwd\)|`pwd`)(?=/|$)")

ReadFile = Callable[[str], Optional[str]]
"""Returns the text of a small file by its absolute path, or None."""


@dataclass
class Stream:
    """The tokens of a signature, with the state of the shell whose commands give them."""

    variables: Variables
    cwd: str
    chars_left: int = MAX_PARSED_CHARS
    tokens: list[str] = field(default_factory=list)
    programs: list[str] = field(default_factory=list)
    in_workflow: bool = False
    launchers: int = 0  # how many launchers stand between the job and these commands

    def child(self) -> Stream:
        """Return an empty stream for a launched command, which cannot change this shell's state."""
        return Stream(self.variables.copy(), self.cwd, self.chars_left, [], [], self.in_workflow, self.launchers + 1)


@dataclass
class Findings:
    """All that a job's commands show besides the stream's tokens. Most fields become those of `Identity`."""

    job_name: str
    exports: Mapping[str, str]  # the variables that the submission sets
    read_file: ReadFile
    spend: Callable[[int], None]
    start: str  # the directory in which the job starts
    as_released: bool = False  # read the job as release 3b821ff did, to find the history that it left

    telling: list[str] = field(default_factory=list)  # further tokens of the signature
    data: list[str] = field(default_factory=list)  # the values that make the variant
    files: list[str] = field(default_factory=list)  # the last tokens: what chooses its work; see `choices.py`
    renamed: dict[str, str] = field(default_factory=dict)  # tokens of the stream, with their names in the signature
    places: set[str] = field(default_factory=set)  # tokens that only say where the job runs
    members: set[str] = field(default_factory=set)  # the programs that make the family
    family: Optional[str] = None  # of a workflow's step, for which `members` do not count
    labels: list[str] = field(default_factory=list)  # all that was read as a program
    shown: list[str] = field(default_factory=list)  # the labels that are surely programs; see `labels.py`
    wrapper: Optional[str] = None  # the name of the first script that was followed, for a job with nothing shown
    programs: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    directives: dict[str, str] = field(default_factory=dict)
    floor_mib: Optional[int] = None
    step: Optional[str] = None
    unlearnable: Optional[str] = None
    was_unlearnable: bool = False  # for release ab691ba, whose digest therefore stood for any program
    read_files: bool = False
    reads_more: bool = False  # than release 3b821ff did, so that its digest cannot be had from these tokens
    lasting: bool = False

    # These bear only on how the rest of the job is read.
    functions: set[str] = field(default_factory=set)
    passes_arguments_on: bool = False  # a script has "$@", so a function may run its arguments
    stray_words: str = ""  # from `labels.stray_words`, each after a line break
    _knows_place: bool = False  # a variable for a directory has been filled in
    _samples: list[str] = field(default_factory=list)
    _staged: list[staging.Staged] = field(default_factory=list)
    _staged_for_programs: int = 0  # how many of those a program has followed
    _used_exports: set[str] = field(default_factory=set)
    _files_left: int = _MAX_FILES
    _further_files_left: int = _MAX_FURTHER_FILES

    def locate(self, stream: Stream, path: str) -> str:
        """Return an absolute path, which keeps the variables whose values are not known."""
        path = posixpath.join(stream.cwd, stream.variables.expand(path))
        if self.as_released or ("$" not in path and "`" not in path):
            return path
        *before, rest = _START.split(path)
        known = _HERE.sub("", self.start.rstrip("/") + rest if before else rest) or "/"
        self._knows_place |= known != path
        return known

    def read(self, stream: Stream, path: str, *, further: bool = False) -> Optional[str]:
        """Return the text of a file that the job names, or None if it cannot be read or too many have been."""
        path = self.locate(stream, path)
        further = further or stream.launchers > 0
        left = self._further_files_left if further else self._files_left
        self.reads_more |= self._knows_place and not left
        if not left or "$" in path or path.startswith(("/bin/", "/usr/bin/", "/dev/", "/proc/")):
            return None
        if further:
            self._further_files_left -= 1
        else:
            self._files_left -= 1
        text = self.read_file(path)
        self.read_files |= bool(text)
        self.reads_more |= self._knows_place and bool(text)
        return text

    def scan(self, text: str, parameters: Sequence[str]) -> None:
        """Take in what counts anywhere in a script, in whatever language. Raises TooCostly."""
        self.directives.update(directives.read_directives(text[:MAX_SCRIPT_BYTES]))
        if len(text) > _MAX_CHARS:
            raise TooCostly
        words = 0
        for parameter in parameters:
            words += 1 + parameter.count(" ") + len(parameter) // CHARS_A_WORD
        self.spend(len(text) // SCANNED_A_WORD + text.count("\n") // 64 + words)
        self.note_submitters(text)
        if self.exports:
            self.spend(len(text) // (4 * CHARS_A_WORD))
            self._used_exports.update(self.exports.keys() & _NAME.findall(without_comments(text)))
        self.passes_arguments_on |= "$@" in text or "$*" in text or "${@" in text

    def note_submitters(self, code: str) -> None:
        """Take in whether code of any language may submit jobs, and so wait for them."""
        if not self.lasting and engines.names_submitter(code):
            self.lasting = engines.names_submitter(without_comments(code))

    def note_pilot(self) -> None:
        """Take in that the job starts a worker or a server."""
        self.unlearnable, self.lasting = PILOT, True

    def add(self, found: Details) -> None:
        """Add the details of some arguments to the signature and the variant."""
        self.telling += found.telling
        self.data += found.data
        self.files += found.files

    def note_variable(self, name: str, value: str) -> None:
        """Take in the details of a variable."""
        self.add(details.of_variable(name, value))
        if value and len(self._samples) < _MAX_SAMPLES and not value.isdigit() and details.names_sample(name):
            self._samples.append(value[:64])

    def note_staging(self, stream: Stream, words: Sequence[str], output: str) -> None:
        """Take in a command that starts with one of `staging.NAMES`."""
        if not self.as_released and staging.may_stage(words, output):
            self.spend(len(words) + sum(map(len, words)) // CHARS_A_WORD)
            self._staged += staging.staged_by(words[0], stream.variables.spell_out(words[1:]), output)

    def note_source_of_commands(self, stream: Stream, text: str) -> None:
        """Take in a command whose output the shell runs. All its words count, since any of them may choose the work."""
        self.spend(len(text) // CHARS_A_WORD)
        self.files += map(arguments.mask_place, stream.variables.spell_out(_INNER_WORD.findall(text)))

    def note_consumer(self, program: str) -> None:
        """Take in that a program runs, which may read what has been staged so far."""
        if program not in staging.NAMES:
            self._staged_for_programs = len(self._staged)

    def settle_files(self, signed: Sequence[str]) -> None:
        """Add what was staged for a program to `files`, and drop those that the signature has without them."""
        if self._staged_for_programs:
            lines = [line for line in self.commands if line.partition(" ")[0] not in staging.PLACERS]
            given = {basename(word).rpartition("=")[2] for line in lines for word in line.split()[1:]}
            for staged in self._staged[: self._staged_for_programs]:
                self.files += staged.tokens if given.isdisjoint(staged.aliases) else staged.as_argument
                self.data += staged.data
        if self.files and not {*signed, *self.telling}.issuperset(self.files):
            self.files = choices.without_samples(self.files, self._samples)
        else:
            self.files = []

    def forget_details(self) -> None:
        """Drop the details, for a job that is not known by its arguments."""
        self.telling, self.data, self.files, self.renamed = [], [], [], {}
        self._staged, self._staged_for_programs = [], 0

    def note_arguments(self, stream: Stream, program: str, words: Sequence[str], signed: Sequence[str]) -> None:
        """Take in the details and input files among a program's arguments, of which the stream has `signed`."""
        if "$" in "".join(words):
            words = stream.variables.spell_out(words)
        found, inputs = _read_arguments(program, tuple(words), tuple(signed), stream.cwd)
        self.add(found)
        if len(self.inputs) < engines.MAX_INPUTS:
            self.inputs += inputs

    def note_floor(self, text: str, variables: Variables) -> bool:
        """Take in any heap size or memory budget that the text names, and return whether it names one."""
        self.spend(len(text) // CHARS_A_WORD + text.count("-") // 4)
        if "-" not in text:
            return False
        try:
            floor = directives.floor_mib(variables.resolve(text) if "$" in text else text)
        except directives.UnknownHeap:
            self.unlearnable = "its heap size is worked out after it starts"
            return False
        if floor:
            self.floor_mib = max(floor, self.floor_mib or 0)
        return bool(floor)

    def note_environment(self, stream: Stream, environment: Iterable[tuple[str, str]]) -> None:
        """Take in the submission's variables. A program may read one that no script uses, so its name decides."""
        for name, value in environment:
            if name in HEAP_VARIABLES and self.note_floor(value, stream.variables):
                stream.tokens.append(value)
        for name, value in self.exports.items():
            role, reduced = details.role_of(name), arguments.reduce_value(name, value)
            sets_heap = name in HEAP_VARIABLES and self.note_floor(value, stream.variables)
            if stream.in_workflow:
                continue
            self.files += details.of_variable(name, value).files
            if role is Role.INCIDENTAL:
                continue
            if name in self._used_exports or sets_heap or role in (Role.SIZE, Role.SUBJECT):
                if reduced != "*":
                    self.telling += [name, reduced]
                self.note_variable(name, value)
            else:
                self.data.append(value)

    def note_step(self, step: engines.Step, cwd: str, staged: Sequence[str]) -> None:
        """Describe the job as a workflow's task with these input files, in place of what its commands showed."""
        self.forget_details()
        self.renamed = {step.earlier_name: step.name} if step.earlier_name else {}
        self.places = {step.scope} if step.scope and step.scope_is_place else set()
        self.family = digests.family_of_step(step.engine, step.module or step.name)
        self.labels, self.shown = [step.label], [step.label]
        self.programs.append(step.engine)
        self.unlearnable = step.unlearnable
        self.step = step.name if step.engine == "nextflow" else None
        self.spend(len(staged))
        self.inputs = _paths(cwd, staged) or self.inputs
        self.data = [step.sample] if step.sample else [basename(path) for path in staged]


def _paths(cwd: str, names: Iterable[str]) -> list[str]:
    """Return the absolute paths of the files that a hook can be asked to measure."""
    inside = cwd if cwd[-1:] in ("", "/") else f"{cwd}/"
    paths = []
    for name in names:
        path = name if name[:1] == "/" else inside + name
        if "$" not in path and path.isprintable() and len(path) < 1024:
            paths.append(path)
    return paths


@functools.lru_cache(maxsize=256)
def read_program(line: str, words: tuple[str, ...]) -> tuple[bool, list[str]]:
    """Return whether a command line starts a pilot, and its reduced arguments. The jobs of a sweep repeat most."""
    return engines.is_pilot(line), arguments.reduce_arguments(words)


@functools.lru_cache(maxsize=256)
def _read_arguments(
    program: str, words: tuple[str, ...], signed: tuple[str, ...], cwd: str
) -> tuple[Details, list[str]]:
    """Return the details of a program's arguments, and the paths among them that may be inputs."""
    return details.of_arguments(program, words, frozenset(signed)), _paths(cwd, arguments.data_files(words[:256]))


def clear_caches() -> None:
    """Forget the texts that were seen, which may be long and must not fill the memory."""
    for cache in (read_program, _read_arguments, directives.floor_mib, arguments.reduce_value, arguments.mask_program):
        cache.cache_clear()
    digests.family_of_programs.cache_clear()
    details.clear_caches()

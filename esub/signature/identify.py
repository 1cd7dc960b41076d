"""Walks a job's commands, through wrappers and scripts, to the programs that do the work."""

from __future__ import annotations

import functools
import hashlib
import os
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Optional

from esub.request import Work
from esub.signature import arguments, engines, floors
from esub.signature.effort import Effort, TooCostly
from esub.signature.shell import Command, split_commands
from esub.signature.wrappers import unwrap
from jobcache.hook_client import MAX_SCRIPT_BYTES

MAX_FILES = 4
MAX_INPUTS = 32
MAX_PARSED_CHARS = 16_384  # beyond this, text counts whole but for its digits, so that no job holds up the service
_MAX_CHARS = 250 << 10  # the hooks send little more of a script, so a longer one may not be whole
_MAX_DEPTH = 5
_MAX_MATCHED = 32
_REMEMBERED_WORDS = 1000
_CHARS_A_WORD, _SCANNED_A_WORD = 32, 512  # what counts as a word of effort: of text that is masked, or only searched
_SHELL, _PILOT = "a shell can run anything", "a pilot job's work is decided after it starts"
COSTLY = "its script takes too much work to read"
OPEN_ENDED = (_SHELL, _PILOT, COSTLY)  # jobs that get no learned value even under a name of their own
HEAP_VARIABLES = ("JAVA_TOOL_OPTIONS", "_JAVA_OPTIONS", "JAVA_OPTS", "NODE_OPTIONS")

ReadFile = Callable[[str], Optional[str]]
"""Gives the text of a small file by its absolute path, or None."""

_SHELLS = frozenset({"sh", "bash", "dash", "ksh", "zsh", "csh", "tcsh"})
_TERMINALS = frozenset({"xterm", "konsole", "gnome-terminal", "tmux", "screen"})
_INTERPRETER = re.compile(r"(?:i?python|pypy|perl|ruby|julia|node|lua|tclsh|php)[\d.]*|R|Rscript|octave|matlab")
_INLINE = frozenset({"-c", "-e", "-E", "--eval", "-r", "-batch"})
_NOISE = frozenset(
    """echo printf date hostname pwd whoami id uname set unset shopt umask ulimit trap wait exit return
    : [ [[ test mkdir rmdir rm ls ln mv touch chmod sync popd shift read which type printenv
    nvidia-smi function""".split()
)
_SETUP = frozenset({"source", ".", "module", "ml", "spack", "conda", "mamba", "micromamba", "for", "case", "select"})
_DECLARE = frozenset({"export", "declare", "local", "readonly", "typeset"})
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
_VARIABLE = re.compile(r"\$(?:\{(\w+|[@*])\}|([A-Za-z_]\w*|[\d@*]))")
_UNSHOWN = re.compile(r"[^\w ,.:+*-]", re.A)
_SHEBANG = re.compile(r"#! ?(?:\S*/env +)?(?:\S*/)?([^\s/]+)")
_COMMENT_LINE = re.compile(r"^[ \t]*#.*\n?", re.M)
_STEP_LAUNCHER = re.compile(r"\b(?:srun|mpirun|mpiexec|orterun|prterun|ibrun|mpprun|charmrun|slurm-jobstep)\b")
_DIRECTIVE = re.compile(r"^#JOBFIT[ \t]+(opt-out|signature|rerun)(?:[ =]+(\S+))?", re.M)


@dataclass(frozen=True)
class Identity:
    """What a job's command shows of it."""

    digest: str  # unkeyed, so it is never stored
    label: str  # program names only
    programs: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()  # each program with its arguments, for the policy to match; never stored
    floor_mib: Optional[int] = None
    unlearnable: Optional[str] = None
    opted_out: bool = False
    own_name: Optional[str] = None  # the user's name for this kind of job
    step: Optional[str] = None  # of Nextflow, whose traces name it
    read_files: bool = False
    inputs: tuple[str, ...] = ()  # paths that may be its input; never stored
    input_mib: Optional[float] = None  # their size, if the hook has told
    rerun: Optional[str] = None  # what its `#JOBFIT rerun` says
    starts_steps: bool = False  # under Slurm
    family: Optional[str] = None  # a digest of its programs or its workflow step alone
    portable: Optional[str] = None  # as `digest`, but for its directory, so that it is the same for other users
    variant: Optional[str] = None  # a digest of the masked values that name its data, such as a sample or a block
    earlier: Optional[str] = None  # the digest that release ab691ba gave it, where that is another
    in_workflow: bool = False  # an engine submits it


def digest(*tokens: str) -> str:
    """An unkeyed hash of the tokens, in order."""
    return hashlib.blake2b("\0".join(tokens).encode("utf-8", "surrogateescape"), digest_size=12).hexdigest()


def identify(work: Work, read_file: ReadFile, effort: Optional[Effort] = None) -> Identity:
    """A job that takes more `effort` than it may have is known by what was read until then, and is not learned."""
    if work.text is None:
        return Identity(digest(), "unknown", unlearnable="the scheduler does not show its command")
    effort = effort or Effort()
    walk = _Walk(work, read_file, effort)
    try:
        walk.script(work.text, work.arguments, 0)
        for name, value in work.environment:
            if name in HEAP_VARIABLES and walk.note_floor(value):
                walk.tokens.append(value)
    except TooCostly:
        walk.tokens, walk.unlearnable, walk.starts_steps = [COSTLY], COSTLY, True
    if effort.spent > _REMEMBERED_WORDS:  # its texts may be long, and must not fill the memory
        for cache in (_read_program, floors.floor_mib, arguments.reduce_value, arguments.mask_program):
            cache.cache_clear()
    place = [] if walk.in_workflow else [arguments.mask_place(work.cwd[:4096])]
    return Identity(
        digest=digest(*place, work.container, *walk.tokens),
        label=_UNSHOWN.sub("?", ", ".join(dict.fromkeys(walk.labels))[:60]),
        programs=tuple(dict.fromkeys(walk.programs))[:_MAX_MATCHED],
        commands=tuple(dict.fromkeys(walk.commands))[:_MAX_MATCHED],
        floor_mib=walk.floor_mib,
        unlearnable=walk.unlearnable or (None if walk.labels else "it runs no program of its own"),
        opted_out="opt-out" in walk.directives,
        own_name=walk.directives.get("signature"),
        step=walk.step,
        rerun=walk.directives["rerun"][:200] or "yes" if "rerun" in walk.directives else None,
        read_files=walk.read_files,
        inputs=tuple(dict.fromkeys(walk.inputs))[:MAX_INPUTS],
        starts_steps=walk.starts_steps,
    )


class _Walk:
    def __init__(self, work: Work, read_file: ReadFile, effort: Effort) -> None:
        self._work, self._read_file, self._cwd, self._spend = work, read_file, work.cwd[:4096], effort.spend
        self._variables: dict[str, str] = {}
        self._files = 0
        self._budget = MAX_PARSED_CHARS
        self.tokens: list[str] = []
        self.labels: list[str] = []
        self.programs: list[str] = []
        self.commands: list[str] = []
        self.directives: dict[str, str] = {}
        self.floor_mib: Optional[int] = None
        self.unlearnable: Optional[str] = None
        self.in_workflow = self.read_files = self.starts_steps = False
        self.step: Optional[str] = None
        self.inputs: list[str] = []

    def script(self, text: str, parameters: Sequence[str], depth: int) -> None:
        if "#JOBFIT" in text:
            self.directives.update(_DIRECTIVE.findall(text[:MAX_SCRIPT_BYTES]))
        if len(text) > _MAX_CHARS:
            raise TooCostly
        self._spend(len(text) // _SCANNED_A_WORD + text.count("\n") // 64 + _words_in(parameters))
        # Anywhere, since code of any language may call it. The test for a substring is much the quicker.
        if not self.starts_steps and any(name in text for name in ("run", "mpiexec", "jobstep")):
            self.starts_steps = bool(_STEP_LAUNCHER.search(text) and _STEP_LAUNCHER.search(_COMMENT_LINE.sub("", text)))
        if not self.in_workflow and (step := engines.workflow_step(text, self._work.name, self._cwd)):
            self._step(step, depth)
            return
        shebang = _SHEBANG.match(text)
        if shebang and shebang[1] not in _SHELLS:
            self._spend(len(text) // _CHARS_A_WORD)
            self._program(shebang[1], [arguments.mask_code(_COMMENT_LINE.sub("", text))], parameters)
            return
        if len(text) > self._budget:
            text = _COMMENT_LINE.sub("", text)
        head, rest = text[: self._budget], text[self._budget :]
        self._budget -= len(head)
        if rest:
            self.tokens.append(digest(rest.translate(dict.fromkeys(range(ord("0"), ord("9") + 1)))))
            if "-Xm" in rest:
                self.unlearnable = "it sets a heap size too far into a long script to be read"
        self.tokens += arguments.reduce_arguments(parameters) if parameters else ()
        passed = dict(zip("123456789", parameters))
        passed["@"] = passed["*"] = " ".join(parameters)
        self._spend(len(head) // _CHARS_A_WORD)
        self._spend(head.count(";") // 2)
        for command in (_commands_of_file if depth else split_commands)(head):
            self._variables.update(passed)
            self._command(command, depth)

    def _step(self, step: engines.Step, depth: int) -> None:
        """A task is known by its name and its programs. Its arguments follow the sample, and its heap the attempt."""
        self.in_workflow = True
        if step.script and (text := self._read(step.script)):
            self.script(text, (), depth + 1)
        self.tokens = [step.engine, step.scope, step.name, *sorted(set(self.programs))]
        self.labels = [f"{step.engine} {step.name}" if step.engine != "submitit" else step.engine]
        self.programs.append(step.engine)
        self.unlearnable = step.unlearnable
        self.step = step.name if step.engine == "nextflow" else None

    def _command(self, command: Command, depth: int) -> None:
        words = command.words
        for _ in range(16):
            self._spend(len(words))
            words = self._assignments(words[1:] if words and words[0] in _DECLARE else words)
            if words and "$" in words[0] and (expanded := self._expand(words[0])) != words[0]:
                words = [*expanded.split(), *words[1:]]
                continue
            unwrapped = unwrap(posixpath.basename(words[0]), words[1:]) if words else None
            if unwrapped is None:
                break
            self.tokens += map(arguments.mask_program, unwrapped[0])
            if unwrapped[0] and (not unwrapped[1] or unwrapped[1][0].startswith("-")):  # an image's own entry point
                words = [unwrapped[0][-1].replace("/", ":"), *unwrapped[1]]
            else:
                words = unwrapped[1]
        if words and words[0] not in _NOISE:
            self._run(words[0], words[1:], command, depth)

    def _assignments(self, words: list[str]) -> list[str]:
        for position, word in enumerate(words):
            assignment = _ASSIGNMENT.fullmatch(word)
            if assignment is None:
                return words[position:]
            name, value = assignment.groups()
            self._variables[name] = self._expand(value)
            self.tokens += [name, arguments.reduce_value(name, value)]
            self.note_floor(value)
        return []

    def _run(self, path: str, words: list[str], command: Command, depth: int) -> None:
        self._spend(2 + sum([word.count(" ") for word in words]) // 2)
        name = posixpath.basename(path)
        self.commands.append(" ".join([name, *words]))
        if name in ("cd", "pushd") and words:
            self._cwd = posixpath.join(self._cwd, self._expand(words[-1]))[-4096:]
            self.tokens.append(arguments.mask_place(words[-1]))
        elif name in _SETUP:
            self.tokens += [name, *map(arguments.mask_program, words)]
        elif name == "eval" and depth < _MAX_DEPTH:
            if not "".join(words[:1]).startswith("$("):  # that form loads an environment, as `conda shell.bash hook`
                self.script(" ".join(words), (), depth + 1)
        elif "$" in name or "`" in name or name in _TERMINALS:
            self.unlearnable = "what it runs is decided after it starts"
        elif name in _SHELLS:
            self._shell(words, command, depth)
        elif _INTERPRETER.fullmatch(name):
            self._interpreter(name, words, command)
        elif "/" not in path or not self._follow(path, words, depth):
            source = [arguments.reduce_value("", command.input_file), arguments.mask_code(command.input_text)]
            self._program(name, [arguments.mask_program(path), *source], words)
            self._note_inputs([command.input_file])

    def _shell(self, words: list[str], command: Command, depth: int) -> None:
        options = []
        while words and words[0][:1] in ("-", "+"):
            options.append(words[0])
            words = words[2 if words[0].endswith("o") else 1 :]
        inline = any("c" in option and not option.startswith("--") for option in options)
        if depth >= _MAX_DEPTH:
            self.unlearnable = "its scripts are nested too deeply to be read"
        elif inline and words:
            self.script(words[0], words[2:], depth + 1)
        elif path := "".join(words[:1]) or command.input_file:
            if "$" in posixpath.basename(self._expand(path)):
                self.unlearnable = "what it runs is decided after it starts"
            elif not self._follow(path, words[1:], depth):
                self._program(posixpath.basename(path), [arguments.mask_program(self._expand(path))], words[1:])
        elif command.input_text:
            self.script(command.input_text, (), depth + 1)
        else:
            self.unlearnable = _SHELL

    def _interpreter(self, name: str, words: list[str], command: Command) -> None:
        for position, word in enumerate(words):
            if word in _INLINE and position + 1 < len(words):
                self._program(name, [name, arguments.mask_code(words[position + 1])], words[position + 2 :])
                return
            if word[:1] != "-" and not word.isdigit() and word not in ("CMD", "BATCH", "ignore"):
                script = arguments.mask_program(self._expand(word))
                if "$" in posixpath.basename(script):
                    self.unlearnable = "what it runs is decided after it starts"
                self.programs.append(name)
                self._program(posixpath.basename(script), [name, script], [*words[:position], *words[position + 1 :]])
                return
        source = arguments.mask_program(command.input_file) or arguments.mask_code(command.input_text)
        source = source or "".join(word for word in words if word.startswith("--file="))
        if not source:
            self.unlearnable = "an interpreter with no script can run anything"
        self._program(name, [name, source], words)

    def _follow(self, path: str, words: Sequence[str], depth: int) -> bool:
        """A shell script is known by what it runs, not by its name."""
        text = self._read(path) if depth < _MAX_DEPTH else None
        shebang = _SHEBANG.match(text or "")
        if not text or (shebang and shebang[1] not in _SHELLS):
            self.starts_steps |= bool(text and _STEP_LAUNCHER.search(text))
            return False
        self.programs.append(posixpath.basename(path))
        if len(os.fsencode(text)) >= MAX_SCRIPT_BYTES:  # the hook has sent only its start
            self.directives.update(_DIRECTIVE.findall(text))
            raise TooCostly
        self.script(text, words, depth + 1)
        return True

    def _read(self, path: str) -> Optional[str]:
        path = posixpath.join(self._cwd, self._expand(path))
        if self._files >= MAX_FILES or "$" in path or path.startswith(("/bin/", "/usr/bin/", "/dev/", "/proc/")):
            return None
        self._files += 1
        text = self._read_file(path)
        self.read_files |= bool(text)
        return text

    def _program(self, name: str, tokens: list[str], words: Sequence[str]) -> None:
        line = " ".join(filter(None, [*tokens, *words]))
        self._spend(len(line) // _CHARS_A_WORD)
        is_pilot, reduced = _read_program(line, tuple(words))
        if is_pilot:
            self.unlearnable = _PILOT
        self.note_floor(line)
        self.programs.append(name)
        self.labels.append(name)
        self.tokens += ["\n", *tokens, *reduced]
        self._note_inputs(words)

    def _note_inputs(self, words: Sequence[str]) -> None:
        if len(self.inputs) < MAX_INPUTS:
            expanded = [
                part for word in words[:256] for part in (self._expand(word).split() if "$" in word else [word])
            ]
            self._spend(max(len(expanded) - len(words), 0) // 4)
            paths = [posixpath.join(self._cwd, path) for path in arguments.data_files(expanded)]
            self.inputs += [path for path in paths if "$" not in path and path.isprintable() and len(path) < 1024]

    def note_floor(self, text: str) -> bool:
        """Take in any heap size or the like that the text names, and return whether it does."""
        self._spend(len(text) // _CHARS_A_WORD + text.count("-") // 4)
        try:
            floor = floors.floor_mib(self._expand(text)) if "-" in text else None
        except floors.UnknownHeap:
            self.unlearnable = "its heap size is worked out after it starts"
            return False
        if floor:
            self.floor_mib = max(floor, self.floor_mib or 0)
        return bool(floor)

    def _expand(self, text: str) -> str:
        if "$" not in text:
            return text
        self._spend(text.count("$") // 4)
        text = _VARIABLE.sub(lambda match: self._variables.get(match[1] or match[2], match[0])[:512], text)[:4096]
        self._spend(len(text) // _CHARS_A_WORD)
        return text


def _words_in(parameters: Sequence[str]) -> int:
    return sum([1 + parameter.count(" ") + len(parameter) // _CHARS_A_WORD for parameter in parameters])


# What the jobs of a sweep have in common is read once: a wrapper script, and each command that does not vary.
_commands_of_file = functools.lru_cache(maxsize=64)(split_commands)


@functools.lru_cache(maxsize=256)
def _read_program(line: str, words: tuple[str, ...]) -> tuple[bool, list[str]]:
    return engines.is_pilot(line), arguments.reduce_arguments(words)

"""Walks a job's commands, through wrappers and scripts, to the programs that do the work.

Every command adds to the `Stream` what it did in release ab691ba. Where that takes the wrong word for the program,
the reading is *muted*: it gives its tokens and nothing else, and the right command is read in a fork of the stream.
"""

from __future__ import annotations

import functools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Optional

from esub.request import Work
from esub.signature import arguments, details, engines, families, floors, labels, launchers, staging
from esub.signature.details import Details, Role
from esub.signature.digests import digest
from esub.signature.directives import read_directives
from esub.signature.effort import CHARS_A_WORD, SCANNED_A_WORD, Effort, TooCostly
from esub.signature.findings import Findings, Stream
from esub.signature.launchers import INTERPRETER, SHELLS, Launch
from esub.signature.shell import Command, split_commands
from esub.signature.variables import EXPORTS, Variables, read_exports
from esub.signature.wrappers import unwrap
from jobcore.hook_client import MAX_SCRIPT_BYTES

MAX_FILES = 4
MAX_PARSED_CHARS = 16_384  # beyond this, text counts whole but for its digits, so that no job holds up the service
_MAX_FURTHER_FILES = 2  # behind a launcher, or an engine's list of inputs. A hook asks 8 times at most
_MAX_CHARS = 250 << 10  # the hooks send little more of a script, so a longer one may not be whole
_MAX_DEPTH = 5
SHELL, PILOT = "a shell can run anything", "a pilot job's work is decided after it starts"
_UNDECIDED = "what it runs is decided after it starts"
HEAP_VARIABLES = ("JAVA_TOOL_OPTIONS", "_JAVA_OPTIONS", "JAVA_OPTS", "NODE_OPTIONS")

ReadFile = Callable[[str], Optional[str]]
"""Gives the text of a small file by its absolute path, or None."""

_TERMINALS = frozenset({"xterm", "konsole", "gnome-terminal", "tmux", "screen"})
_INLINE = frozenset({"-c", "-e", "-E", "--eval", "-r", "-batch"})
_NOISE = frozenset(
    """echo printf date hostname pwd whoami id uname set unset shopt umask ulimit trap wait exit return
    : [ [[ test mkdir rmdir rm ls ln mv touch chmod sync popd shift read which type printenv
    nvidia-smi function""".split()
)
_BUILT_IN = frozenset(
    """let break continue getopts mapfile readarray alias unalias hash disown setenv unsetenv limit unlimit rehash
    foreach end endif""".split()
)
_SETUP = frozenset({"source", ".", "module", "ml", "spack", "conda", "mamba", "micromamba", "for", "case", "select"})
_DECLARE = frozenset({"export", "declare", "local", "readonly", "typeset"})
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
_OTHER_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*(?:\[[^]]*\]\+?|\+)=")
_SHEBANG = re.compile(r"#! ?(?:\S*/env +)?(?:\S*/)?([^\s/]+)")
_COMMENT_LINE = re.compile(r"^[ \t]*#.*\n?", re.M)
_NAME = re.compile(r"\w+")


class Walk:
    """Reads one job into `stream` and `found`."""

    def __init__(self, work: Work, read_file: ReadFile, effort: Effort) -> None:
        self._work, self._read_file, self._spend = work, read_file, effort.spend
        listed = dict(work.environment).get(EXPORTS)
        self._exports = read_exports(listed) if listed else {}
        self.stream = Stream(Variables(effort.spend, self._exports), work.cwd[:4096], MAX_PARSED_CHARS)
        self.found = Findings()
        self._files = self._further_files = 0
        self._muted = False
        self._instead: Optional[str] = None  # the label, if any, while what seems a program may be none
        self._stray_words = ""  # each after a line break
        self._used_exports: set[str] = set()
        self._functions: set[str] = set()
        self._passes_arguments_on = False

    def job(self, text: str) -> None:
        """Raises TooCostly."""
        self._script(text, self._work.arguments, 0)
        for name, value in self._work.environment:
            if name in HEAP_VARIABLES and self._note_floor(value):
                self.stream.tokens.append(value)
        for name, value in self._exports.items():
            self._export(name, value)

    def _export(self, name: str, value: str) -> None:
        """One that the script does not use may still be read by a program, so its name decides."""
        role, reduced = details.role_of(name), arguments.reduce_value(name, value)
        sets_heap = name in HEAP_VARIABLES and self._note_floor(value)
        if self.stream.in_workflow or role is Role.INCIDENTAL:
            return
        if name in self._used_exports or sets_heap or role in (Role.SIZE, Role.SUBJECT):
            self.found.telling += [name, reduced] if reduced != "*" else []
            self.found.add(details.of_variable(name, value))
        else:
            self.found.data.append(value)

    def _script(self, text: str, parameters: Sequence[str], depth: int) -> None:
        stream = self.stream
        self._scan(text, parameters)
        if not stream.in_workflow and (step := engines.workflow_step(text, self._work.name, stream.cwd)):
            self._step(step, text, depth)
            return
        shebang = _SHEBANG.match(text)
        if shebang and shebang[1] not in SHELLS:
            self._spend(len(text) // CHARS_A_WORD)
            code = _COMMENT_LINE.sub("", text)
            self._program(shebang[1], [arguments.mask_code(code)], parameters, code=code)
            return
        if len(text) > stream.chars_left:
            text = _COMMENT_LINE.sub("", text)
        head, rest = text[: stream.chars_left], text[stream.chars_left :]
        stream.chars_left -= len(head)
        if rest:
            stream.tokens.append(digest(rest.translate(dict.fromkeys(range(ord("0"), ord("9") + 1)))))
            self.found.members.add(stream.tokens[-1])
            if "-Xm" in rest:
                self.found.unlearnable = "it sets a heap size too far into a long script to be read"
        if parameters:
            self._parameters(parameters, head)
        passed = dict(zip("123456789", parameters))
        passed["@"] = passed["*"] = " ".join(parameters)
        self._spend(len(head) // CHARS_A_WORD + head.count(";") // 2 + sum(map(head.count, "()|&")))
        self._stray_words += "".join([f"\n{word}" for word in labels.stray_words(head, parameters)])
        if labels.is_other_language(head):
            self._doubt()
        muted, instead = self._muted, self._instead
        for command in (_commands_of_file if depth else split_commands)(head):
            stream.variables.plain.update(passed)
            if command.doubtful:
                self._doubt()
            self._command(command, depth)
            self._muted, self._instead = muted, instead

    def _doubt(self, instead: str = "") -> None:
        """Keep the rest of this command out of the label, which gets `instead` in its place."""
        if self._instead is None:
            self._instead = instead

    def _scan(self, text: str, parameters: Sequence[str]) -> None:
        """Look for what counts anywhere in a script, in whatever language."""
        found = self.found
        found.directives.update(read_directives(text[:MAX_SCRIPT_BYTES]))
        if len(text) > _MAX_CHARS:
            raise TooCostly
        self._spend(len(text) // SCANNED_A_WORD + text.count("\n") // 64 + _words_in(parameters))
        if not found.starts_steps and launchers.names_step_launcher(text):
            found.starts_steps = launchers.names_step_launcher(_COMMENT_LINE.sub("", text))
        if self._exports:
            self._spend(len(text) // (4 * CHARS_A_WORD))
            self._used_exports.update(self._exports.keys() & _NAME.findall(_COMMENT_LINE.sub("", text)))
        self._passes_arguments_on = self._passes_arguments_on or "$@" in text or "$*" in text or "${@" in text

    def _parameters(self, parameters: Sequence[str], text: str) -> None:
        """One that the script names by its number is judged where it is used."""
        reduced = arguments.reduce_arguments(parameters)
        self.stream.tokens += reduced
        if "shift" not in text:
            parameters = [
                "" if at <= 9 and word[:1] != "-" and (f"${at}" in text or f"${{{at}}}" in text) else word
                for at, word in enumerate(parameters, 1)
            ]
        if any(parameters) and not self._muted:
            self.found.add(details.of_arguments("", self.stream.variables.spell_out(parameters), reduced))

    def _step(self, step: engines.Step, text: str, depth: int) -> None:
        """A task is known by its name and its programs. Its arguments follow the sample, and its heap the attempt."""
        stream, found = self.stream, self.found
        stream.in_workflow = True
        cwd, script = stream.cwd, self._read(step.script) if step.script else None
        if script:
            self._script(script, (), depth + 1)
        stream.tokens = [step.engine, step.scope, step.earlier_name or step.name, *sorted(set(stream.programs))]
        stream.programs.append(step.engine)
        found.forget_details()
        found.renamed = {step.earlier_name: step.name} if step.earlier_name else {}
        found.places = {step.scope} if step.scope and step.scope_is_place else set()
        found.family = families.of_step(step.engine, step.module or step.name)
        shown = step.module if step.engine == "toil" and step.module else step.name
        found.labels = [f"{step.engine} {shown}" if step.engine != "submitit" else step.engine]
        found.shown = list(found.labels)
        found.programs.append(step.engine)
        found.unlearnable = step.unlearnable
        found.step = step.name if step.engine == "nextflow" else None
        staged = staging.inputs_of(step, text, script or "", lambda path: self._read(path, further=True))
        self._spend(len(staged))
        found.inputs = _paths(cwd, staged) or found.inputs
        found.data = [step.sample] if step.sample else [_basename(path) for path in staged]

    def _command(self, command: Command, depth: int) -> None:
        """May leave the walk muted."""
        words, stream = command.words, self.stream
        if words[0] in _NOISE and words[0] != "function" and not command.array:
            self._spend(len(words))
            return
        if command.inert or command.defines or words[0] in _BUILT_IN or words[0] in self._functions:
            self._no_program(command, words)
        for _ in range(16):
            self._spend(len(words))
            declares = bool(words) and words[0] in _DECLARE
            words = self._assignments(words[1:] if declares else words)
            if not words:
                return
            if declares or ("=" in words[0] and _OTHER_ASSIGNMENT.match(words[0])):
                self._no_program(command, words)
            if ("$" in words[0] or "`" in words[0]) and (expanded := self._locate(words[0])) != words[0]:
                if labels.splits_a_path(words[0], expanded):
                    self._doubt()
                words = [*expanded.split(), *words[1:]]
                continue
            name = _basename(words[0])
            if name not in launchers.NAMES:
                break
            unwrapped = unwrap(name, words[1:])
            if not self._muted:
                self._launcher(name, words[1:], unwrapped and unwrapped[1], command, depth)
            if unwrapped is None:
                break
            stream.tokens += map(arguments.mask_program, unwrapped[0])
            if unwrapped[0] and (not unwrapped[1] or unwrapped[1][0].startswith("-")):  # an image's own entry point
                words = [unwrapped[0][-1].replace("/", ":"), *unwrapped[1]]
            else:
                words = unwrapped[1]
        if words and words[0] not in _NOISE:
            self._run(words[0], words[1:], command, depth)
        elif words[:1] == ["function"] and 2 <= len(words) <= 3:  # any more words are the start of its body
            self._functions.add(words[1])

    def _no_program(self, command: Command, words: list[str]) -> None:
        """Mute words that stand where a program would, and take in the values among them."""
        if self._muted or (words[0] in self._functions and self._passes_arguments_on):  # as in `retry solve`
            return
        self._muted, variables = True, self.stream.variables
        if command.defines:
            self._functions.add(words[0])
        elif command.array:
            variables.arrays.setdefault(command.array, []).extend([variables.resolve(word)[:512] for word in words])
            if not any(word[:1] == "-" for word in words):
                words = [f"{command.array}={word.rpartition(']=')[2]}" for word in words]
        elif command.inert:
            return
        elif words[0] == "setenv" and len(words) == 3:
            words = [f"{words[1]}={words[2]}"]
        if not command.array and words[0] not in self._functions:
            for assignment in filter(None, map(_ASSIGNMENT.fullmatch, words)):
                variables.others[assignment[1]] = variables.resolve(assignment[2])
        self.found.add(details.of_arguments("", variables.spell_out(words), arguments.reduce_arguments(words)))

    def _launcher(
        self, name: str, words: list[str], unwrapped: Optional[list[str]], command: Command, depth: int
    ) -> None:
        """`unwrapped` is the command that the stream goes on with, if it looks through this launcher."""
        self.found.starts_steps |= launchers.starts_tasks(name)
        if name == "command" and words[:1] in (["-v"], ["-V"]):
            self._muted = True
        elif launch := launchers.launched(name, words, self.stream.variables.resolve):
            if not launchers.is_sure(name, launch):
                self._doubt(name)
            if launch.image:
                self.found.members.add(families.image_name(self.stream.variables.resolve(launch.image)))
            if launch.is_entry_point or (launch.words and launch.words != unwrapped):
                self._read_again(name, launch, command, depth)
        else:
            self._doubt(name)

    def _read_again(self, launcher: str, launch: Launch, command: Command, depth: int) -> None:
        """Read the command that the stream is about to misread, and mute that."""
        stream, found = self.stream, self.found
        if stream.forks >= _MAX_DEPTH:
            found.unlearnable = "its launchers are nested too deeply to be read"
            return
        own = details.of_arguments(launcher, stream.variables.spell_out(launch.options), ())
        found.add(Details(own.telling, [value for value in own.data if value.isdigit()]))
        self.stream = fork = stream.fork()
        try:
            if launch.is_entry_point:
                self._entry_point(launch)
            else:
                self._command(Command(launch.words, command.input_file, command.input_text), depth)
        finally:
            self.stream, self._muted = stream, True
        found.telling += [arguments.mask_program(launch.image), *fork.tokens]

    def _entry_point(self, launch: Launch) -> None:
        """A first word that more words follow may be a subcommand, or a program that the image runs."""
        image = self.stream.variables.resolve(launch.image)
        name = families.image_name(image)
        if "$" in name:
            self.found.unlearnable = _UNDECIDED
        if len(launch.words) > 1 and launch.words[0].isalnum() and not launch.words[0][-2:].isdigit():
            self.found.members.add(launch.words[0])
        self._program(name, [arguments.mask_program(image)], launch.words)

    def _assignments(self, words: list[str]) -> list[str]:
        for position, word in enumerate(words):
            assignment = _ASSIGNMENT.fullmatch(word) if "=" in word else None
            if assignment is None:
                return words[position:]
            name, value = assignment.groups()
            variables = self.stream.variables
            variables.plain[name] = expanded = variables.expand(value)
            if not value:
                variables.arrays.pop(name, None)
            self.stream.tokens += [name, arguments.reduce_value(name, value)]
            self.found.add(details.of_variable(name, expanded))
            self._note_floor(value)
        return []

    def _run(self, path: str, words: list[str], command: Command, depth: int) -> None:
        stream, name = self.stream, _basename(path)
        line = " ".join([name, *words])
        self._spend(2 + (line.count(" ") - len(words)) // 2)
        if not command.inert:
            self.found.commands.append(line)
        if name in ("cd", "pushd") and words:
            self._change_directory(words[-1])
        elif name in _SETUP:
            stream.tokens += [name, *map(arguments.mask_program, words)]
        elif name == "eval" and depth < _MAX_DEPTH:
            if not "".join(words[:1]).startswith("$("):  # that form loads an environment, as `conda shell.bash hook`
                self._script(" ".join(words), (), depth + 1)
        elif "$" in name or "`" in name or name in _TERMINALS:
            self._cannot_learn(_UNDECIDED)
            self.found.telling += arguments.reduce_arguments([path, *words]) if self._muted and command.array else []
        elif name in SHELLS:
            self._shell(name, words, command, depth)
        elif INTERPRETER.fullmatch(name):
            self._interpreter(name, words, command, depth)
        elif "/" not in path or not self._follow(path, words, depth):
            if not labels.is_program(path, words):
                self._doubt()
            source = [arguments.reduce_value("", command.input_file), arguments.mask_code(command.input_text)]
            self._program(name, [arguments.mask_program(path), *source], words)
            if command.input_file and not self._muted:
                self._note_arguments(name, [command.input_file], source)

    def _change_directory(self, word: str) -> None:
        stream, found = self.stream, self.found
        stream.cwd = posixpath.join(stream.cwd, stream.variables.expand(word))[-4096:]
        written, meant = arguments.mask_place(word), arguments.mask_place(stream.variables.resolve(word))
        stream.tokens.append(written)
        if meant != written:
            found.telling.append(meant)
        if meant[:1] in ("/", "~", "$"):
            found.places.update((written, meant))

    def _shell(self, shell: str, words: list[str], command: Command, depth: int) -> None:
        options = []
        while words and words[0][:1] in ("-", "+"):
            options.append(words[0])
            words = words[2 if words[0].endswith("o") else 1 :]
        inline = any("c" in option and not option.startswith("--") for option in options)
        if depth >= _MAX_DEPTH:
            self._cannot_learn("its scripts are nested too deeply to be read")
        elif inline and words:
            self._script(words[0], words[2:], depth + 1)
        elif path := "".join(words[:1]) or command.input_file:
            located = self._locate(path)
            if not labels.is_program(located, ()) or (words and labels.may_be_a_value(shell, options, words)):
                self._doubt(shell)
            if "$" in _basename(located):
                self._cannot_learn(_UNDECIDED)
            elif not self._follow(located, words[1:], depth):
                name = _basename(located if "$" in _basename(path) else path)
                self._program(name, [arguments.mask_program(located)], words[1:], signed_as=_basename(path))
        elif command.input_text:
            self._script(command.input_text, (), depth + 1)
        else:
            self._cannot_learn(SHELL)

    def _interpreter(self, name: str, words: list[str], command: Command, depth: int) -> None:
        if not self._muted and (launch := launchers.interpreted(name, words, self.stream.variables.resolve)):
            if not launchers.is_sure(name, launch):
                self._doubt(name)
            self._read_again(name, launch, command, depth)
        for position, word in enumerate(words):
            if word in _INLINE and position + 1 < len(words):
                code = words[position + 1]
                self._program(name, [name, arguments.mask_code(code)], words[position + 2 :], code=code)
                return
            if word[:1] != "-" and not word.isdigit() and word not in ("CMD", "BATCH", "ignore"):
                script = arguments.mask_program(self._locate(word))
                if "$" in _basename(script):
                    self._cannot_learn(_UNDECIDED)
                if not labels.is_program(script, ()) or labels.may_be_a_value(name, words[:position], words[position:]):
                    self._doubt(name)
                self.stream.programs.append(name)
                self.found.programs.append(name)
                self._program(_basename(script), [name, script], [*words[:position], *words[position + 1 :]])
                return
        source = arguments.mask_program(command.input_file) or arguments.mask_code(command.input_text)
        source = source or "".join(word for word in words if word.startswith("--file="))
        if not source:
            self._cannot_learn("an interpreter with no script can run anything")
        is_inline = command.input_text and not command.input_file
        self._program(name, [name, source], words, code=command.input_text if is_inline else f"'{_basename(source)}'")

    def _locate(self, word: str) -> str:
        """The path of a program or a script, with its variables filled in."""
        path = self.stream.variables.expand(word)
        name = _basename(path)
        if ("$" in name or "`" in name or "/dev/null" in path) and not self._muted:
            resolved = self.stream.variables.resolve(word)
            if resolved != path and "$" not in _basename(resolved.partition(" ")[0]):
                self.found.was_unlearnable = True
                return resolved
        return path

    def _cannot_learn(self, reason: str) -> None:
        if self._muted:
            self.found.was_unlearnable = True
        else:
            self.found.unlearnable = reason

    def _follow(self, path: str, words: Sequence[str], depth: int) -> bool:
        """A shell script is known by what it runs, not by its name."""
        is_data = self._muted and "." in _basename(path) and any(arguments.data_files([path]))
        text = self._read(path) if depth < _MAX_DEPTH and not is_data else None
        shebang = _SHEBANG.match(text or "")
        if not text or (shebang and shebang[1] not in SHELLS):
            self.found.starts_steps |= bool(text and launchers.names_step_launcher(text))
            return False
        self.stream.programs.append(_basename(path))
        self.found.programs.append(_basename(path))
        if not self._muted and not self.found.wrapper and labels.is_program(path, ()):
            self.found.wrapper = self._shown(_basename(path))
        if labels.is_other_language(text, _basename(path)):
            self._doubt()
        elif shebang:  # whatever led here, the commands of a shell script are programs
            self._instead = None
        if len(os.fsencode(text)) >= MAX_SCRIPT_BYTES:  # the hook has sent only its start
            self.found.directives.update(read_directives(text))
            raise TooCostly
        self._script(text, words, depth + 1)
        if engines.is_pilot(" ".join([_basename(path), *words[:1]])):  # many start from a script, as nextflow does
            self.found.unlearnable = PILOT
        return True

    def _read(self, path: str, *, further: bool = False) -> Optional[str]:
        path = posixpath.join(self.stream.cwd, self.stream.variables.expand(path))
        further = further or self.stream.forks > 0
        is_spent = self._further_files >= _MAX_FURTHER_FILES if further else self._files >= MAX_FILES
        if is_spent or "$" in path or path.startswith(("/bin/", "/usr/bin/", "/dev/", "/proc/")):
            return None
        self._further_files += further
        self._files += not further
        text = self._read_file(path)
        self.found.read_files |= bool(text)
        return text

    def _program(
        self, name: str, tokens: list[str], words: Sequence[str], *, code: str = "", signed_as: str = ""
    ) -> None:
        """`code` is what an interpreter runs, where that is no script with a name."""
        stream, found = self.stream, self.found
        line = " ".join(filter(None, [*tokens, *words]))
        self._spend(len(line) // CHARS_A_WORD)
        is_pilot, reduced = _read_program(line, tuple(words))
        if is_pilot:
            found.unlearnable = PILOT
        self._note_floor(line)
        stream.programs.append(signed_as or name)
        stream.tokens += ["\n", *tokens, *reduced]
        found.programs.append(name)
        if self._muted:
            return
        self._note_arguments(name, words, reduced)
        resolved = [stream.variables.resolve(word) for word in words] if name == "java" else []
        if main := families.java_program(resolved):
            if labels.java_may_mislead(resolved[: -len(main[1]) - 1]) or " " in resolved[-len(main[1]) - 1]:
                self._doubt(name)
            name, words = arguments.mask_program(main[0]), main[1]
            found.telling += [] if any(_basename(token) == name for token in reduced) else [name]
        found.labels.append(name)
        found.shown += filter(None, [self._shown(name)])
        found.members.add(families.of_code(name, code) if code else families.member(name, words))

    def _shown(self, name: str) -> str:
        """Return what stands in the label for a word that was read as a program's name, which may be nothing."""
        if self._instead is not None:
            return self._instead
        stem = name.partition("*")[0]  # a random part is masked, and an image has lost its version
        is_stray = f"\n{stem}" in self._stray_words
        return name if labels.is_program(name, ()) and not is_stray else ""

    def _note_arguments(self, program: str, words: Sequence[str], signed: Sequence[str]) -> None:
        if "$" in "".join(words):
            words = self.stream.variables.spell_out(words)
        told, inputs = _read_arguments(program, tuple(words), tuple(signed), self.stream.cwd)
        self.found.add(told)
        if len(self.found.inputs) < staging.MAX_INPUTS:
            self.found.inputs += inputs

    def _note_floor(self, text: str) -> bool:
        """Take in any heap size or the like that the text names, and return whether it does."""
        self._spend(len(text) // CHARS_A_WORD + text.count("-") // 4)
        if "-" not in text:
            return False
        try:
            floor = floors.floor_mib(self.stream.variables.resolve(text) if "$" in text else text)
        except floors.UnknownHeap:
            self.found.unlearnable = "its heap size is worked out after it starts"
            return False
        if floor:
            self.found.floor_mib = max(floor, self.found.floor_mib or 0)
        return bool(floor)


def _basename(path: str) -> str:
    return path.rpartition("/")[2]


def _words_in(parameters: Sequence[str]) -> int:
    return sum([1 + parameter.count(" ") + len(parameter) // CHARS_A_WORD for parameter in parameters])


def _paths(cwd: str, names: Iterable[str]) -> list[str]:
    """Those that a hook can be asked to measure."""
    inside = cwd if cwd[-1:] in ("", "/") else f"{cwd}/"
    paths = [name if name[:1] == "/" else inside + name for name in names]
    return [path for path in paths if "$" not in path and path.isprintable() and len(path) < 1024]


# What the jobs of a sweep have in common is read once: a wrapper script, and each command that does not vary.
_commands_of_file = functools.lru_cache(maxsize=64)(split_commands)


@functools.lru_cache(maxsize=256)
def _read_program(line: str, words: tuple[str, ...]) -> tuple[bool, list[str]]:
    return engines.is_pilot(line), arguments.reduce_arguments(words)


@functools.lru_cache(maxsize=256)
def _read_arguments(
    program: str, words: tuple[str, ...], signed: tuple[str, ...], cwd: str
) -> tuple[Details, list[str]]:
    """Their details, and the paths that may be inputs."""
    return details.of_arguments(program, words, frozenset(signed)), _paths(cwd, arguments.data_files(words[:256]))


def clear_caches() -> None:
    """Forget the texts that were seen, which may be long and must not fill the memory."""
    for cache in (_read_program, _read_arguments, floors.floor_mib, arguments.reduce_value, arguments.mask_program):
        cache.cache_clear()
    families.of_programs.cache_clear()
    details.clear_caches()

"""Walks a job's commands, through launchers and scripts, to the programs that do the work."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Optional

from esub.signature import arguments, choices, details, digests, engines, harmless, labels, launchers, staging
from esub.signature.details import Details
from esub.signature.directives import read_directives
from esub.signature.findings import Findings, Stream, read_program
from esub.signature.launchers import INTERPRETER, SHELLS, Launch
from esub.signature.shell import (
    CHARS_A_WORD,
    Command,
    TooCostly,
    basename,
    split_commands,
    with_whole_expansions,
    without_comments,
)
from esub.signature.wrappers import Wrapped, unwrap
from jobcore.hook_client import MAX_SCRIPT_BYTES

SHELL = "a shell can run anything"
_UNDECIDED = "what it runs is decided after it starts"
_MAX_DEPTH = 5  # of scripts within scripts, and of launchers within launchers
_MAX_REWRITES = 16  # how often a command's first word may be expanded or looked through
_TERMINALS = frozenset({"xterm", "konsole", "gnome-terminal", "tmux", "screen"})
_OPEN = _TERMINALS | SHELLS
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
_ENV_OPTIONS = re.compile(
    r"\A#! *\S*/env(?: +(?:-[iv]*S|--split-string=?|-[iv]|-u +\w+|\w+=\S*))+ *|\A#![ \t]{2,}|\A#!\t"
)
_NO_DIGITS = str.maketrans("", "", "0123456789")
_commands_of_file = functools.lru_cache(maxsize=64)(split_commands)  # the jobs of a sweep share a wrapper script


class Walk:
    """Reads commands into the signature's tokens, in `stream`, and all else that they show, in `found`."""

    def __init__(self, stream: Stream, found: Findings, instead: Optional[str] = None) -> None:
        self.stream, self.found, self._spend = stream, found, found.spend
        self._instead = instead  # what the label gets, if anything, while a word that seems a program may be none
        self._rewrites_left = _MAX_REWRITES

    def script(self, text: str, parameters: Sequence[str], depth: int) -> None:
        """Read a script that is called with these parameters. Raises TooCostly."""
        stream, found = self.stream, self.found
        found.scan(text, parameters)
        if not stream.in_workflow and (step := engines.workflow_step(text, found.job_name, stream.cwd)):
            self._step(step, text, depth)
            return
        language = self._language(text)
        if language and language not in SHELLS:
            self._spend(len(text) // CHARS_A_WORD)
            code = without_comments(text)
            self._program(language, [arguments.mask_code(code)], parameters, code=code)
            return
        head = self._parsed_part(text)
        if not found.as_released and (whole := with_whole_expansions(head)) != head:
            head, found.reads_more = whole, True
        if parameters:
            reduced = arguments.reduce_arguments(parameters)
            stream.tokens += reduced
            self._note_parameters(parameters, reduced, head)
        passed = dict(zip("123456789", parameters))
        passed["@"] = passed["*"] = " ".join(parameters)
        self._spend(len(head) // CHARS_A_WORD + head.count(";") // 2 + sum(map(head.count, "()|&")))
        found.stray_words += "\n".join(["", *labels.stray_words(head, parameters)])
        if labels.is_other_language(head):
            self._doubt()
        instead = self._instead
        for command in _commands_of_file(head) if depth else split_commands(head):
            stream.variables.plain.update(passed)
            if command.doubtful:
                self._doubt()
            self._command(command, depth)
            self._instead = instead

    def _language(self, text: str) -> Optional[str]:
        """Return the program that a script's first line names, or None if it names none."""
        if not text.startswith("#!"):
            return None
        if not self.found.as_released and (options := _ENV_OPTIONS.match(text)):
            text, self.found.reads_more = f"#!{text[options.end() : options.end() + 256]}", True
        shebang = _SHEBANG.match(text)
        return shebang[1] if shebang else None

    def _parsed_part(self, text: str) -> str:
        """Return as much of a script as may still be parsed. The rest becomes one token, without its digits."""
        stream = self.stream
        if len(text) > stream.chars_left:
            text = without_comments(text)
        head, rest = text[: stream.chars_left], text[stream.chars_left :]
        stream.chars_left -= len(head)
        if rest:
            stream.tokens.append(digests.digest(rest.translate(_NO_DIGITS)))
            self.found.members.add(stream.tokens[-1])
            if "-Xm" in rest:
                self.found.unlearnable = "it sets a heap size too far into a long script to be read"
        return head

    def _step(self, step: engines.Step, text: str, depth: int) -> None:
        """Read a workflow's task, which is known by its name and programs: its arguments follow the sample."""
        stream, read = self.stream, self.found.read
        stream.in_workflow = True
        self.found.lasting = False  # the engine's own wrapper names the engine
        cwd, script = stream.cwd, read(stream, step.script) if step.script else None
        if script:
            self.script(script, (), depth + 1)
        stream.tokens = [step.engine, step.scope, step.earlier_name or step.name, *sorted(set(stream.programs))]
        stream.programs.append(step.engine)
        staged = engines.inputs_of(step, text, script or "", lambda path: read(stream, path, further=True))
        self.found.note_step(step, cwd, staged)

    def _command(self, command: Command, depth: int) -> None:
        words, self._rewrites_left = command.words, _MAX_REWRITES
        if words[0] in _NOISE and words[0] != "function" and not command.array:
            self._spend(len(words))
            if words[0] in staging.NAMES:
                self.found.note_staging(self.stream, words, command.output)
            return
        runs_nothing = command.inert or command.defines or words[0] in _BUILT_IN or words[0] in self.found.functions
        if runs_nothing and self._read_as_values(words, command):
            self._wrong_turn(lambda walk: walk._words(words, command, depth))
        else:
            self._words(words, command, depth)

    def _words(self, words: list[str], command: Command, depth: int) -> None:
        """Read the assignments at the start of a command's words, and then the rest."""
        if not self._rewrites_left:
            self._run(words, command, depth)
            return
        self._rewrites_left -= 1
        self._spend(len(words))
        declares = bool(words) and words[0] in _DECLARE
        rest = self._assignments(words[1:] if declares else words)
        if not rest:
            return
        runs_nothing = declares or ("=" in rest[0] and _OTHER_ASSIGNMENT.match(rest[0]))
        if runs_nothing and self._read_as_values(rest, command):
            self._wrong_turn(lambda walk: walk._call(rest, command, depth))
        else:
            self._call(rest, command, depth)

    def _assignments(self, words: list[str]) -> list[str]:
        """Take in the leading assignments, and return the words after them."""
        variables = self.stream.variables
        for position, word in enumerate(words):
            assignment = _ASSIGNMENT.fullmatch(word) if "=" in word else None
            if assignment is None:
                return words[position:]
            name, value = assignment.groups()
            variables.plain[name] = expanded = variables.expand(value)
            if not value:
                variables.arrays.pop(name, None)
            self.stream.tokens += [name, arguments.reduce_value(name, value)]
            self.found.note_variable(name, expanded)
            self.found.note_floor(value, variables)
        return []

    def _read_as_values(self, words: list[str], command: Command) -> bool:
        """Take in the values among words that start no program. Return False if they may start one after all."""
        found, variables = self.found, self.stream.variables
        if words[0] in found.functions and found.passes_arguments_on:  # as in `retry solve`
            return False
        if command.defines:
            found.functions.add(words[0])
        elif command.array:
            variables.arrays.setdefault(command.array, []).extend([variables.resolve(word)[:512] for word in words])
            if not any(word[:1] == "-" for word in words):
                words = [f"{command.array}={word.rpartition(']=')[2]}" for word in words]
        elif command.inert:
            return True
        elif words[0] == "setenv" and len(words) == 3:
            words = [f"{words[1]}={words[2]}"]
        if not command.array and words[0] not in found.functions:
            for assignment in filter(None, map(_ASSIGNMENT.fullmatch, words)):
                variables.others[assignment[1]] = variables.resolve(assignment[2])
        found.add(details.of_arguments("", variables.spell_out(words), arguments.reduce_arguments(words)))
        return True

    def _call(self, words: list[str], command: Command, depth: int) -> None:
        """Read words of which the first is a variable, a launcher or a program."""
        first = words[0]
        if ("$" in first or "`" in first) and (expanded := self._locate(first)) != first:
            if labels.splits_a_path(first, expanded):
                self._doubt()
            self._words([*expanded.split(), *words[1:]], command, depth)
        elif (name := basename(first)) not in launchers.NAMES:
            self._run(words, command, depth)
        else:
            wrapped = unwrap(name, words[1:])
            if self._read_behind_launcher(name, words[1:], wrapped, command, depth):
                self._wrong_turn(lambda walk: walk._wrapped(words, wrapped, command, depth))
            else:
                self._wrapped(words, wrapped, command, depth)

    def _wrapped(self, words: list[str], wrapped: Optional[Wrapped], command: Command, depth: int) -> None:
        """Read the command that a wrapper starts, or the words themselves if they are no wrapper's."""
        if wrapped is None:
            self._run(words, command, depth)
            return
        kept, words = wrapped
        self.stream.tokens += map(arguments.mask_program, kept)
        if kept and (not words or words[0].startswith("-")):  # an image's own entry point
            words = [kept[-1].replace("/", ":"), *words]
        self._words(words, command, depth)

    def _read_behind_launcher(
        self, name: str, words: list[str], wrapped: Optional[Wrapped], command: Command, depth: int
    ) -> bool:
        """Read what a launcher starts, unless `wrapped` has that command. Return whether nothing is left to read."""
        if name == "command" and words[:1] in (["-v"], ["-V"]):
            return True
        launch = launchers.launched(name, words, self.stream.variables.resolve)
        if launch is None or not launchers.is_sure(name, launch):
            self._doubt(name)
        if launch is None:
            return False
        if launch.image:
            self.found.members.add(digests.image_name(self.stream.variables.resolve(launch.image)))
        is_other = launch.words and (wrapped is None or launch.words != wrapped.words)
        return bool(launch.is_entry_point or is_other) and self._read_launch(name, launch, command, depth)

    def _read_behind_interpreter(self, name: str, words: list[str], command: Command, depth: int) -> bool:
        """Read a script that an interpreter's option or module hides, and return whether there was one."""
        launch = launchers.interpreted(name, words, self.stream.variables.resolve)
        if launch is None:
            return False
        if not launchers.is_sure(name, launch):
            self._doubt(name)
        return self._read_launch(name, launch, command, depth)

    def _read_launch(self, launcher: str, launch: Launch, command: Command, depth: int) -> bool:
        """Read a launched command, with variables and a directory of its own. Return False if it lies too deep."""
        stream, found = self.stream, self.found
        if stream.launchers >= _MAX_DEPTH:
            found.unlearnable = "its launchers are nested too deeply to be read"
            return False
        own = details.of_arguments(launcher, stream.variables.spell_out(launch.options), ())
        found.add(Details(own.telling, [value for value in own.data if value.isdigit()]))
        child = type(self)(stream.child(), found, self._instead)
        if launch.is_entry_point:
            child._entry_point(launch)
        else:
            child._command(Command(launch.words, command.input_file, command.input_text), depth)
        found.telling += [arguments.mask_program(launch.image), *child.stream.tokens]
        return True

    def _entry_point(self, launch: Launch) -> None:
        """Read an image as a program. A first word that more words follow may be a subcommand, so it counts too."""
        image = self.stream.variables.resolve(launch.image)
        name = digests.image_name(image)
        if "$" in name:
            self._cannot_learn(_UNDECIDED)
        if len(launch.words) > 1 and launch.words[0].isalnum() and not launch.words[0][-2:].isdigit():
            self.found.members.add(launch.words[0])
        self._program(name, [arguments.mask_program(image)], launch.words)

    def _run(self, words: list[str], command: Command, depth: int) -> None:
        """Read a command from which assignments and launchers have been taken off."""
        if not words or words[0] in _NOISE:
            if words[:1] == ["function"] and 2 <= len(words) <= 3:  # any more words are the start of its body
                self.found.functions.add(words[1])
            return
        path, name, words = words[0], basename(words[0]), words[1:]
        line = " ".join([name, *words])
        self._spend(2 + (line.count(" ") - len(words)) // 2)
        if not command.inert:
            self.found.commands.append(line)
        if name in staging.NAMES:
            self.found.note_staging(self.stream, [name, *words], command.output)
        if name in ("cd", "pushd") and words:
            self._change_directory(words[-1])
        elif name in _SETUP:
            self.stream.tokens += [name, *map(arguments.mask_program, words)]
        elif name == "eval" and depth < _MAX_DEPTH:
            self._evaluate(" ".join(words), depth)
        elif not ("$" in name or "`" in name or name in _OPEN or INTERPRETER.fullmatch(name)):
            self._executable(path, words, command, depth)
        elif not harmless.is_harmless(name, words, command):
            self._open_program(path, words, command, depth)

    def _open_program(self, path: str, words: list[str], command: Command, depth: int) -> None:
        """Read a program that could run anything: a shell, an interpreter, or one that a variable names."""
        name = basename(path)
        if "$" in name or "`" in name or name in _TERMINALS:
            self._undecided([path, *words], command)
        elif name in SHELLS:
            self._shell(name, words, command, depth)
        elif self._read_behind_interpreter(name, words, command, depth):
            self._wrong_turn(lambda walk: walk._interpreter(name, words, command))
        else:
            self._interpreter(name, words, command)

    def _evaluate(self, text: str, depth: int) -> None:
        """Read what `eval` is given. A command's output may set up an environment, or be a line of a list of work."""
        if text.lstrip().startswith(("$(", "`")):
            self.found.note_source_of_commands(self.stream, text)
        else:
            self.script(text, (), depth + 1)

    def _change_directory(self, word: str) -> None:
        stream, found = self.stream, self.found
        stream.cwd = found.locate(stream, word)[-4096:]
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
            self.script(words[0], words[2:], depth + 1)
        elif path := "".join(words[:1]) or command.input_file:
            located = self._locate(path)
            if not labels.is_program(located, ()) or (words and labels.may_be_a_value(shell, options, words)):
                self._doubt(shell)
            if "$" in basename(located):
                self._cannot_learn(_UNDECIDED)
            elif not self._follow(located, words[1:], depth):
                name = basename(located if "$" in basename(path) else path)
                self._program(name, [arguments.mask_program(located)], words[1:], signed_as=basename(path))
        elif command.input_text:
            self.script(command.input_text, (), depth + 1)
        else:
            self._cannot_learn(SHELL)

    def _interpreter(self, name: str, words: list[str], command: Command) -> None:
        for position, word in enumerate(words):
            if word in _INLINE and position + 1 < len(words):
                code = words[position + 1]
                self._program(name, [name, arguments.mask_code(code)], words[position + 2 :], code=code)
                return
            if word[:1] != "-" and not word.isdigit() and word not in ("CMD", "BATCH", "ignore"):
                script = arguments.mask_program(self._locate(word))
                if "$" in basename(script):
                    self._cannot_learn(_UNDECIDED)
                if not labels.is_program(script, ()) or labels.may_be_a_value(name, words[:position], words[position:]):
                    self._doubt(name)
                self.stream.programs.append(name)
                self.found.programs.append(name)
                self._program(basename(script), [name, script], [*words[:position], *words[position + 1 :]])
                self._note_standard_input(command.input_file)
                return
        source = arguments.mask_program(command.input_file) or arguments.mask_code(command.input_text)
        source = source or "".join(word for word in words if word.startswith("--file="))
        if not source:
            self._cannot_learn("an interpreter with no script can run anything")
        is_inline = command.input_text and not command.input_file
        self._program(name, [name, source], words, code=command.input_text if is_inline else f"'{basename(source)}'")

    def _executable(self, path: str, words: list[str], command: Command, depth: int) -> None:
        self._note_standard_input(command.input_file)
        if "/" in path and self._follow(path, words, depth):
            return
        if not labels.is_program(path, words):
            self._doubt()
        source = [arguments.reduce_value("", command.input_file), arguments.mask_code(command.input_text)]
        self._program(basename(path), [arguments.mask_program(path), *source], words)
        if command.input_file:
            self._note_input_file(basename(path), command.input_file, source)

    def _follow(self, path: str, words: Sequence[str], depth: int) -> bool:
        """Read a file as a shell script, which is known by what it runs. Return False if it is none."""
        found, name = self.found, basename(path)
        text = found.read(self.stream, path) if depth < _MAX_DEPTH else None
        language = self._language(text or "")
        if not text or (language and language not in SHELLS):
            found.note_submitters(text or "")
            return False
        self.stream.programs.append(name)
        found.programs.append(name)
        self._note_wrapper(path)
        if labels.is_other_language(text, name):
            self._doubt()
        elif language:  # whatever led here, the commands of a shell script are programs
            self._instead = None
        if len(os.fsencode(text)) >= MAX_SCRIPT_BYTES:  # the hook has sent only its start
            found.directives.update(read_directives(text))
            raise TooCostly
        self.script(text, words, depth + 1)
        if engines.is_pilot(" ".join([name, *words[:1]])):  # many start from a script, as nextflow does
            found.note_pilot()
        return True

    def _program(
        self, name: str, tokens: list[str], words: Sequence[str], *, code: str = "", signed_as: str = ""
    ) -> None:
        """Add a program and its arguments to the signature. `code` is what an interpreter runs in place of a script."""
        stream, found = self.stream, self.found
        line = " ".join(filter(None, [*tokens, *words]))
        self._spend(len(line) // CHARS_A_WORD)
        is_pilot, reduced = read_program(line, tuple(words))
        if is_pilot:
            found.note_pilot()
        found.note_floor(line, stream.variables)
        stream.programs.append(signed_as or name)
        stream.tokens += ["\n", *tokens, *reduced]
        found.programs.append(name)
        self._note_program(name, words, reduced, code)

    def _note_program(self, name: str, words: Sequence[str], reduced: Sequence[str], code: str) -> None:
        """Put a program into the label and the family, and take in the details of its arguments."""
        found = self.found
        found.note_arguments(self.stream, name, words, reduced)
        found.note_consumer(name)
        resolved = [self.stream.variables.resolve(word) for word in words] if name == "java" else []
        if resolved and (main := digests.java_program(resolved)):
            main_name, words = main
            at = len(resolved) - len(words) - 1
            if labels.java_may_mislead(resolved[:at]) or " " in resolved[at]:
                self._doubt(name)
            name = arguments.mask_program(main_name)
            if not any(basename(token) == name for token in reduced):
                found.telling.append(name)
        found.labels.append(name)
        if shown := self._shown(name):
            found.shown.append(shown)
        found.members.add(digests.member_of_code(name, code) if code else digests.member(name, words))

    def _note_parameters(self, parameters: Sequence[str], reduced: Sequence[str], text: str) -> None:
        """Take in the details of a script's parameters. One that it names by number is judged where it is used."""
        if "shift" not in text:
            parameters = [
                "" if at <= 9 and word[:1] != "-" and (f"${at}" in text or f"${{{at}}}" in text) else word
                for at, word in enumerate(parameters, 1)
            ]
        if any(parameters):
            self.found.add(details.of_arguments("", self.stream.variables.spell_out(parameters), reduced))

    def _note_input_file(self, program: str, path: str, signed: Sequence[str]) -> None:
        self.found.note_arguments(self.stream, program, [path], signed)

    def _note_standard_input(self, path: str) -> None:
        """Take in a file that a command reads. One with no suffix is no directory here, and may hold commands."""
        path = path and self.stream.variables.resolve(path)
        if path and "(" not in path and not path.startswith("/dev/"):
            if "/" in path and "." not in basename(path) and choices.has_name(basename(path)):
                self.found.files.append(arguments.mask_place(path))
            elif name := details.file_name("", path):
                self.found.files.append(name)

    def _note_wrapper(self, path: str) -> None:
        if not self.found.wrapper and labels.is_program(path, ()):
            self.found.wrapper = self._shown(basename(path))

    def _locate(self, word: str) -> str:
        """Return the path of a program or a script, with its variables filled in."""
        path = self.stream.variables.expand(word)
        name = basename(path)
        if "$" in name or "`" in name or "/dev/null" in path:
            resolved = self.stream.variables.resolve(word)
            if resolved != path and "$" not in basename(resolved.partition(" ")[0]):
                self.found.was_unlearnable = True
                return resolved
        return path

    def _undecided(self, words: list[str], command: Command) -> None:
        """Take in a command whose program is not known until the job runs."""
        self._cannot_learn(_UNDECIDED)

    def _cannot_learn(self, reason: str) -> None:
        self.found.unlearnable = reason

    def _doubt(self, instead: str = "") -> None:
        """Keep the rest of this command out of the label, which gets `instead` in its place."""
        if self._instead is None:
            self._instead = instead

    def _shown(self, name: str) -> str:
        """Return what stands in the label for a word that was read as a program's name, which may be nothing."""
        if self._instead is not None:
            return self._instead
        stem = name.partition("*")[0]  # a random part is masked, and an image has lost its version
        is_stray = f"\n{stem}" in self.found.stray_words
        return name if labels.is_program(name, ()) and not is_stray else ""

    def _wrong_turn(self, step: Callable[[Walk], None]) -> None:
        """Leave out a step that would take the wrong word for the program. `StableWalk` adds its tokens."""

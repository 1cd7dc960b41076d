"""Tells whether a word that was read as a program is surely one.

A label is the only part of a job's command that is stored in clear. A word that is misread costs a signature nothing,
since that is hashed, but it may be an argument. So a label has only the words that pass these tests.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from esub.signature.arguments import is_code
from esub.signature.shell import basename

UNNAMED = "a script"
_PATH = re.compile(r"(?!-)(?:[^\s=]*/)?\.?\w[\w.+*-]*")
_CSH_WORDS = frozenset({"switch", "breaksw", "endsw", "goto", "onintr", "repeat"})
_OPERATOR = re.compile(r"[-+*/:=!]?=|[=!]~")
_ENDS_OF_TESTS = ("then", "]", "]]")
_SHELL_SUFFIXES = frozenset("sh bash ksh zsh csh tcsh slurm sbatch lsf bsub job".split())
_OTHER_LANGUAGE = re.compile(r"\W{0,200}#!(?!.*(?:\b|-S)(?:ba|da|k|z|c|tc)?sh\b)")
_MOVES_PARAMETERS = re.compile(r"\b(?:shift|function)\b|\bset +(?:--|[^-+\s])|\(\)")
# A line that a comment cuts off from its command, and the rest of a comment that LSF's ";" for a line break has split.
_AFTER_COMMENT = re.compile(r"(?m)^[^#\n]*#.*(?:\\\n[ \t]*(\S+)|((?:\n [^\s/]+(?: .*)?$)+))")
_PATH_WITH_SPACES = re.compile(r"/\S*(?: +\w[^\s/]*)+/")
_VARIABLE = re.compile(r"\$\{?[\w@*]+(?:\[[@*]\])?\}?")
# Options that are known to take no value, by program. The long ones mean the same to all that have them.
_LONG_FLAGS = frozenset(
    """-- --rm --nv --rocm --cleanenv --containall --contain --no-home --writable-tmpfs --exclusive --exact --overlap
    --unbuffered --label --pty --oversubscribe --allow-run-as-root --report-bindings --use-hwthread-cpus --verbose
    --quiet --no-capture-output --live-stream --login --norc --noprofile --vanilla --slave --no-save
    ++local""".split()
)
_SHORT_FLAGS = {
    **dict.fromkeys(("sh", "bash", "dash", "ksh", "zsh", "csh", "tcsh"), re.compile(r"[-+][befilnuvx]*[befilnuvxo]")),
    **dict.fromkeys(("python", "ipython", "pypy"), re.compile(r"-[BEIOSsu]*[BEIOSsum]")),
    **dict.fromkeys(("docker", "podman", "apptainer", "singularity"), re.compile(r"-[Cdeit]+")),
    **dict.fromkeys(("time", "env", "exec", "command", "taskset", "perl"), re.compile(r"-[cilpvw]")),
    "srun": re.compile(r"-[Kluv]+"),
    "stdbuf": re.compile(r"-[eio]\w+"),
}
_GLUED_NUMBER = re.compile(r"[-+][A-Za-z]?\d+")
_NO_SCRIPT_FOLLOWS = re.compile(r"-|-s|--args|-m.+")


def is_program(path: str, arguments: Sequence[str]) -> bool:
    """Return whether these words have the form of a command, and not that of a test, an assignment or prose."""
    if arguments and (_OPERATOR.fullmatch(arguments[0]) or arguments[-1] in _ENDS_OF_TESTS):
        return False
    return path not in _CSH_WORDS and bool(_PATH.fullmatch(path[-4096:]))


def is_other_language(text: str, name: str = "") -> bool:
    """Return whether a script that is read as shell, for want of a proper first line, shows that it is none."""
    suffix = name.rpartition(".")[2].lower() if "." in name else "sh"
    return bool(_OTHER_LANGUAGE.match(text)) or (suffix not in _SHELL_SUFFIXES and not text.startswith("#!"))


def stray_words(text: str, parameters: Sequence[str]) -> list[str]:
    """Return the words that a reading of this script may put where a program stands, though the shell would not.

    Among them are its parameters, if `$1` may mean another of them by the time that it is used.
    """
    words = " ".join(parameters).split() if parameters and _MOVES_PARAMETERS.search(text) else []
    if "\\\n" in text or "\n " in text:
        for cut_off, comment in _AFTER_COMMENT.findall(text):
            words += [line.split()[0] for line in (cut_off or comment).split("\n") if line.strip()]
    return list(map(basename, words))


def splits_a_path(word: str, value: str) -> bool:
    """Return whether the first word of what `word` expands to may be a part of a path, or not come from it at all."""
    if not value.strip():
        return True
    is_command_line = _VARIABLE.fullmatch(word) and not _PATH_WITH_SPACES.match(value)
    return " " in value and not is_command_line


def may_be_a_value(program: str, options: Sequence[str], words: Sequence[str], valued: Collection[str] = ()) -> bool:
    """Return whether the first of `words` may belong to one of the `options` of a launcher or an interpreter.

    That is so after an option that is not known, unless no other word could be the script.
    """
    if not options:
        return False
    kind = program.rstrip("0123456789.")
    if any(_NO_SCRIPT_FOLLOWS.fullmatch(option) for option in options if not _is_known(kind, option, valued)):
        return True
    if _is_known(kind, options[-1], valued):
        return False
    return not is_code(words[0]) or any(is_code(word) or word.startswith("./") for word in words[1:])


def java_may_mislead(options: Sequence[str]) -> bool:
    """Return whether the word after these options of `java` may be something else than its jar or its main class."""
    if options and options[-1] == "-jar":
        return False
    last = options[-1] if options else ""
    hides_main = any(option[:1] == "@" or "$" in option.rpartition("/")[2] for option in options if option[:1] != "-")
    return hides_main or (last.startswith("--") and "=" not in last and last != "--module")


def _is_known(kind: str, option: str, valued: Collection[str]) -> bool:
    if option[:1] not in ("-", "+") or "=" in option or option in _LONG_FLAGS or option in valued:
        return True
    return bool(_GLUED_NUMBER.fullmatch(option) or (kind in _SHORT_FLAGS and _SHORT_FLAGS[kind].fullmatch(option)))

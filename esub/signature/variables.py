"""Fills in a job's variables, as far as its text and its submission show their values."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Optional

from esub.signature.details import Role, role_of
from esub.signature.shell import CHARS_A_WORD

EXPORTS = "exports"
"""The entry of `Work.environment` that holds the list of `sbatch --export` or `bsub -env`."""

_MAX_EXPORTS = 64
_WISHES = ("JOBFIT_OPT_OUT", "JOBFIT_SIGNATURE", "JOBFIT_RERUN")
_EXPORT = re.compile(r"""(?:^|,) *([A-Za-z_]\w*)=(?:'([^']*)'|"([^"]*)"|([^,]*))""")
_PLAIN = re.compile(r"\$(?:\{(\w+|[@*])\}|([A-Za-z_]\w*|[\d@*]))")
_ANY = re.compile(r"\$(?:\{(\w+)(?:\[([@*]|\d{1,4})\]|:?[-=?][^${}]*)?\}|([A-Za-z_]\w*))")
_WHICH = re.compile(r"(?:\$\(|`) *(?:which|command -v|type -[pP]) +([\w.+-]+)(?: +2> */dev/null)? *[)`]")


def read_exports(listed: str) -> dict[str, str]:
    """Return the variables that a list such as `ALL,SIZE=10` sets, in the order of their names."""
    found = _EXPORT.findall(listed[:8192])[:_MAX_EXPORTS]
    return dict(sorted({name: "".join(value)[:512] for name, *value in found}.items()))


def with_listed_wishes(environment: Mapping[str, str]) -> Mapping[str, str]:
    """Return a submission's variables, with each of jobfit's own that its entry EXPORTS gives a value."""
    listed = environment.get(EXPORTS, "")
    if "JOBFIT_" not in listed:
        return environment
    return {**environment, **{name: value for name, value in read_exports(listed).items() if name in _WISHES}}


class Variables:
    """A shell's variables. Released signatures depend on the `plain` assignments alone, so the others are apart."""

    def __init__(self, spend: Callable[[int], None], exports: dict[str, str]) -> None:
        self._spend = spend
        self.plain: dict[str, str] = {}
        self.others = dict(exports)
        self.arrays: dict[str, list[str]] = {}

    def copy(self) -> Variables:
        """Return a copy for a command whose assignments do not outlast it."""
        self._spend((len(self.plain) + len(self.others)) // 16)
        copy = Variables(self._spend, self.others)
        copy.plain, copy.arrays = dict(self.plain), self.arrays
        return copy

    def expand(self, text: str) -> str:
        """Fill in `$NAME` and `${NAME}` from plain assignments."""
        if "$" not in text:
            return text
        self._spend(text.count("$") // 4)
        text = _PLAIN.sub(lambda match: self.plain.get(match[1] or match[2], match[0])[:512], text)[:4096]
        self._spend(len(text) // CHARS_A_WORD)
        return text

    def resolve(self, text: str) -> str:
        """Fill in all that is known: exported values too, arrays, `${NAME:-default}` and `$(which PROGRAM)`."""
        text = self.expand(text)
        if "$" in text and (self.others or self.arrays or "${" in text):
            self._spend(text.count("$") // 4)
            text = _ANY.sub(lambda match: (self._value(match[1] or match[3], match[2]) or match[0])[:512], text)[:4096]
        return _WHICH.sub(r"\1", text) if "$(" in text or "`" in text else text

    def spell_out(self, words: Sequence[str]) -> list[str]:
        """Return the arguments that a program gets. An operand such as `$SEED` becomes `SEED=1`, to keep its name."""
        spelled: list[str] = []
        for word in words:
            if "$" not in word:
                spelled.append(word)
                continue
            value, name = self.resolve(word), word.strip("${}")
            has_option = bool(spelled) and spelled[-1][:1] == "-" and role_of(spelled[-1]) is not Role.NONE
            if name.isidentifier() and not has_option and " " not in value and role_of(name) is not Role.NONE:
                value = f"{name}={value}"
            spelled += [value] if "$(" in value else value.split()
        self._spend(max(len(spelled) - len(words), 0) // 4)
        return spelled

    def _value(self, name: str, index: Optional[str]) -> Optional[str]:
        if index:
            array = self.arrays.get(name, [])
            return " ".join(array[int(index) : int(index) + 1] if index.isdigit() else array[:64])
        value = self.plain.get(name)
        return value if value and "$" not in value else self.others.get(name)

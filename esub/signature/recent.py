"""Identifies the jobs of a sweep without reading each one.

Two jobs whose texts differ only in some numbers, and which turn out to be of one kind, show that those numbers do
not matter. A later job that differs from them in the same places alone gets their identity, with its own numbers
put into the commands, the paths and the variant.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Optional, Union

from esub.request import Work
from esub.signature.details import size_class
from esub.signature.findings import HEAP_VARIABLES, MAX_PARSED_CHARS, ReadFile
from esub.signature.identify import COSTLY, Identity, identify, identify_with_data, variant_of
from esub.signature.shell import Effort
from esub.signature.variables import EXPORTS
from jobcore import codec

_MOST = 256
_READ_VARIABLES = frozenset({*HEAP_VARIABLES, EXPORTS})
_NUMBER = re.compile(r"([0-9]+)")
_ZEROS = bytes.maketrans(b"123456789", b"000000000")
Numbers = dict[tuple[str, str], int]  # what a number is in each of two jobs, and its place in a format


@dataclass(frozen=True)
class _Job:
    """A job that has been read."""

    text: str  # all that `identify` was given: the work, and then the files
    paths: tuple[str, ...]
    identity: Identity
    data: Sequence[str]

    def identity_of(self, work_text: str, read_file: ReadFile) -> Optional[Identity]:
        """Return the identity if this is the very same job, as when slurmctld asks after cli_filter, or else None."""
        same = self.text.startswith(work_text) and self.text == _joined(work_text, *map(read_file, self.paths))
        return self.identity if same else None


@dataclass(frozen=True)
class _Sweep:
    """A job's texts as formats, with a field for each number that varies."""

    first: _Job
    text: str
    paths: tuple[str, ...]
    commands: tuple[str, ...]
    inputs: tuple[str, ...]
    data: tuple[str, ...]
    size_classes: tuple[tuple[int, Optional[str]], ...]  # of each number that may be a size, which it must keep
    places: tuple[slice, ...]  # where each of those numbers first stands in a job's text
    constants: frozenset[str]

    def identity_of(self, work_text: str, read_file: ReadFile) -> Optional[Identity]:
        """Return the identity of a job of this sweep, or None for any other job."""
        numbers = [work_text[place] for place in self.places]
        text = work_text
        if self.paths:
            text = _joined(work_text, *[read_file(path.format(*numbers)) for path in self.paths])
            numbers = [text[place] for place in self.places]
        digits = "".join(numbers)
        if self.text.format(*numbers) != text or (digits and not (digits.isascii() and digits.isdigit())):
            return None
        # A word that equals the name of a file counts as a sample, so numbers must not become equal.
        if len(text) != len(self.first.text) or len(set(numbers) - self.constants) < len(numbers):
            return None
        if self.size_classes and any(size_class(numbers[number]) != kept for number, kept in self.size_classes):
            return None
        return codec.changed(
            self.first.identity,
            variant=variant_of([value.format(*numbers) for value in self.data]),
            commands=tuple([command.format(*numbers) for command in self.commands]),
            inputs=tuple([path.format(*numbers) for path in self.inputs]),
        )


class RecentIdentities:
    """Identifies jobs, and remembers the latest sweeps."""

    def __init__(self, most: int = _MOST) -> None:
        self._most = most
        self._sweeps: dict[tuple[Hashable, bytes], Union[_Job, _Sweep]] = {}

    def identify(self, work: Work, read_file: ReadFile, effort: Optional[Effort], owner: Hashable) -> Identity:
        """Return a job's identity, taken from an earlier job of the same `owner` where they are of one sweep."""
        variables = [f"{name}={value}" for name, value in work.environment if name in _READ_VARIABLES]
        text = _joined(work.text, work.cwd, work.name, work.container, *variables, "", *work.arguments)
        if work.text is None or len(text) > MAX_PARSED_CHARS:
            return identify(work, read_file, effort)
        key = owner, text.encode("utf-8", "surrogatepass").translate(_ZEROS)
        seen = self._sweeps.get(key)
        if seen and (identity := seen.identity_of(text, read_file)):
            return identity
        files: list[tuple[str, Optional[str]]] = []

        def read_and_note(path: str) -> Optional[str]:
            files.append((path, read_file(path)))
            return files[-1][1]

        identity, data = identify_with_data(work, read_and_note, effort)
        job = _Job(_joined(text, *[each for _, each in files]), tuple([path for path, _ in files]), identity, data)
        size = sum(map(len, (job.text, *identity.commands, *identity.inputs, *data)))
        if size <= 2 * MAX_PARSED_CHARS and identity.unlearnable != COSTLY:
            if len(self._sweeps) >= self._most:
                del self._sweeps[next(iter(self._sweeps))]
            first = seen.first if isinstance(seen, _Sweep) else seen
            sweep = _sweep_of(first, job, len(text)) if first else None
            self._sweeps[key] = sweep or job
        return identity


def _joined(*texts: Optional[str]) -> str:
    return "\0".join([text or "" for text in texts])


def _sweep_of(first: _Job, second: _Job, work_length: int) -> Optional[_Sweep]:
    """Return the sweep of two jobs of one kind, or None unless the numbers in their texts explain every difference."""
    one, other = first.identity, second.identity
    own = {"commands": (), "inputs": (), "variant": None}
    if codec.changed(one, **own) != codec.changed(other, **own):
        return None
    if one.floor_mib:  # a varying heap size may be hidden behind a larger one
        return None
    numbers: Numbers = {}
    places, constants, at = [], set(), 0
    for position, pair in enumerate(zip(_NUMBER.split(first.text), _NUMBER.split(second.text))):
        if position % 2 and pair[0] == pair[1]:
            constants.add(pair[0])
        elif position % 2 and pair not in numbers:
            numbers[pair] = len(numbers)
            places.append(slice(at, at + len(pair[0])))
        at += len(pair[0])
    in_work = {pair: number for pair, number in numbers.items() if places[number].stop <= work_length}
    # A number that equals another in the same job may have been masked for that reason alone.
    if any(len({pair[side] for pair in numbers} - constants) < len(numbers) for side in (0, 1)):
        return None
    try:
        return _Sweep(
            first=first,
            text=_formats([first.text], [second.text], numbers)[0],
            paths=_formats(first.paths, second.paths, in_work),
            commands=_formats(one.commands, other.commands, numbers),
            inputs=_formats(one.inputs, other.inputs, numbers),
            data=_formats(first.data, second.data, numbers),
            size_classes=tuple((at, size_class(pair[0])) for pair, at in numbers.items() if pair[0] in first.data),
            places=tuple(places),
            constants=frozenset(constants),
        )
    except KeyError:
        return None


def _formats(firsts: Sequence[str], seconds: Sequence[str], numbers: Numbers) -> tuple[str, ...]:
    """Return a format for each pair of texts. Raises KeyError where a pair differs by anything but `numbers`."""
    if list(map(len, firsts)) != list(map(len, seconds)):
        raise KeyError
    return tuple(
        "".join(
            one.replace("{", "{{").replace("}", "}}") if one == other else f"{{{numbers[one, other]}}}"
            for one, other in zip(_NUMBER.split(first), _NUMBER.split(second))
        )
        for first, second in zip(firsts, seconds)
    )

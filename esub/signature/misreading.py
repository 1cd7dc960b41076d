"""Keeps in a signature the tokens of the commands that release ab691ba misread.

That release took some words for programs that are none, such as the elements of an array or the value of a
launcher's option. Its signature is the digest of a stream's tokens, and today's is the digest of the same tokens and
further ones. Sites have history under both, so these tokens are needed for every job that has such a command.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from esub.signature import arguments
from esub.signature.shell import Command, basename
from esub.signature.walk import Walk


class StableWalk(Walk):
    """A walk whose signatures are the released ones."""

    def _wrong_turn(self, step: Callable[[Walk], None]) -> None:
        misreading = _Misreading(self.stream, self.found)
        misreading._rewrites_left = self._rewrites_left
        step(misreading)


class _Misreading(Walk):
    """A walk that takes the first word for the program, and adds nothing to the label, the family or the variant."""

    def _never(self, *_: object) -> bool:
        return False

    def _nothing(self, *_: object) -> None:
        pass

    _read_as_values = _read_behind_launcher = _read_behind_interpreter = _never  # type: ignore[assignment]
    _note_program = _note_parameters = _note_input_file = _note_wrapper = _nothing  # type: ignore[assignment]

    def _locate(self, word: str) -> str:
        return self.stream.variables.expand(word)

    def _follow(self, path: str, words: Sequence[str], depth: int) -> bool:
        is_data = "." in basename(path) and any(arguments.data_files([path]))
        return not is_data and super()._follow(path, words, depth)

    def _undecided(self, words: list[str], command: Command) -> None:
        super()._undecided(words, command)
        if command.array:
            self.found.telling += arguments.reduce_arguments(words)

    def _cannot_learn(self, reason: str) -> None:
        self.found.was_unlearnable = True

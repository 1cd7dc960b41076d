"""Tells what kind of job a submission is, from what a walk through its commands has found."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Optional

from esub.request import Work
from esub.signature import arguments, labels
from esub.signature.digests import digest, family_of_programs, portable_digest
from esub.signature.engines import MAX_INPUTS
from esub.signature.findings import PILOT, Findings, ReadFile, Stream, clear_caches
from esub.signature.shell import Command, Effort, TooCostly, basename
from esub.signature.variables import EXPORTS, Variables, read_exports
from esub.signature.walk import SHELL, Walk
from jobcore import codec

_MAX_MATCHED = 32
_REMEMBERED_WORDS = 1000
_VARIANT_CHARS = 12
COSTLY = "its script takes too much work to read"
OPEN_ENDED = (SHELL, PILOT, COSTLY)  # jobs that get no learned value even under a name of their own
_UNSHOWN = re.compile(r"[^\w ,.:+*-]", re.A)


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
    step: Optional[str] = None  # its Nextflow step, by which traces name it
    read_files: bool = False
    inputs: tuple[str, ...] = ()  # paths that may be its input; never stored
    input_mib: Optional[float] = None  # the size of the inputs, if the hook has measured them
    rerun: Optional[str] = None  # what its `#JOBFIT rerun` says
    family: Optional[str] = None  # a digest of its programs or its workflow step alone
    portable: Optional[str] = None  # a digest without its directory, which is the same for other users
    variant: Optional[str] = None  # a digest of the masked values that name its data, such as a sample or a block
    earlier: Optional[str] = None  # the digest that release ab691ba gave it, if that differs
    previous: Optional[str] = None  # and the one that release 3b821ff gave it
    in_workflow: bool = False  # an engine submits it
    full_label: Optional[str] = None  # with the words that may be no programs, where it has any; never stored
    lasting: bool = False  # it may wait for other jobs or for work, as a workflow's head or a worker does

    @property
    def former_digests(self) -> list[str]:
        """Return the other digests under which the job may have a history, the latest first."""
        return [each for each in (self.previous, self.earlier) if each]


_BLANK = Identity("", "")  # a copy is much quicker to make than a new one


def identify(work: Work, read_file: ReadFile, effort: Optional[Effort] = None) -> Identity:
    """Return a job's identity. A job that takes more than `effort` allows is known in part, and is not learned."""
    return identify_with_data(work, read_file, effort)[0]


def identify_with_data(work: Work, read_file: ReadFile, effort: Optional[Effort]) -> tuple[Identity, Sequence[str]]:
    """Return a job's identity, and the values of which its variant is the digest."""
    if work.text is None:
        return Identity(digest(), "unknown", unlearnable="the scheduler does not show its command"), ()
    effort, files = effort or Effort(), {}

    def read_and_note(path: str) -> Optional[str]:
        text = files[path] = read_file(path)
        return text

    stream, found = _walk(work, work.text, read_and_note, effort, as_released=False)
    identity = _identity(work, stream, found)
    if found.reads_more and not identity.unlearnable:
        again = Effort(effort.limit)
        released = _identity(work, *_walk(work, work.text, files.get, again, as_released=True))
        effort.spent += again.spent
        former = [None if released.unlearnable else each for each in (released.digest, released.earlier)]
        previous, earlier = [None if each == identity.digest else each for each in former]
        identity = codec.changed(identity, previous=previous, earlier=earlier)
    if effort.spent > _REMEMBERED_WORDS:
        clear_caches()
    return identity, found.data


def _walk(work: Work, text: str, read_file: ReadFile, effort: Effort, *, as_released: bool) -> tuple[Stream, Findings]:
    listed = dict(work.environment).get(EXPORTS)
    exports = read_exports(listed) if listed else {}
    stream = Stream(Variables(effort.spend, exports), work.cwd[:4096])
    found = Findings(work.name, exports, read_file, effort.spend, stream.cwd, as_released)
    try:
        StableWalk(stream, found).script(text, work.arguments, 0)
        found.note_environment(stream, work.environment)
        found.settle_files(stream.tokens)
    except TooCostly:
        stream.tokens = [COSTLY]
        found.forget_details()
        found.unlearnable, found.lasting = COSTLY, True
    return stream, found


def variant_of(data: Sequence[str]) -> Optional[str]:
    """Return the variant of a job whose data has these names."""
    return digest(*data)[:_VARIANT_CHARS] if data else None


def plain_label(text: str) -> str:
    """Return the text as it may be stored and shown: short, and of plain characters."""
    return _UNSHOWN.sub("?", text[:60])


def _labels(found: Findings) -> tuple[str, Optional[str]]:
    """Return the label of the sure programs, and the label of all that was read as one, if that differs."""
    full = plain_label(", ".join(dict.fromkeys(found.labels)))
    if found.shown == found.labels:
        return full, None
    label = plain_label(", ".join(dict.fromkeys(found.shown or [found.wrapper or labels.UNNAMED])))
    return label, full if full != label else None


def _identity(work: Work, stream: Stream, found: Findings) -> Identity:
    cwd, directives = work.cwd[:4096], found.directives
    place = [] if stream.in_workflow else [arguments.mask_place(cwd)]
    released = current = digest(*place, work.container, *stream.tokens)
    tokens = [found.renamed.get(token, token) for token in stream.tokens] if found.renamed else stream.tokens
    if found.telling or found.renamed:
        tokens = [*tokens, "\n\n", *found.telling]
        current = digest(*place, work.container, *tokens)
    earlier, previous = released if released != current and not found.was_unlearnable else None, None
    if found.files and not found.as_released:
        tokens, previous = [*tokens, "\n\n\n", *found.files], current
        current = digest(*place, work.container, *tokens)
    if found.places:
        tokens = [token for token in tokens if token not in found.places]
    unlearnable = found.unlearnable or (None if found.labels else "it runs no program of its own")
    label, full_label = _labels(found)
    return codec.changed(
        _BLANK,
        digest=current,
        label=label,
        full_label=full_label,
        programs=tuple(dict.fromkeys(found.programs))[:_MAX_MATCHED],
        commands=tuple(dict.fromkeys(found.commands))[:_MAX_MATCHED],
        floor_mib=found.floor_mib,
        unlearnable=unlearnable,
        opted_out="opt-out" in directives,
        own_name=directives.get("signature"),
        step=found.step,
        rerun=(directives["rerun"][:200] or "yes") if "rerun" in directives else None,
        read_files=found.read_files,
        inputs=tuple(dict.fromkeys(found.inputs))[:MAX_INPUTS],
        family=None if unlearnable else found.family or family_of_programs(work.container, *sorted(found.members)),
        portable=portable_digest([work.container, *tokens], cwd),
        variant=variant_of(found.data),
        earlier=earlier,
        previous=previous,
        in_workflow=stream.in_workflow,
        lasting=found.lasting,
    )


class StableWalk(Walk):
    """A walk that keeps in a signature the tokens of the commands that release ab691ba misread.

    That release took some words for programs that are none, such as the elements of an array or the value of a
    launcher's option. Its signature is the digest of a stream's tokens, and today's is the digest of the same tokens
    and further ones. Sites have history under both, so these tokens are needed for every job that has such a command.
    """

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
    _note_standard_input = _nothing  # type: ignore[assignment]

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

"""Finds out what a site's own esubs make of a submission. It imports only built-in modules, as the esub does.

Each esub is shown the request as the user typed it, and of two values for one option LSF takes the later. So the only
way to know what one writes that runs after jobfit's, or on Volclava before it, is to run it with files of our own.
"""

import _signal  # type: ignore[import-not-found]
import posix

from jobcore.hook_client import Fields, read_script

REHEARSAL = b"JOBFIT_REHEARSAL"  # tells an esub that LSF will not see this run of it
BEFORE, AFTER, UNSEEN = b"JOBFIT_ESUBS_BEFORE", b"JOBFIT_ESUBS_AFTER", b"JOBFIT_ESUB_UNSEEN"
_OWN = b"jobfit"
_FILES = (b"LSB_SUB_PARM_FILE", b"LSB_SUB_MODIFY_FILE", b"LSB_SUB_MODIFY_ENVFILE")
_SET_ASIDE = (b"LC_ALL", b"LD_LIBRARY_PATH", b"LD_PRELOAD")  # by the launcher, under names that start with JOBFIT_
_TERMINAL = 3
Command = list[bytes]


class Refused(Exception):
    """Another esub will reject the job, so there is nothing to decide."""


def consult(environment: Fields, parm: bytes, patience_s: float) -> Fields:
    """Find out what the esubs before and after jobfit's write to the modify file, under BEFORE and AFTER.

    UNSEEN names one that could not be run within `patience_s`. Raises Refused if one of them rejects the job.
    """
    written = read_script(environment.get(_FILES[1], b""))
    directory = environment.get(b"JOBFIT_ESUB", b"").rpartition(b"/")[0]
    try:
        present = set(posix.listdir(directory))
    except OSError:
        present = set()
    found = {BEFORE: written, AFTER: b""}
    if any(name != b"esub." + _OWN and name.partition(b".")[0] == b"esub" for name in present):
        before, after = _chain(environment, parm, present)
        if written or b"mesub" in present:  # IBM's esubs share one modify file
            before = []
        end = posix.times().elapsed + patience_s
        for field, (name, *arguments) in [(BEFORE, esub) for esub in before] + [(AFTER, esub) for esub in after]:
            try:
                found[field] += _rehearse([directory + b"/" + name, *arguments], environment, parm, end) + b"\n"
            except OSError:
                found[UNSEEN] = name
                break
    return {field: text for field, text in found.items() if text.strip()}


def _chain(environment: Fields, parm: bytes, present: set[bytes]) -> tuple[list[Command], list[Command]]:
    """Return the esubs that run before jobfit's and after it. The order is `esub`, the mandatory ones, then -a."""
    conf = environment.get(b"LSF_ENVDIR", b"/etc") + b"/lsf.conf"
    mandatory = environment.get(b"LSB_ESUB_METHOD") or _setting(read_script(conf), b"LSB_ESUB_METHOD")
    named = _methods(mandatory + b" " + _setting(parm, b"LSB_SUB_ADDITIONAL"))
    commands = [[b"esub." + name, *arguments] for name, *arguments in named]
    if b"mesub" not in present:  # as Volclava calls them
        commands = [[command[0], b"-r"] for command in commands]
    position = next((number for number, (name, *_) in enumerate(named) if name == _OWN), None)
    # Where jobfit's is not named, another esub calls it, and may write more afterwards.
    before, after = ([], commands) if position is None else ([[b"esub"], *commands[:position]], commands[position:])
    others = present - {b"esub." + _OWN}
    return [esub for esub in before if esub[0] in others], [esub for esub in after if esub[0] in others]


def _setting(text: bytes, name: bytes) -> bytes:
    """Return the last value of NAME=value or NAME="value"."""
    value = b""
    for left, _, right in (line.partition(b"=") for line in text.split(b"\n")):
        if left.strip() == name:
            right = right.strip()
            value = right[1:].partition(b'"')[0] if right.startswith(b'"') else right.partition(b"#")[0]
    return value


def _methods(text: bytes) -> list[Command]:
    """Split `a b(x, y)` into names with their arguments."""
    methods: list[Command] = []
    for piece in text.split(b")"):
        names, _, arguments = piece.partition(b"(")
        methods += [[name] for name in names.split()]
        if methods and arguments.strip():
            methods[-1] += [argument.strip() for argument in arguments.split(b",")]
    return methods


def _rehearse(command: Command, environment: Fields, parm: bytes, end: float) -> bytes:
    """Run an esub on scratch files and return what it wrote.

    Raises OSError if it cannot be run, or has not finished by `end`.
    """
    if not posix.access(command[0], posix.X_OK):
        return b""
    scratch = b"%b.%b" % (environment[_FILES[0]], posix.urandom(6).hex().encode())
    paths = {name: scratch + b"/" + name for name in _FILES}
    posix.mkdir(scratch, 0o700)
    try:
        with open(paths[_FILES[0]], "wb") as file:
            file.write(parm)
        status = _run(command, {**_as_given(environment), **paths, REHEARSAL: paths[_FILES[1]]}, end)
        if status < 0 or b"%d" % status == environment.get(b"LSB_SUB_ABORT_VALUE", b"97"):
            raise Refused
        return read_script(paths[_FILES[1]])
    finally:
        for name in posix.listdir(scratch):
            posix.unlink(scratch + b"/" + name)
        posix.rmdir(scratch)


def _as_given(environment: Fields) -> Fields:
    """Return the environment that LSF gives an esub."""
    given = {name: value for name, value in environment.items() if name not in (*_SET_ASIDE, b"JOBFIT_ESUB")}
    for name in _SET_ASIDE:
        if value := given.pop(b"JOBFIT_" + name, b""):
            given[name] = value
    return given


def _run(command: Command, environment: Fields, end: float) -> int:
    """Run an esub and return its exit code, or the negative of the signal that ended it.

    It gets no terminal, so it cannot ask or tell the user anything twice.
    """
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGCHLD])
    pid = posix.posix_spawn(
        b"/bin/sh",  # which also runs a script that has no #! line
        [b"sh", b"-c", b'exec "$@" %d>&-' % _TERMINAL, b"sh", *command],
        environment,
        setsid=True,
        setsigmask=mask,
        setsigdef=(_signal.SIGPIPE, _signal.SIGXFSZ),
    )
    try:
        while not (ended := posix.waitpid(pid, posix.WNOHANG))[0]:
            if not _signal.sigtimedwait([_signal.SIGCHLD], max(end - posix.times().elapsed, 0)):
                posix.killpg(pid, _signal.SIGKILL)
                raise TimeoutError
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    return posix.waitstatus_to_exitcode(ended[1])

"""The esub. It runs for every submission, so it imports only built-in modules until it has to decide alone.

`esub.jobfit` calls `main` and turns any exit but 0 and REJECTED into "let the job through".
"""

import _signal  # type: ignore[import-not-found]
import posix

from jobcore.hook_client import VARIABLES, Busy, Fields, ask, converse, count_fault, crowding, guess_needs, read_script

TYPE_CHECKING = False  # importing it from typing would double the start-up time
if TYPE_CHECKING:
    from collections.abc import Callable

REJECTED = 97
_TERMINAL = 3  # the launcher keeps the user's stderr here, and discards whatever else Python prints
OWN_VARIABLES = ("LSB_DEFAULTQUEUE", "LSB_DEFAULTPROJECT", "LSF_ENVDIR")
_MAX_PARM_BYTES = 768 << 10
_SERVICE_SHARE = 0.35  # of the deadline, for a sign of life from the service; the rest is for deciding alone
_PATIENCE_S = 60.0  # with a service that makes progress. LSF itself sets an esub no limit
_BJOBS_S, _MAX_BJOBS_BYTES = 10.0, 128 << 10
_PROGRESS_CPU_S, _MOST_CPU_S = 0.005, 10.0


def main(socket: str, deadline: str, faults: str, *offline: str) -> None:
    """Run the esub and exit. `offline` are the paths of the compiled policy, the site file and the policy."""
    # Left at its default, the alarm ends even a process that waits for a hung NFS server.
    _signal.signal(_signal.SIGALRM, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGALRM, _signal.SIGPROF])
    _set_alarm(float(deadline))
    _put_off_alarm_while_working(float(deadline) / 2)
    environment: dict[bytes, bytes] = posix.environ
    with open(environment[b"LSB_SUB_PARM_FILE"], "rb", 0) as file:
        parm = file.read(_MAX_PARM_BYTES)
        if len(parm) == _MAX_PARM_BYTES:  # only a command is so long. The parameters stand before and after it
            file.seek(-_MAX_PARM_BYTES // 2, 2)
            parm = parm[: _MAX_PARM_BYTES // 2] + file.readall()
    request = {b"op": b"lsf", b"parm": parm, b"cwd": posix.getcwdb(), b"reads_files": b"1", b"sizes_files": b"1"}
    request[b"shows_jobs"] = b"1"
    if posix.isatty(_TERMINAL):
        request[b"terminal"] = b"1"
    for name in map(str.encode, VARIABLES + OWN_VARIABLES):
        if name in environment:
            request[b"env." + name] = environment[name]
    if _has_neighbours(environment):
        from esub.lsf.neighbours import Refused, consult

        try:
            found = consult(environment, parm, float(deadline))
        except Refused:
            posix._exit(0)
        request.update({b"env." + name: text for name, text in found.items()})
        _set_alarm(float(deadline))
    command = parm.partition(b"LSB_SUB_COMMAND_LINE=")[2].partition(b'"\nLS')[0]
    request.update(guess_needs(command, request[b"cwd"]))
    try:
        reply = _converse(request, lambda fields: _ask_in_turn(socket, fields, float(deadline)), float(deadline))
    except OSError as error:
        count_fault(faults, "service-busy" if isinstance(error, Busy) else "service-down")
        from esub.lsf.offline import offline_service

        del request[b"sizes_files"]  # there are no learned values to use them on
        reply = _converse(request, offline_service(faults, *offline), float(deadline))
    _signal.setitimer(_signal.ITIMER_REAL, 0)
    posix._exit(_apply(reply, environment))


def _set_alarm(deadline_s: float) -> None:
    _signal.setitimer(_signal.ITIMER_REAL, deadline_s * crowding())


def _put_off_alarm_while_working(deadline_s: float) -> None:
    """Leave this process at least `deadline_s` whenever it has had CPU time, so the alarm ends only one that hangs.

    In a burst of submissions each esub gets little of the CPU, and that must not let its job past the policy.
    """

    def put_off(*_: object) -> None:
        left_s, times = _signal.getitimer(_signal.ITIMER_REAL)[0], posix.times()
        if left_s and left_s < deadline_s * crowding() and times.user + times.system < _MOST_CPU_S:
            _set_alarm(deadline_s)

    _signal.signal(_signal.SIGPROF, put_off)
    _signal.setitimer(_signal.ITIMER_PROF, _PROGRESS_CPU_S, _PROGRESS_CPU_S)


def _ask_in_turn(socket: str, request: Fields, deadline_s: float) -> Fields:
    """Ask the service with the alarm off, since waiting for a busy one is no fault. Then set it to the time left."""
    began = posix.times().elapsed
    _signal.setitimer(_signal.ITIMER_REAL, 0)
    try:
        return ask(socket, request, deadline_s * _SERVICE_SHARE, _PATIENCE_S)
    finally:
        _set_alarm(deadline_s - min(posix.times().elapsed - began, deadline_s * _SERVICE_SHARE))


def _has_neighbours(environment: Fields) -> bool:
    """Return whether the site may have other esubs. Most have none, and need not import the code for them."""
    try:
        present = posix.listdir(environment.get(b"JOBFIT_ESUB", b"").rpartition(b"/")[0])
    except OSError:
        present = []
    others = any(name != b"esub.jobfit" and name.partition(b".")[0] == b"esub" for name in present)
    return others or bool(read_script(environment.get(b"LSB_SUB_MODIFY_FILE", b"")))


def _converse(request: Fields, service: "Callable[[Fields], Fields]", deadline_s: float) -> Fields:
    reply = converse(request, service)
    if reply.get(b"show"):  # for a bmod. bjobs has a time limit of its own
        _set_alarm(deadline_s + _BJOBS_S)
        request[b"job"] = _show_job(reply[b"show"], posix.environ)
        _set_alarm(deadline_s)
        reply = converse(request, service)
    if reply.get(b"status") not in (b"ok", b"reject", b"pass"):
        raise OSError("no proper reply")
    return reply


def _show_job(job: bytes, environment: Fields) -> bytes:
    """Return what bjobs prints of a job, or nothing if it fails. bjobs runs with the user's own libraries."""
    from jobcore import commands

    own = {name: environment.get(b"JOBFIT_" + name, b"") for name in (b"LD_LIBRARY_PATH", b"LD_PRELOAD")}
    path = b":".join(filter(None, [environment.get(b"LSF_BINDIR"), environment.get(b"PATH")]))
    try:
        done = commands.run([b"bjobs", b"-UF", job], _BJOBS_S, env={**environment, **own, b"PATH": path})
    except OSError:
        return b""
    return bytes(done.stdout[:_MAX_BJOBS_BYTES]).replace(b"\0", b"")


def _apply(reply: Fields, environment: Fields) -> int:
    rejected = reply[b"status"] == b"reject"
    if reply.get(b"notice"):
        posix.write(_TERMINAL, reply[b"notice"] + b"\n")
    if rejected:
        return REJECTED
    if reply[b"status"] == b"pass" and environment.get(b"JOBFIT_TAG"):
        reply[b"environment"] = b'JOBFIT_TAG=""\n'
    # LSF applies whatever was written, so each file gets one write, and a failed one is taken back.
    for field, variable in ((b"environment", b"LSB_SUB_MODIFY_ENVFILE"), (b"modify", b"LSB_SUB_MODIFY_FILE")):
        if text := reply.get(field):
            descriptor = posix.open(environment[variable], posix.O_WRONLY | posix.O_CREAT | posix.O_APPEND, 0o600)
            size = posix.fstat(descriptor).st_size
            if posix.write(descriptor, text) != len(text):
                posix.ftruncate(descriptor, size)
                raise OSError("the disk is full")
    return 0

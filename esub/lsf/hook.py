"""The esub. It runs for every submission, so it imports only built-in modules until it has to decide alone.

`esub.jobfit` calls `main` and turns any exit but 0 and REJECTED into "let the job through".
"""

import _signal  # type: ignore[import-not-found]
import posix

from esub.lsf.neighbours import Refused, consult
from jobcache.hook_client import Fields, ask, count_fault, read_script, total_size

TYPE_CHECKING = False  # importing it from typing would double the start-up time
if TYPE_CHECKING:
    from collections.abc import Callable

REJECTED = 97
_TERMINAL = 3  # the launcher keeps the user's stderr here, and discards whatever else Python prints
_FORWARDED = (
    *(b"JOBFIT_TAG", b"JOBFIT_OPT_OUT", b"JOBFIT_SIGNATURE", b"LSB_DEFAULTQUEUE", b"LSB_DEFAULTPROJECT"),
    *(b"JAVA_TOOL_OPTIONS", b"_JAVA_OPTIONS", b"JAVA_OPTS", b"NODE_OPTIONS", b"JOBFIT_PROBE", b"JOBFIT_RERUN"),
)
_MAX_PARM_BYTES = 768 << 10
_SERVICE_SHARE = 0.35  # of the deadline; the rest is for deciding alone


def main(socket: str, deadline: str, faults: str, *offline: str) -> None:
    # Left at its default, the alarm ends even a process that waits for a hung NFS server.
    _signal.signal(_signal.SIGALRM, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGALRM])
    _signal.setitimer(_signal.ITIMER_REAL, float(deadline))
    environment: dict[bytes, bytes] = posix.environ
    with open(environment[b"LSB_SUB_PARM_FILE"], "rb", 0) as file:
        parm = file.read(_MAX_PARM_BYTES + 1)
    if len(parm) > _MAX_PARM_BYTES:
        raise ValueError("the submission is too large")
    request = {b"op": b"lsf", b"parm": parm, b"cwd": posix.getcwdb(), b"reads_files": b"1", b"sizes_files": b"1"}
    if posix.isatty(_TERMINAL):
        request[b"terminal"] = b"1"
    for name in _FORWARDED:
        if name in environment:
            request[b"env." + name] = environment[name]
    try:
        found = consult(environment, parm, float(deadline))
    except Refused:
        posix._exit(0)
    request.update({b"env." + name: text for name, text in found.items()})
    _signal.setitimer(_signal.ITIMER_REAL, float(deadline))
    try:
        reply = _converse(request, lambda fields: ask(socket, fields, float(deadline) * _SERVICE_SHARE))
    except OSError:
        count_fault(faults, "service-down")
        from esub.lsf.offline import offline_service

        del request[b"sizes_files"]  # there are no learned values to use them on
        reply = _converse(request, offline_service(faults, *offline))
    _signal.setitimer(_signal.ITIMER_REAL, 0)
    posix._exit(_apply(reply, environment))


def _converse(request: Fields, service: "Callable[[Fields], Fields]") -> Fields:
    for _ in range(8):
        reply = service(request)
        if reply.get(b"status") in (b"ok", b"reject", b"pass"):
            return reply
        if reply.get(b"status") != b"need":
            break
        if b"path" in reply:
            request[b"file." + reply[b"path"]] = read_script(reply[b"path"])
        else:
            request[b"input_bytes"] = b"%d" % total_size(reply.get(b"sizes", b""))
    raise OSError("no proper reply")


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

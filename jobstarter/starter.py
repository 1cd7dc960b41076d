"""Registers a job with the sidecar. It runs for every job, so it imports only built-in modules.

This process is a child of the job's shell and never its parent: the shell execs the job afterwards. So the job
keeps its signal dispositions, limits and pid, and nothing that goes wrong here can reach it.
"""

import _signal  # type: ignore[import-not-found]
import posix

from jobcore.hook_client import Fields, ask, count_fault

_FORWARDED = (
    b"JOBFIT_TAG LSB_JOBID LSB_JOBINDEX LSB_MCPU_HOSTS LS_JOBPID SLURM_JOB_ID SLURM_RESTART_COUNT SLURM_STEP_ID "
    b"SLURM_ARRAY_JOB_ID SLURM_ARRAY_TASK_ID SLURM_JOB_NUM_NODES SLURM_CPUS_ON_NODE SLURM_MEM_PER_NODE "
    b"SLURM_MEM_PER_CPU SLURM_GPUS_ON_NODE SLURMD_NODENAME JOBFIT_STEP LSB_AFFINITY_HOSTFILE "
    b"SLURM_JOB_ACCOUNT LSB_PROJECT_NAME JOBFIT_ARRAY CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES "
    b"SLURM_JOB_START_TIME SLURM_JOB_END_TIME"
)
NOT_RAISED = 3  # the exit status for a lowered job that must not start, since nothing protects it
_PATIENCE_S = 60.0  # with services that do not answer, where a job or its neighbours are lowered
_SET_BY_LAUNCHER = (b"LD_LIBRARY_PATH", b"LD_PRELOAD", b"LC_ALL")


def main(socket: str, deadline: str, faults: str, operation: str, scheduler: str, pid: str, *sidecar: str) -> None:
    """Report a job to the sidecar. `operation` is exec, start or end. `sidecar` launches one where none runs."""
    _signal.signal(_signal.SIGALRM, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGALRM])
    _signal.setitimer(_signal.ITIMER_REAL, float(deadline) + 0.5)
    environment: Fields = posix.environ
    if operation == "exec":
        posix.write(1, _repairs(pid, environment))
    request = {b"op": b"end" if operation == "end" else b"start", b"pid": pid.encode(), b"as": scheduler.encode()}
    for name in (*_FORWARDED.split(), scheduler.upper().encode() + b"_JOB_ID"):
        if name in environment:
            request[b"env." + name] = environment[name]
    if operation == "end":
        _register(socket, request, float(deadline), ())
        posix._exit(0)
    is_lowered = bool(environment.get(b"JOBFIT_LOWERED"))
    reply = _wait_for_admission(socket, request, float(deadline), sidecar, is_lowered)
    if reply.get(b"status") != b"ok":
        count_fault(faults, "unmeasured")
    if is_lowered and not _is_admitted(reply):
        count_fault(faults, "not-raised")
        posix._exit(NOT_RAISED)
    posix._exit(0)


def _wait_for_admission(
    socket: str, request: Fields, deadline_s: float, sidecar: tuple[str, ...], is_lowered: bool
) -> Fields:
    """Ask the sidecar, or else its stand-in, for as long as it says to wait. Returns the last reply, or no fields."""
    directory, heard = socket.rpartition("/")[0], posix.times().elapsed
    while True:
        _signal.setitimer(_signal.ITIMER_REAL, deadline_s + 0.5)
        reply = _register(socket, request, deadline_s, sidecar)
        if not reply and posix.access(directory + "/limits.sock", posix.F_OK):
            _signal.setitimer(_signal.ITIMER_REAL, 2 * deadline_s + 0.5)
            _register(directory + "/limits.sock", {b"op": b"stand-in"}, deadline_s, ())
            reply = _register(directory + "/stand-in.sock", request, deadline_s, ())
        if reply.get(b"status") == b"wait":
            heard = posix.times().elapsed
            continue
        must_ask_again = is_lowered or (not reply and posix.access(directory + "/lending", posix.F_OK))
        if _is_admitted(reply) or not must_ask_again or posix.times().elapsed > heard + _PATIENCE_S:
            return reply
        _signal.setitimer(_signal.ITIMER_REAL, 0)
        _signal.sigtimedwait([], 1.0)


def _register(socket: str, request: Fields, deadline_s: float, sidecar: tuple[str, ...]) -> Fields:
    """Ask the sidecar, and return its reply or no fields. If it dies meanwhile, ask its successor once."""
    end = posix.times().elapsed + deadline_s
    for _ in range(2):
        try:
            try:
                return ask(socket, request, max(end - posix.times().elapsed, 0.01))
            except (FileNotFoundError, ConnectionRefusedError):
                if not sidecar:
                    return {}
                from jobstarter.launch import launch_and_ask

                return launch_and_ask(sidecar, socket, request, deadline_s)
        except PermissionError:
            break
        except OSError:
            if posix.times().elapsed > end - 0.1:
                break
    return {}


def _is_admitted(reply: Fields) -> bool:
    return reply.get(b"status") == b"ok" and b"limits" not in reply


def _repairs(pid: str, inherited: Fields) -> bytes:
    """Return shell text that undoes the shell's changes to the environment. The job's command is to follow it.

    dash drops names such as BASH_FUNC_module%%, and shells add or reset PWD, SHLVL, IFS and others.
    """
    with open(f"/proc/{pid}/environ", "rb", 0) as file:
        entries = [entry.partition(b"=") for entry in file.readall().split(b"\0")]
    original = {name: value for name, equals, value in reversed(entries) if name and equals}
    words = [b"-u" + name for name in inherited if name not in original and name not in _SET_BY_LAUNCHER]
    for name, value in original.items():
        # bash sets _ and SHLVL in one way for this child and in another for the job.
        changed = inherited.get(name) != value or (name == b"SHLVL" and inherited.get(b"_") != original.get(b"_"))
        if changed and name not in _SET_BY_LAUNCHER:
            words.append(name + b"=" + value)
    quoted = b" ".join([b"'" + word.replace(b"'", b"'\\''") + b"'" for word in words])
    # The commonest repairs need no env(1), whose reads would count as the job's.
    if words == [b"-uPWD"]:
        return b"unset PWD; exec"
    if len(words) == 1 and words[0].startswith(b"PWD="):
        return b"export " + quoted + b"; exec"
    return b"exec /usr/bin/env " + quoted if words else b""

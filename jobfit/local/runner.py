"""Decides on one job, runs it on this machine through the real starter and a sidecar, and waits for its run."""

from __future__ import annotations

import contextlib
import os
import resource
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Optional

from esub.scheduler.messages import Submission
from esub.settings import Settings, load_compiled, save_compiled
from jobcore import codec
from jobcore.errors import InputError, JobfitError
from jobcore.records import Ending, Run
from jobcore.service import wire
from jobcore.units import KIB
from jobfit.admin import hook_templates
from jobfit.client.hook_emulation import Result, submit
from jobfit.client.service_client import decision_transport
from jobfit.context import Context
from jobfit.output import views
from jobstarter.kernel import procfs
from jobstarter.sidecar.service import Sidecar

_FORWARDED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = {signal.SIGCHLD, *_FORWARDED}


def original_environment() -> dict[str, str]:
    """Return the environment as this process got it, without the LC_CTYPE that Python may have added."""
    entries = (os.fsdecode(entry).partition("=") for entry in procfs.read("/proc/self/environ").split(b"\0"))
    environment = {name: value for name, equals, value in entries if name and equals}
    return environment or dict(os.environ)


@contextlib.contextmanager
def sidecar_socket(context: Context) -> Iterator[Path]:
    """Yield the socket of the node's sidecar, or else of a sidecar started in this process.

    A sidecar in this process makes a cgroup only if site.yaml names a parent for it.
    """
    places, cgroup = context.places, context.site.node.cgroup
    if wire.answers(places.sidecar_socket):
        yield places.sidecar_socket
    else:
        with own_sidecar(context, cgroup if cgroup.startswith("/") else None) as socket:
            yield socket


@contextlib.contextmanager
def own_sidecar(context: Context, cgroup_parent: Optional[str], *, reports: bool = False) -> Iterator[Path]:
    """Run a sidecar in a thread, and yield its socket. With `reports`, it also reports the node's state."""
    places = context.places
    home = Path(tempfile.mkdtemp(prefix="run-", dir=places.private))
    try:
        socket = home / "sidecar.sock"
        sidecar = Sidecar(context.site, places, socket, home, cgroup_parent, shared=False)
        if reports and places.shared.parent == places.state:  # on its own, this machine is the cluster
            sidecar.report_state()
        thread = threading.Thread(target=sidecar.serve, daemon=True)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)  # only the main thread waits for these signals
        thread.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            yield socket
        finally:
            sidecar.stop()
            thread.join()
    finally:
        shutil.rmtree(home, ignore_errors=True)


def new_job_id() -> str:
    return f"local-{time.time_ns() // 1000 % 10**9}"


def run_job(
    context: Context, argv: Sequence[str], environment: Mapping[str, str], socket: Optional[Path]
) -> tuple[int, Optional[Run]]:
    """Run the job, and return its exit status as a shell would give it, and its run.

    With no `socket`, the job is not measured and has no run.
    """
    launcher = 'exec "$@"'
    if socket:
        launcher = hook_templates.render(
            "jobstarter", context, scheduler=new_job_id(), sidecar_socket=socket, sidecar_command=[]
        )
        argv = ["--", *argv]
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    try:
        pid = _spawn(["sh", "-c", launcher, "jobfit", *argv], environment, mask)
        status = _wait(pid)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    run = end_job(socket, pid, status) if socket else None
    if run and run.ending is Ending.CEILING and not status:  # the job trapped the signal and exited with 0
        status = signal.SIGTERM
    return (128 + (status & 0x7F) if status & 0x7F else status >> 8), run


def _spawn(argv: Sequence[str], environment: Mapping[str, str], mask: Iterable[int]) -> int:
    """Fork and run /bin/sh. This avoids posix_spawn, after which glibc leaves signals 32 and 33 ignored."""
    pid = os.fork()
    if pid == 0:
        try:
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
                signal.signal(number, signal.SIG_DFL)
            if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.execve("/bin/sh", list(argv), environment)
        finally:
            os._exit(127)
    return pid


def _wait(pid: int) -> int:
    """Return the wait status, and leave the process a zombie so that the sidecar can still read its counters."""
    while (ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | os.WNOHANG)) is None:
        received = signal.sigwaitinfo(_AWAITED)
        if received.si_signo in _FORWARDED and received.si_pid:  # a terminal's signals have reached the job already
            os.kill(pid, received.si_signo)
    while signal.sigtimedwait(_FORWARDED, 0):
        pass
    return wait_status(ended)


def wait_status(ended: os.waitid_result) -> int:
    """Convert the result of `waitid` to a status as `waitpid` gives it."""
    return ended.si_status << 8 if ended.si_code == os.CLD_EXITED else ended.si_status


def end_job(socket: Path, pid: int, status: int) -> Optional[Run]:
    """Reap the job's process, tell the sidecar, and return the run, or None if the sidecar gives none.

    The sidecar reads the zombie's counters first. Only reaping it gives its high-water mark.
    """
    with contextlib.suppress(OSError):
        wire.call(socket, {"op": "exited", "pid": str(pid)}, 30)
    high_water = os.wait4(pid, 0)[2].ru_maxrss * KIB
    # The mark survives exec, so up to this process's own size it may be ours and not the job's.
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KIB
    if high_water <= own:
        high_water = 0
    message = {"op": "end", "pid": str(pid), "status": str(status), "high_water": str(high_water)}
    with contextlib.suppress(OSError, KeyError):
        return codec.loads(Run, wire.call(socket, message, None)["run"])
    return None


def decide(context: Context, submission: Submission) -> Result:
    """Return the decision on a job. After any fault, warn and return a result that leaves the job unchanged."""
    try:
        return submit(submission, decision_transport(context, _settings(context), views.warn), dry=False)
    except Exception as error:  # noqa: BLE001 - a fault of ours must not cost the job
        views.warn(f"{error}; the job runs unchanged")
        return Result(passed=str(error))


def _settings(context: Context) -> Settings:
    """Return the settings, or the last good settings of `jobfit run` if the policy is broken.

    They are saved apart from the installed hooks' copy, which trying out a policy must not replace.
    """
    path = context.places.private / "run-compiled.json"
    last_good = load_compiled(path)
    try:
        settings = context.settings
    except InputError as error:
        if last_good is None or str(context.sources.policy) not in (name for name, _, _ in last_good.stamps):
            raise
        views.warn(f"{error}; using the last good policy")
        return last_good
    if settings != last_good and context.owns_state:
        with contextlib.suppress(OSError):
            context.places.prepare()
            with context.places.as_account():
                save_compiled(path, settings)
    return settings


def run_submission(
    context: Context, submission: Submission, environment: dict[str, str], *, measured: bool
) -> tuple[int, Optional[Run]]:
    """Run the submitted command or script, collect its run, and return its exit status and the run."""
    with contextlib.ExitStack() as stack:
        socket = None
        if measured:
            try:
                socket = stack.enter_context(sidecar_socket(context))
            except (OSError, JobfitError) as error:
                views.warn(f"{error}; the job runs unmeasured")
        argv = stack.enter_context(_command(submission, context.places.private if socket else None))
        if submission.directory:
            os.chdir(submission.directory)
        status, run = run_job(context, argv, environment, socket)
    if run and context.owns_state:
        with contextlib.suppress(OSError, JobfitError):  # the run waits in the spool, and the next command says why
            context.collect()
    return status, run


@contextlib.contextmanager
def _command(submission: Submission, directory: Optional[Path]) -> Iterator[list[str]]:
    """Yield the job's argv.

    A script runs from a copy, as under a scheduler, and through its interpreter, since the copy may be on a noexec
    filesystem.
    """
    if submission.script is None:
        yield list(submission.argv)
        return
    first_line = submission.script.partition("\n")[0]
    interpreter = first_line[2:].strip().split(None, 1) if first_line.startswith("#!") else []
    writable = directory if directory and os.access(directory, os.W_OK) else None
    with tempfile.NamedTemporaryFile(prefix="job-", dir=writable) as file:
        file.write(os.fsencode(submission.script))
        file.flush()
        yield [*(interpreter or ["/bin/sh"]), file.name, *submission.argv]

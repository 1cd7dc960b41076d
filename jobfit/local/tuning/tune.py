"""Runs a job set for `tune` under its locks, and sums up the result."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock, Timeout

from jobcore import masking
from jobcore.errors import InputError, JobfitError
from jobfit.local.tuning.backends import Backend
from jobfit.local.tuning.dispatch import Dispatcher
from jobfit.local.tuning.jobset import LOST, JobSet
from jobfit.local.tuning.session import Method, Session
from jobfit.output import views
from jobfit.output.views import Json

_MAX_FAILURES_SHOWN = 20


def _lock(name: str) -> FileLock:
    """Return a lock on this machine's own disk. Between machines, each job's claim file keeps it to one run."""
    directory = os.environ.get("XDG_RUNTIME_DIR", "")
    writable = directory if os.access(directory, os.W_OK) else tempfile.gettempdir()
    return FileLock(Path(writable, f"jobfit-{os.getuid()}-{name}.lock"), timeout=0)


@contextlib.contextmanager
def only_tune_of(home: Path) -> Iterator[None]:
    """Lock a set's directory, or raise if another `tune` is running the set."""
    try:
        home.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{home}: {error.strerror}; choose another directory with --workdir") from None
    try:
        with _lock(f"{home.stat().st_dev}-{home.stat().st_ino}"):
            yield
    except Timeout:
        raise JobfitError(f"another `jobfit tune` is running the set in {home}; wait for it, or stop it") from None


def run(jobset: JobSet, backend: Backend, method: Method) -> Json:
    """Choose the set's reservation, run all its jobs, and return the summary."""
    with views.progress(len(jobset.jobs), "job") as (advance, say):
        session = Session(jobset, backend, method, say)
        start, spent_s = time.monotonic(), jobset.state.spent_s
        try:
            dispatcher = Dispatcher(jobset, backend, advance)
            if jobset.resumed:
                say(f"carrying on in {jobset.directory}, with {len(dispatcher.waiting)} jobs still to start")
            lock = _lock(session.signature)
            try:
                lock.acquire()
            except Timeout:
                say("waiting for the result of another search for this kind of job")
                lock.acquire(timeout=-1)
            try:
                session.choose(dispatcher)
            finally:
                lock.release()
            if dispatcher.waiting:
                say(f"the other {len(dispatcher.waiting)} jobs run at {views.size(jobset.state.chosen_mib)}")
            session.finish(dispatcher)
            jobset.update(finished=True)
        finally:
            jobset.update(spent_s=round(spent_s + time.monotonic() - start, 3))
    return _summary(jobset, backend, method, session, dispatcher)


def _summary(jobset: JobSet, backend: Backend, method: Method, session: Session, dispatcher: Dispatcher) -> Json:
    state, node, search = jobset.state, backend.node, session.search()
    parallelism = node.parallelism(state.chosen_mib or 0)
    saving = None
    if search and (times_s := session.job_times_s(parallelism)):
        before_s, after_s = times_s[0] / search.fitting, times_s[1] / parallelism
        asked_s = times_s[0] / node.parallelism(backend.ask.memory_mib)
        saving = {
            "share": round(1 - after_s / before_s, 4),
            "node_hours": round(1000 * (before_s - after_s) / 3600, 4),
            "money": node.price(1000 * (before_s - after_s)),
            "node_hours_of_not_over_asking": round(1000 * max(asked_s - before_s, 0) / 3600, 4),
        }
    return {
        "r_opt_mib": state.chosen_mib,
        "chosen": _name_of_choice(state.chosen_mib or 0, backend, method, session),
        "parallelism": parallelism,
        "total_s": state.spent_s,
        "batches": [
            {**asdict(batch), "cost_s": batch.cost_s, "cost": node.price(batch.cost_s)} for batch in state.batches
        ],
        "reason": state.reason,
        "cached": session.cached is not None,
        "strategy": method.strategy,
        "signature": session.signature,
        "server_type": node.server_type,
        "demand_mib": search.demand_mib if search else None,
        "hot_mib": search.hot_mib if search else None,
        "upper_bound_mib": search.upper_mib if search else None,
        "saving_per_1000_runs": saving,
        "jobs": len(jobset.jobs),
        "failed": [
            {"line": job.line, "exit_code": None if status == LOST else status, "output": str(jobset.file(job, "out"))}
            for job, status in dispatcher.failures()
        ],
        "directory": str(jobset.directory),
    }


def _name_of_choice(chosen_mib: int, backend: Backend, method: Method, session: Session) -> str:
    """Return the name for the chosen reservation. It is an R_opt only if a search found it to beat R_predict."""
    search = session.search()
    if method.fixed_mib or search is None or chosen_mib >= backend.ask.memory_mib:
        return "reservation"
    return "R_opt" if chosen_mib < search.upper_mib else "R_predict"


def as_text(summary: Json) -> str:
    failed, saving, size = summary["failed"], summary["saving_per_1000_runs"], views.size(summary["r_opt_mib"])
    lines = [
        f"The {summary['chosen']} is {size}, or {summary['parallelism']} jobs to a node: {summary['reason']}.",
        f"Demand {views.size(summary['demand_mib'])}, hot set {views.size(summary['hot_mib'])}.",
        f"{summary['jobs'] - len(failed)} of {summary['jobs']} jobs ended well, in {summary['total_s']:.0f} s. "
        f"Their output is in {summary['directory']}.",
    ]
    for job in failed[:_MAX_FAILURES_SHOWN]:
        how = "was killed or cancelled" if job["exit_code"] is None else f"failed with status {job['exit_code']}"
        lines.append(f"The job on line {job['line']} {how}; see {job['output']}")
    if len(failed) > _MAX_FAILURES_SHOWN:
        lines.append(f"{len(failed) - _MAX_FAILURES_SHOWN} more failed; each has its .status file.")
    if saving and saving["node_hours"] > 0:
        money = "" if saving["money"] is None else f", worth {saving['money']:.2f}"
        lines.append(
            f"Saving for 1,000 runs, against reserving the demand: {saving['node_hours']:.3g} node-hours "
            f"({saving['share']:.0%}){money}."
        )
    elif saving:
        lines.append("Saving for 1,000 runs, against reserving the demand: none.")
    return masking.lines(lines)

"""Runs a job set for `tune`, and one command under several resident caps for `profile`."""

from __future__ import annotations

import contextlib
import math
import os
import shlex
import shutil
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Optional

from filelock import FileLock, Timeout

from esub.decision.job_variables import Probe
from jobcache.learning.samples import is_usable
from jobcore import masking
from jobcore.errors import InputError, JobfitError
from jobcore.records import Run
from jobfit.local.tuning.backends import Backend
from jobfit.local.tuning.jobset import LOST, Job, JobSet
from jobfit.local.tuning.profiling import Profile, summarise
from jobfit.local.tuning.session import Dispatcher, Method, Session, why_not_below_demand
from jobfit.output import views
from jobfit.output.views import Json

_MAX_FAILURES_SHOWN = 20
SHARES = (1.1, 0.9, 0.75, 0.6, 0.45, 0.3)  # the caps that `profile` tries by default, as shares of the demand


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
    """Return the result. Its saving is for 1,000 jobs, against reserving their demand and not their request."""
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


def profile(backend: Backend, arguments: Namespace) -> Profile:
    """Run the command once with no cap to learn its demand, then repeatedly under each cap, and sum up the runs."""
    count = arguments.repeats * (len(arguments.limits or SHARES) + 1)
    home = Path(tempfile.mkdtemp(prefix="jobfit-profile-", dir=None if arguments.on == "local" else "."))
    jobset = JobSet([Job(line, shlex.join(arguments.words)) for line in range(1, count + 1)], home, arguments.on)
    if barrier := why_not_below_demand(backend, jobset.script(jobset.jobs[0])):
        shutil.rmtree(home)
        raise JobfitError(
            f"no job may go below its demand, since {barrier}. A profile needs swap, delay accounting and a cgroup: "
            "see `jobfit doctor`, or use --on lsf or --on slurm"
        )
    with views.progress(count, "run") as (advance, say):
        dispatcher = Dispatcher(jobset, backend, advance)

        def run_under(limit_mib: Optional[int]) -> Optional[Run]:
            output = jobset.file(dispatcher.waiting[0], "out")
            # With no limit it still probes, at all that it asks for, so that no learned value gets in the way.
            probe = Probe(limit_mib or backend.ask.memory_mib, "cap" if limit_mib else "fits", backend.node.server_type)
            run = next(iter(dispatcher.batch(1, probe)), None)
            if run and is_usable(run) and (run.resident_cap_mib is not None) == (limit_mib is not None):
                lifted = [action.detail for action in run.actions if action.kind == "cap-lifted"]
                say(f"{views.size(limit_mib, 'no limit')}: {lifted[0] if lifted else f'{run.usage.elapsed_s:.1f} s'}")
                return None if lifted else run
            problem = f"{'the job ' + views.ending_text(run) if run else 'the job was not measured'}; see {output}"
            if limit_mib is None:
                raise JobfitError(problem)
            say(f"{views.size(limit_mib)}: left out, since {problem}")
            return None

        runs: dict[Optional[int], list[Run]] = {None: list(filter(None, [run_under(None)]))}
        demand_mib = runs[None][0].usage.demand_mib or 0
        limits = sorted(set(arguments.limits or (math.ceil(share * demand_mib) for share in SHARES)), reverse=True)
        for repeat in range(arguments.repeats):
            for limit_mib in [None, *limits] if repeat else limits:
                if run := run_under(limit_mib):
                    runs.setdefault(limit_mib, []).append(run)
                else:  # any lower limit would be worse
                    limits = [higher for higher in limits if higher > limit_mib]
                    break
    shutil.rmtree(home)
    return summarise(runs)

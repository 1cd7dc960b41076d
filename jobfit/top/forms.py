"""Formats the running jobs and their nodes as text and as JSON.

A cluster may run 50,000 jobs, for which `views.table` would take seconds.
"""

from __future__ import annotations

import functools
import pwd
from collections.abc import Iterable, Iterator, Sequence
from typing import Optional

from ClusterShell.NodeSet import NodeSet, NodeSetException

from esub.service.running_jobs import Running
from jobcache.shared_fs import live
from jobcache.shared_fs.live import IdleNote, Job, Node
from jobcore.masking import one_line
from jobcore.units import format_seconds
from jobfit.output import views
from jobfit.output.views import Json

IDLE_FROM_S = 30.0
_HEADERS = ("job", "user", "node", "ran", "CPUs", "memory", "GPUs", "GPU use", "GPU memory", "idle", "state")
_LEGEND = "CPUs and memory: used / reserved / asked for. A ? is unknown."
_NO_NODES = "No node has reported. Each does so once a minute while `jobfit serve sidecar` runs on it."
_WIDEST_NAME = 24


def idle_s(job: Job) -> float:
    """Return the longer of the times for which the job's GPUs, and its CPUs, are known to have been idle."""
    return max(job.gpu_idle_s or 0.0, job.cpu_idle_s or 0.0)


def chosen(jobs: Iterable[Job], *, only_idle: bool) -> list[Job]:
    """Return the jobs to show: the idle ones first, longest first, and then the oldest."""
    idle = [job for job in jobs if idle_s(job) >= IDLE_FROM_S]
    others = [] if only_idle else [job for job in jobs if idle_s(job) < IDLE_FROM_S]
    return sorted(idle, key=idle_s, reverse=True) + sorted(others, key=lambda job: job.started)


@functools.cache
def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def job_json(job: Job, notes: Sequence[IdleNote] = ()) -> Json:
    shown: Json = dict(zip(Job._fields[1:], job[1:]))
    shown["user"], shown["hosts"] = _user(job.uid), job.hosts.split(",")
    shown["idle_s"] = None if job.cpu_idle_s is None and job.gpu_idle_s is None else idle_s(job)
    shown["idle_actions"] = list(map(note_json, notes))
    return shown


def note_json(note: IdleNote) -> Json:
    return {key: getattr(note, key) for key in ("rule", "of", "step", "time", "enforced", "cancel_after_s")}


def as_json(running: Running, jobs: Sequence[Job]) -> Json:
    notes = _by_job(running.notes)
    return {
        "jobs": [job_json(job, notes.get(job.id, ())) for job in jobs],
        "nodes": [{**node._asdict(), "is_silent": node.is_silent} for node in running.nodes],
    }


def _by_job(notes: Iterable[IdleNote]) -> dict[str, list[IdleNote]]:
    found: dict[str, list[IdleNote]] = {}
    for note in notes:
        found.setdefault(note.id, []).append(note)
    return found


def as_lines(running: Running, jobs: Sequence[Job], most_lines: Optional[int] = None) -> list[str]:
    """Return the summary, and a table of the jobs, or of as many as fit in `most_lines`."""
    head = [_jobs_line(running.jobs), *_node_lines(running.nodes)]
    if not jobs:
        return list(map(one_line, head))
    room = len(jobs) if most_lines is None else max(most_lines - len(head) - 4, 1)
    notes = _by_job(running.notes)
    rows = [_HEADERS, *(_cells(job, notes.get(job.id, ())) for job in jobs[:room])]
    columns = [column for column in zip(*rows) if any(column[1:])]
    layout = "  ".join(f"%-{max(map(len, column))}s" for column in columns)
    table = [(layout % row).rstrip() for row in zip(*columns)]
    rest = [f"{len(jobs) - room:,} more; --once shows all"] if len(jobs) > room else []
    return list(map(one_line, [*head, _LEGEND, "", *table, *rest]))


def _jobs_line(jobs: Sequence[Job]) -> str:
    idle = sum(idle_s(job) >= IDLE_FROM_S for job in jobs)
    idle_gpus = sum(job.gpus for job in jobs if (job.gpu_idle_s or 0) >= IDLE_FROM_S)
    waiting = sum(job.state != live.RUNNING for job in jobs)
    text = f"{views.counted(len(jobs), 'job')}: {idle:,} idle, {waiting:,} waiting for memory"
    gpus = sum(job.gpus for job in jobs)
    return f"{text}. {views.counted(gpus, 'GPU')}: {idle_gpus:,} idle" if gpus else text


def _node_lines(nodes: Sequence[Node]) -> Iterator[str]:
    if not nodes:
        yield _NO_NODES
        return
    heard = [node for node in nodes if not node.is_silent]
    kinds = {
        "full": [node for node in heard if node.is_full],
        "closed": [node for node in heard if node.is_closed],
        "silent": [node for node in nodes if node.is_silent],
    }
    yield f"{views.counted(len(nodes), 'node')}: " + ", ".join(f"{len(each):,} {word}" for word, each in kinds.items())
    for word, each in kinds.items():
        if each:
            since = f", for at least {_span(min(node.heard_s for node in each))}" if word == "silent" else ""
            yield f"  {word}{since}: {_folded([node.host for node in each])}"


def _folded(hosts: Sequence[str]) -> str:
    try:
        return str(NodeSet.fromlist(hosts))
    except NodeSetException:
        return ",".join(hosts)


def _cells(job: Job, notes: Sequence[IdleNote]) -> tuple[str, ...]:
    first_host = job.hosts.partition(",")[0]
    used_cpus = "?" if job.used_cpus is None else f"{job.used_cpus:.1f}"
    return (
        job.job_id[:_WIDEST_NAME],
        _user(job.uid),
        f"{first_host} +{job.expected_hosts - 1}" if job.expected_hosts > 1 else first_host,
        _span(job.elapsed_s),
        f"{used_cpus} / {job.reserved_cpus} / {job.asked_cpus}",
        f"{_size(job.used_mib, '?')} / {_size(job.reserved_mib, '-')} / {_size(job.asked_mib, '-')}",
        *(_gpu_cells(job) if job.gpus else ("", "", "")),
        _idle_cell(job),
        _state_cell(job, notes),
    )


def _gpu_cells(job: Job) -> tuple[str, str, str]:
    return str(job.gpus), "?" if job.gpu_util_pct is None else f"{job.gpu_util_pct:.0f}%", _size(job.gpu_mem_mib, "?")


def _idle_cell(job: Job) -> str:
    if idle_s(job) < IDLE_FROM_S:
        return ""
    spans = (("GPUs", job.gpu_idle_s or 0), ("CPUs", job.cpu_idle_s or 0))
    return ", ".join([f"{what} {_span(seconds)}" for what, seconds in spans if seconds >= IDLE_FROM_S])


def _state_cell(job: Job, notes: Sequence[IdleNote]) -> str:
    state = f"last heard {_span(job.heard_s)} ago" if job.is_silent else job.state
    return ", ".join([state, *(note.word for note in notes)]) if notes else state


def _span(seconds: float) -> str:
    """Format a duration by its two largest units, or under an hour by one."""
    unit_s = 1 if seconds < 60 else 60 if seconds < 86400 else 3600
    return _whole_span(int(seconds // unit_s * unit_s))


_whole_span = functools.lru_cache(maxsize=4096)(format_seconds)


def _size(mib: Optional[int], absent: str) -> str:
    if mib is None:
        return absent
    if mib < 1024:
        return f"{mib}M"
    return f"{mib / 1024:.1f}G" if mib < 10 * 1024 and mib % 1024 else f"{mib / 1024:.0f}G"

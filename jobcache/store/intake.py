"""Writes each kind of record into the store's tables, and adds up the parts of a run that came separately."""

from __future__ import annotations

import json
import math
import sqlite3
import time
from collections.abc import Iterable, MutableMapping, Sequence
from dataclasses import fields, replace
from typing import Any, Optional, Union

from cachetools import LRUCache

from jobcache.learning import prior, r_opt
from jobcache.learning.r_predict import GROUPS_UID
from jobcache.learning.samples import sample_of
from jobcache.shared_fs.spool import Encoded, Entry
from jobcache.store import changes
from jobcore import bounds, codec
from jobcore.records import (
    DecisionRecord,
    Ending,
    Fault,
    Forget,
    KilledRun,
    NodeState,
    Pin,
    Run,
    SchedulerLimits,
    StillRunning,
    Tuned,
    Usage,
)

_SAME_END_S = 300  # a scheduler logs a job's end a little after the sidecar
KnownEnds = MutableMapping[tuple[int, int], dict[str, list[float]]]  # the ends, by uid and stretch, and then by job id
_CLOCK_SET_BACK_S = 2 * 86400  # a report that seems so much older than the last is no late copy, which is a day old
_ENDINGS = list(Ending)
_MOST_CPU_LEVELS = 40


def new_known_ends() -> KnownEnds:
    return LRUCache(20_000)


class MeasuredJobs:
    """Tells whether the sidecar has measured an imported job. It reads each stretch of a user's runs once."""

    def __init__(self, db: sqlite3.Connection, memory: Optional[KnownEnds] = None) -> None:
        """Keep what is read in `memory`, which an import of several transactions passes to each."""
        self._db, self._ends = db, new_known_ends() if memory is None else memory
        self._spans: dict[int, tuple[float, float]] = {}  # of each user's measured ends

    def has(self, imported: Run) -> bool:
        first, last = self._spans.get(imported.uid) or self._span(imported.uid)
        if not first - _SAME_END_S <= imported.ended <= last + _SAME_END_S:
            return False
        stretch = int(imported.ended // _SAME_END_S)
        nearby = (self._stretch(imported.uid, each) for each in (stretch - 1, stretch, stretch + 1))
        return any(abs(end - imported.ended) <= _SAME_END_S for ends in nearby for end in ends.get(imported.job_id, ()))

    def add(self, measured: Run) -> None:
        """Take note of a run that has come since its stretch was read."""
        self._spans.pop(measured.uid, None)
        if self._ends and (ends := self._ends.get((measured.uid, int(measured.ended // _SAME_END_S)))) is not None:
            for job_id in (measured.job_id, *measured.job_aliases):
                ends.setdefault(job_id, []).append(measured.ended)

    def _span(self, uid: int) -> tuple[float, float]:
        query = "SELECT {}(ended) FROM runs INDEXED BY measured_runs WHERE uid = ? AND serial >= 0"
        first, last = (self._db.execute(query.format(end), (uid,)).fetchone()[0] for end in ("min", "max"))
        return self._spans.setdefault(uid, (math.inf, math.inf) if first is None else (first, last))

    def _stretch(self, uid: int, stretch: int) -> dict[str, list[float]]:
        if (ends := self._ends.get((uid, stretch))) is None:
            ends = self._ends[uid, stretch] = {}
            for (body,) in self._db.execute(
                "SELECT body FROM runs INDEXED BY measured_runs"
                " WHERE uid = ? AND serial >= 0 AND ended >= ? AND ended < ?",
                (uid, stretch * _SAME_END_S, (stretch + 1) * _SAME_END_S),
            ):
                run = json.loads(body)
                for job_id in (run["job_id"], *run.get("job_aliases", ())):
                    ends.setdefault(job_id, []).append(run["ended"])
        return ends


class Writer:
    """Writes the records of one transaction. A run's further parts are gathered, and added up by `finish`."""

    def __init__(self, db: sqlite3.Connection, memory: Optional[KnownEnds] = None) -> None:
        self._lowest: dict[int, int] = {}  # each user's lowest serial
        self._imported_kinds: set[tuple[int, Optional[str]]] = set()  # uids and signatures that are marked as stale
        self._db, self._measured = db, MeasuredJobs(db, memory)
        self._further_parts: dict[str, list[Run]] = {}

    def add(self, record: Entry) -> None:
        """Put one record of any kind in its table."""
        if isinstance(record, Encoded):
            self._add_part(*record)
        elif isinstance(record, Run) and record.imported:
            self.add_imported(record)
        elif isinstance(record, Run):
            self._add_part(record)
        elif isinstance(record, StillRunning):
            _add_running(self._db, record.run)
        else:
            _add_other(self._db, record)

    def add_imported(self, run: Run) -> bool:
        """Add an imported run, unless an import or the sidecar has brought its job. Return whether it is new."""
        db = self._db
        if db.execute("SELECT 1 FROM runs WHERE id = ?", (run.id,)).fetchone() or self._measured.has(run):
            return False
        if (lowest := self._lowest.get(run.uid)) is None:
            lowest = db.execute("SELECT min(serial) FROM runs WHERE uid = ?", (run.uid,)).fetchone()[0]
        serial = self._lowest[run.uid] = min(lowest or 0, 0) - 1
        if (run.uid, run.signature) in self._imported_kinds and not (run.relatives.family or run.relatives.pool):
            _insert_run(db, run, serial)
            return True
        self._imported_kinds.add((run.uid, run.signature))
        if run.signature and run.imported:
            query = "INSERT OR IGNORE INTO signatures (uid, signature, label) VALUES (?, ?, ?)"
            db.execute(query, (run.uid, run.signature, run.imported.label))
        _write_run(db, run, serial)
        return True

    def finish(self) -> None:
        """Add the gathered parts to their runs."""
        for run_id, parts in self._further_parts.items():
            serial, body = self._db.execute("SELECT serial, body FROM runs WHERE id = ?", (run_id,)).fetchone()
            if run := add_up(self._db, codec.loads(Run, body), parts):
                _write_measured(self._db, run, serial)

    def _add_part(self, part: Run, text: Optional[str] = None) -> None:
        self._measured.add(part)
        owner = self._db.execute("SELECT uid FROM runs WHERE id = ?", (part.id,)).fetchone()
        if owner is None:
            self._db.execute("DELETE FROM running WHERE id = ? AND uid = ?", (part.id, part.uid))
            _write_measured(self._db, part, changes.next_serial(self._db, "runs", part.uid), text)
        elif owner[0] == part.uid:
            self._further_parts.setdefault(part.id, []).append(part)
        else:
            raise ValueError(f"run {part.id} is another user's")


def _add_running(db: sqlite3.Connection, run: Run) -> None:
    """Keep the latest word of a job that is still running, unless its run has come already."""
    has_ended = db.execute("SELECT 1 FROM runs WHERE id = ?", (run.id,)).fetchone()
    is_late = db.execute("SELECT 1 FROM running WHERE id = ? AND ended >= ?", (run.id, run.ended)).fetchone()
    if run.signature and not (has_ended or is_late):
        values = (run.id, run.uid, run.signature, run.server_type, run.ended, codec.dumps(sample_of(run)))
        db.execute("INSERT OR REPLACE INTO running VALUES (?, ?, ?, ?, ?, ?)", values)
        changes.touch_signature(db, run.uid, run.signature)


def _add_other(db: sqlite3.Connection, record: Union[DecisionRecord, Fault, NodeState, Tuned, Pin, Forget]) -> None:
    if isinstance(record, DecisionRecord):
        _add_decision(db, record)
    elif isinstance(record, Fault):
        db.execute(
            "INSERT INTO faults VALUES (?, ?, ?, ?) ON CONFLICT (host, kind)"
            " DO UPDATE SET count = count + excluded.count, last = max(last, excluded.last)",
            (record.host, record.kind, record.count, record.time),
        )
    elif isinstance(record, NodeState):
        # A long reason is cut, since a report that was refused would leave the node looking safe.
        obstacles = [reason[: bounds.MOST_TEXT] if reason else None for reason in (record.no_lending, record.no_credit)]
        db.execute(
            "INSERT INTO nodes VALUES (?, ?, ?, ?, 0, ?, ?, ?) ON CONFLICT (host) DO UPDATE SET"
            " server_type = excluded.server_type, time = excluded.time, lack = excluded.lack,"
            " swap_tier = excluded.swap_tier, no_lending = excluded.no_lending, no_credit = excluded.no_credit"
            " WHERE excluded.time >= time OR excluded.time < time - ?",
            (
                record.host,
                record.server_type,
                record.time,
                record.lack,
                record.swap_tier,
                *obstacles,
                _CLOCK_SET_BACK_S,
            ),
        )
        db.execute("UPDATE nodes SET heard = ? WHERE host = ?", (time.time(), record.host))
    elif isinstance(record, Tuned):
        changes.touch_signature(db, record.uid, record.signature)
        db.execute(
            "INSERT INTO tunings VALUES (?, ?, ?, ?, ?) ON CONFLICT (uid, signature, server_type)"
            " DO UPDATE SET time = excluded.time, body = excluded.body WHERE excluded.time >= time",
            (record.uid, record.signature, record.server_type, record.time, codec.dumps(record)),
        )
    else:
        _add_wish(db, record)


def _write_measured(db: sqlite3.Connection, run: Run, serial: int, text: Optional[str] = None) -> None:
    _write_run(db, run, serial, text)
    changes.touch_page(db, "runs", run.uid, serial)
    if run.decision_id and (run.ending.for_memory or (run.reruns and run.ending is Ending.WALLTIME)):
        killed_run = codec.dumps(
            KilledRun(run.ended, run.uid, run.job_id, run.decision_id, run.ending, run.job_aliases)
        )
        db.execute("INSERT OR REPLACE INTO casualties VALUES (?, ?, ?)", (run.id, run.ended, killed_run))


def _insert_run(db: sqlite3.Connection, run: Run, serial: int, text: Optional[str] = None) -> None:
    sample = sample_of(run)
    anchors = sample.is_anchor
    key = (run.id, run.uid, serial, run.signature, run.server_type, run.decision_id, run.ended, anchors)
    values = (*key, r_opt.is_evidence(run), text or codec.dumps(run), codec.dumps(sample))
    groups = (run.relatives.family, run.relatives.pool)
    db.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (*values, *groups))


def _write_run(db: sqlite3.Connection, run: Run, serial: int, text: Optional[str] = None) -> None:
    _insert_run(db, run, serial, text)
    if run.signature:
        changes.touch_signature(db, run.uid, run.signature)
    elif run.imported and run.uid < GROUPS_UID:
        changes.touch_groups(db, [prior.name_of(run.uid)])
    changes.touch_groups(db, (run.relatives.family, run.relatives.pool))


def _add_decision(db: sqlite3.Connection, decision: DecisionRecord) -> None:
    serial = changes.next_serial(db, "decisions", decision.uid)
    row = (decision.id, decision.uid, serial, codec.dumps(decision))
    if not db.execute("INSERT OR IGNORE INTO decisions VALUES (?, ?, ?, ?)", row).rowcount:
        return
    changes.touch_page(db, "decisions", decision.uid, serial)
    db.execute(
        "INSERT INTO signatures (uid, signature, label) VALUES (?, ?, ?)"
        " ON CONFLICT (uid, signature) DO UPDATE SET label = excluded.label",
        (decision.uid, decision.signature, decision.label),
    )
    # Batches come from different machines, so a run can arrive before its decision.
    for (earlier,) in db.execute("SELECT serial FROM runs WHERE decision = ?", (decision.id,)).fetchall():
        changes.touch_page(db, "runs", decision.uid, earlier)
        changes.touch_signature(db, decision.uid, decision.signature)


def _add_wish(db: sqlite3.Connection, wish: Pin | Forget) -> None:
    changes.touch_signature(db, wish.uid, wish.signature)
    key = (wish.uid, wish.signature)
    db.execute(
        "UPDATE signatures SET pinned_mib = ?, pinned_at = ? WHERE uid = ? AND signature = ? AND pinned_at <= ?",
        (wish.reservation_mib if isinstance(wish, Pin) else None, wish.time, *key, wish.time),
    )
    if isinstance(wish, Forget):
        db.execute(
            "UPDATE signatures SET forgotten_at = max(forgotten_at, ?) WHERE uid = ? AND signature = ?",
            (wish.time, *key),
        )
        query = "SELECT DISTINCT family, pool FROM runs WHERE uid = ? AND signature = ?"
        for groups in db.execute(query, key).fetchall():
            changes.touch_groups(db, groups)


def add_up(db: sqlite3.Connection, stored: Run, further: Sequence[Run]) -> Optional[Run]:
    """Return the stored run with these parts added, or None if it has them all already.

    The table keeps one sum for each host, so that a step costs the same however many came before it.
    """

    def is_new(part: Run) -> bool:
        return bool(db.execute("INSERT OR IGNORE INTO seen_parts VALUES (?, ?)", (stored.id, part.part)).rowcount)

    bodies = db.execute("SELECT body FROM parts WHERE run = ?", (stored.id,)).fetchall()
    earlier = [codec.loads(Run, body) for (body,) in bodies] or [stored]
    fresh = [part for part in further if (bodies or part.part != stored.part) and is_new(part)]
    if not fresh:
        return None
    is_new(stored)
    by_host: dict[tuple[object, ...], list[Run]] = {}
    for part in (*earlier, *fresh):
        by_host.setdefault((part.hosts, part.leads), []).append(part)
    sums = [merge_parts(parts) for parts in by_host.values()]
    db.execute("DELETE FROM parts WHERE run = ?", (stored.id,))
    db.executemany("INSERT INTO parts VALUES (?, ?, ?)", [(stored.id, each.part, codec.dumps(each)) for each in sums])
    return merge_parts(sums)


def merge_parts(parts: Sequence[Run]) -> Run:
    """Merge parts into one run. The peak is the largest of each host's parts, summed over the hosts."""
    if len(parts) == 1:
        return parts[0]
    parts = sorted(parts, key=lambda part: (not part.leads, part.started, part.part))
    first = parts[0]
    started, ended = min(part.started for part in parts), max(part.ended for part in parts)
    hosts = _unique(host for part in parts for host in part.hosts)
    return replace(
        first,
        hosts=hosts,
        started=started,
        ended=ended,
        usage=_usage(parts, ended - started),
        ending=_ending(parts),
        expected_hosts=max(part.expected_hosts for part in parts),
        scheduler_limits=max((part.scheduler_limits for part in parts), key=list(SchedulerLimits).index),
        cpu_profile=_cpu_profile(parts) if len(hosts) == 1 else (),
        gaps=_unique(gap for part in parts for gap in part.gaps),
        unknown=_unique(reason for part in parts for reason in part.unknown),
        actions=tuple(
            replace(action, at_s=action.at_s + part.started - started) for part in parts for action in part.actions
        ),
    )


def _usage(parts: Sequence[Run], wall_s: float) -> Usage:
    """Add up the usage of parts, of which any that leads is the first."""
    on_host: dict[str, list[Usage]] = {}
    for part in parts:
        for host in part.hosts:
            on_host.setdefault(host, []).append(part.usage)
    totals: dict[str, Any] = {f.name: _total(getattr(part.usage, f.name) for part in parts) for f in fields(Usage)}
    for peak in ("demand_mib", "hot_mib", "mapped_mib", "swapped_mib", "pool_mib"):
        totals[peak] = _total(_largest(getattr(usage, peak) for usage in usages) for usages in on_host.values())
    # Hosts lose time side by side. Credit stays a sum, since each host adds its own to the job's one limit.
    for lost in ("frozen_s", "held_s", "shared_s"):
        totals[lost] = max((sum(getattr(usage, lost) for usage in usages) for usages in on_host.values()), default=0.0)
    on_each = [_largest(usage.demand_mib for usage in usages) for usages in on_host.values()]
    totals["host_demand_mib"] = _largest(on_each) if len(on_host) > 1 else None
    totals["far_share"] = _far_share(on_host.values())
    first = parts[0]
    totals["exit_code"] = first.usage.exit_code if first.leads else _largest(part.usage.exit_code for part in parts)
    totals["elapsed_s"] = round(max(wall_s - totals["frozen_s"], 0), 3)
    return Usage(**totals)


def _ending(parts: Sequence[Run]) -> Ending:
    # A job's own command may survive a failed step, but a step killed for memory still tells what the job needs.
    endings = [part.ending for part in parts if part.leads or not parts[0].leads or part.ending.for_memory]
    return max(endings, key=_ENDINGS.index)


def _far_share(by_host: Iterable[Sequence[Usage]]) -> Optional[float]:
    """Return the mean far share of each host's largest part, weighted by demand. None if any of them lacks one."""
    largest = [max(usages, key=lambda usage: usage.demand_mib or 0) for usages in by_host]
    demand_mib = _total(usage.demand_mib for usage in largest)
    far_mib = _total(None if each.far_share is None else each.far_share * (each.demand_mib or 0) for each in largest)
    return round(far_mib / demand_mib, 4) if demand_mib and far_mib is not None else None


def _cpu_profile(parts: Sequence[Run]) -> tuple[tuple[float, float], ...]:
    """Add up the CPU profiles of parts that ran one after another on one host.

    Several hosts have no joint profile, since nothing says which of their levels coincide.
    """
    if not all(part.cpu_profile for part in parts):
        return ()
    seconds_at: dict[float, float] = {}
    for level, seconds in (entry for part in parts for entry in part.cpu_profile if entry[1] >= 0.001):
        seconds_at[level] = round(seconds_at.get(level, 0) + seconds, 3)
    entries = sorted(seconds_at.items())
    while len(entries) > _MOST_CPU_LEVELS:
        at = min(range(len(entries) - 1), key=lambda at: (entries[at + 1][0] + 1) / (entries[at][0] + 1))
        (low, low_s), (high, high_s) = entries[at : at + 2]
        seconds = low_s + high_s
        entries[at : at + 2] = [(round((low * low_s + high * high_s) / seconds, 3), round(seconds, 3))]
    return tuple(entries)


def _unique(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))


def _total(values: Iterable[Optional[float]]) -> Optional[float]:
    total: float = 0
    for value in values:
        if value is None:
            return None
        total += value
    return total


def _largest(values: Iterable[Optional[float]]) -> Optional[float]:
    return max((value for value in values if value is not None), default=None)

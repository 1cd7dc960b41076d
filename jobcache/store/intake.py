"""Writes each kind of record into the store's tables."""

from __future__ import annotations

import json
import sqlite3
from typing import Optional

from jobcache import codec
from jobcache.learning import r_opt, r_predict
from jobcache.records import DecisionRecord, Ending, Fault, Forget, KilledRun, NodeState, Pin, Run, Tuned
from jobcache.shared_fs.spool import Encoded, Entry
from jobcache.store import changes
from jobcache.store.merge import merge_parts

_SAME_END_S = 300  # a scheduler logs a job's end a little after the sidecar


def add(db: sqlite3.Connection, record: Entry) -> None:
    """Put one record of any kind in its table."""
    if isinstance(record, Encoded):
        _add_run(db, *record)
    elif isinstance(record, Run):
        (add_imported if record.imported else _add_run)(db, record)
    elif isinstance(record, DecisionRecord):
        _add_decision(db, record)
    elif isinstance(record, Fault):
        db.execute(
            "INSERT INTO faults VALUES (?, ?, ?, ?) ON CONFLICT (host, kind)"
            " DO UPDATE SET count = count + excluded.count, last = max(last, excluded.last)",
            (record.host, record.kind, record.count, record.time),
        )
    elif isinstance(record, NodeState):
        db.execute(
            "INSERT INTO nodes VALUES (?, ?, ?, ?) ON CONFLICT (host) DO UPDATE SET"
            " server_type = excluded.server_type, time = excluded.time, lack = excluded.lack"
            " WHERE excluded.time >= time",
            (record.host, record.server_type, record.time, record.lack),
        )
    elif isinstance(record, Tuned):
        changes.touch_signature(db, record.uid, record.signature)
        db.execute(
            "INSERT INTO tunings VALUES (?, ?, ?, ?, ?) ON CONFLICT (uid, signature, server_type)"
            " DO UPDATE SET time = excluded.time, body = excluded.body WHERE excluded.time >= time",
            (record.uid, record.signature, record.server_type, record.time, codec.dumps(record)),
        )
    else:
        _add_wish(db, record)


def _add_run(db: sqlite3.Connection, part: Run, text: Optional[str] = None) -> None:
    row = db.execute("SELECT serial, body FROM runs WHERE id = ?", (part.id,)).fetchone()
    run, serial = part, row[0] if row else changes.next_serial(db, "runs", part.uid)
    if row:  # parts are kept apart only for the runs that have several
        if not db.execute("SELECT 1 FROM parts WHERE run = ?", (part.id,)).fetchone():
            db.execute("INSERT INTO parts VALUES (?, ?, ?)", (part.id, json.loads(row[1])["part"], row[1]))
        db.execute("INSERT OR IGNORE INTO parts VALUES (?, ?, ?)", (part.id, part.part, codec.dumps(part)))
        bodies = db.execute("SELECT body FROM parts WHERE run = ?", (part.id,))
        run = merge_parts([codec.loads(Run, body) for (body,) in bodies])
    _write_run(db, run, serial, None if row else text)
    changes.touch_page(db, "runs", run.uid, serial)
    if run.decision_id and (run.ending.for_memory or (run.reruns and run.ending is Ending.WALLTIME)):
        casualty = codec.dumps(KilledRun(run.ended, run.uid, run.job_id, run.decision_id, run.ending, run.job_aliases))
        db.execute("INSERT OR REPLACE INTO casualties VALUES (?, ?, ?)", (run.id, run.ended, casualty))


def add_imported(db: sqlite3.Connection, run: Run) -> bool:
    """Returns False, and adds nothing, for a job that is here already from an import or from the sidecar."""
    if db.execute(
        "SELECT 1 FROM runs WHERE id = ? UNION ALL SELECT 1 FROM runs INDEXED BY measured_runs"
        " WHERE uid = ? AND serial >= 0 AND ended BETWEEN ? AND ? AND instr(body, ?)",
        (run.id, run.uid, run.ended - _SAME_END_S, run.ended + _SAME_END_S, json.dumps(run.job_id)),
    ).fetchone():
        return False
    lowest = db.execute("SELECT min(serial) FROM runs WHERE uid = ?", (run.uid,)).fetchone()[0]
    if run.signature and run.imported:
        query = "INSERT OR IGNORE INTO signatures (uid, signature, label) VALUES (?, ?, ?)"
        db.execute(query, (run.uid, run.signature, run.imported.label))
    _write_run(db, run, min(lowest or 0, 0) - 1)
    return True


def _write_run(db: sqlite3.Connection, run: Run, serial: int, text: Optional[str] = None) -> None:
    sample = r_predict.sample_of(run)
    anchors = sample.outcome == r_predict.GOOD and not sample.saw_less
    key = (run.id, run.uid, serial, run.signature, run.server_type, run.decision_id, run.ended, anchors)
    values = (*key, r_opt.is_evidence(run), text or codec.dumps(run), codec.dumps(sample))
    db.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
    if run.signature:
        changes.touch_signature(db, run.uid, run.signature)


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

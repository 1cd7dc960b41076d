"""The collector's SQLite database, on its own disk: every run and decision, and what is learned from them."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Optional

from jobcache import codec
from jobcache.learning import r_opt, r_predict, walltime
from jobcache.learning.r_predict import Knowledge, Sample
from jobcache.records import DecisionRecord, Ending, Fault, Forget, KilledRun, NodeState, Pin, Run, Tuned
from jobcache.shared_fs.spool import Encoded, Entry
from jobcache.store import schema
from jobcache.store.merge import merge_parts

VERSION = schema.VERSION
PAGE = 100
NODE_SILENCE_S = 3 * 86400  # after which a host no longer counts towards its server type
MAX_CASUALTIES = 1000
_CACHE_KIB = 170_000  # the indexes of a million runs
_EXPIRED_AT_ONCE = 10_000
_SAME_END_S = 300  # a scheduler logs a job's end a little after the sidecar


class Store:
    def __init__(self, path: Path) -> None:
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        self._db = sqlite3.connect(path)
        schema.upgrade(self._db, path)
        self._db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")

    def close(self) -> None:
        self._db.close()

    def add(self, batches: Iterable[tuple[str, Iterable[Entry]]]) -> None:
        """Take in named batches, all or none. A batch that was taken in before is skipped."""
        with self._db:
            for name, records in batches:
                if self._db.execute("INSERT OR IGNORE INTO batches VALUES (?)", (name,)).rowcount:
                    for record in records:
                        self._add(record)

    def add_imported(self, runs: Iterable[Run]) -> int:
        """Returns how many were new."""
        with self._db:
            return sum(map(self._add_imported, runs))

    def _add(self, record: Entry) -> None:
        if isinstance(record, Encoded):
            self._add_run(*record)
        elif isinstance(record, Run):
            (self._add_imported if record.imported else self._add_run)(record)
        elif isinstance(record, DecisionRecord):
            self._add_decision(record)
        elif isinstance(record, Fault):
            self._db.execute(
                "INSERT INTO faults VALUES (?, ?, ?, ?) ON CONFLICT (host, kind)"
                " DO UPDATE SET count = count + excluded.count, last = max(last, excluded.last)",
                (record.host, record.kind, record.count, record.time),
            )
        elif isinstance(record, NodeState):
            self._db.execute(
                "INSERT INTO nodes VALUES (?, ?, ?, ?) ON CONFLICT (host) DO UPDATE SET"
                " server_type = excluded.server_type, time = excluded.time, lack = excluded.lack"
                " WHERE excluded.time >= time",
                (record.host, record.server_type, record.time, record.lack),
            )
        elif isinstance(record, Tuned):
            self._touch_signature(record.uid, record.signature)
            self._db.execute(
                "INSERT INTO tunings VALUES (?, ?, ?, ?, ?) ON CONFLICT (uid, signature, server_type)"
                " DO UPDATE SET time = excluded.time, body = excluded.body WHERE excluded.time >= time",
                (record.uid, record.signature, record.server_type, record.time, codec.dumps(record)),
            )
        else:
            self._add_wish(record)

    def _add_run(self, part: Run, text: Optional[str] = None) -> None:
        row = self._db.execute("SELECT serial, body FROM runs WHERE id = ?", (part.id,)).fetchone()
        run, serial = part, row[0] if row else self._next_serial("runs", part.uid)
        if row:  # parts are kept apart only for the runs that have several
            if not self._db.execute("SELECT 1 FROM parts WHERE run = ?", (part.id,)).fetchone():
                self._db.execute("INSERT INTO parts VALUES (?, ?, ?)", (part.id, json.loads(row[1])["part"], row[1]))
            self._db.execute("INSERT OR IGNORE INTO parts VALUES (?, ?, ?)", (part.id, part.part, codec.dumps(part)))
            bodies = self._db.execute("SELECT body FROM parts WHERE run = ?", (part.id,))
            run = merge_parts([codec.loads(Run, body) for (body,) in bodies])
        self._write_run(run, serial, None if row else text)
        self._touch_page("runs", run.uid, serial)
        if run.decision_id and (run.ending.for_memory or (run.reruns and run.ending is Ending.WALLTIME)):
            casualty = codec.dumps(
                KilledRun(run.ended, run.uid, run.job_id, run.decision_id, run.ending, run.job_aliases)
            )
            self._db.execute("INSERT OR REPLACE INTO casualties VALUES (?, ?, ?)", (run.id, run.ended, casualty))

    def _add_imported(self, run: Run) -> bool:
        """Not a job that is here already, from an import or from the sidecar."""
        if self._db.execute(
            "SELECT 1 FROM runs WHERE id = ? UNION ALL SELECT 1 FROM runs INDEXED BY measured_runs"
            " WHERE uid = ? AND serial >= 0 AND ended BETWEEN ? AND ? AND instr(body, ?)",
            (run.id, run.uid, run.ended - _SAME_END_S, run.ended + _SAME_END_S, json.dumps(run.job_id)),
        ).fetchone():
            return False
        lowest = self._db.execute("SELECT min(serial) FROM runs WHERE uid = ?", (run.uid,)).fetchone()[0]
        if run.signature and run.imported:
            query = "INSERT OR IGNORE INTO signatures (uid, signature, label) VALUES (?, ?, ?)"
            self._db.execute(query, (run.uid, run.signature, run.imported.label))
        self._write_run(run, min(lowest or 0, 0) - 1)
        return True

    def _write_run(self, run: Run, serial: int, text: Optional[str] = None) -> None:
        sample = r_predict.sample_of(run)
        anchors = sample.outcome == r_predict.GOOD and not sample.saw_less
        key = (run.id, run.uid, serial, run.signature, run.server_type, run.decision_id, run.ended, anchors)
        values = (*key, r_opt.is_evidence(run), text or codec.dumps(run), codec.dumps(sample))
        self._db.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
        if run.signature:
            self._touch_signature(run.uid, run.signature)

    def _add_decision(self, decision: DecisionRecord) -> None:
        serial = self._next_serial("decisions", decision.uid)
        row = (decision.id, decision.uid, serial, codec.dumps(decision))
        if not self._db.execute("INSERT OR IGNORE INTO decisions VALUES (?, ?, ?, ?)", row).rowcount:
            return
        self._touch_page("decisions", decision.uid, serial)
        self._db.execute(
            "INSERT INTO signatures (uid, signature, label) VALUES (?, ?, ?)"
            " ON CONFLICT (uid, signature) DO UPDATE SET label = excluded.label",
            (decision.uid, decision.signature, decision.label),
        )
        # Batches come from different machines, so a run can arrive before its decision.
        for (earlier,) in self._db.execute("SELECT serial FROM runs WHERE decision = ?", (decision.id,)).fetchall():
            self._touch_page("runs", decision.uid, earlier)
            self._touch_signature(decision.uid, decision.signature)

    def _add_wish(self, wish: Pin | Forget) -> None:
        self._touch_signature(wish.uid, wish.signature)
        key = (wish.uid, wish.signature)
        self._db.execute(
            "UPDATE signatures SET pinned_mib = ?, pinned_at = ? WHERE uid = ? AND signature = ? AND pinned_at <= ?",
            (wish.reservation_mib if isinstance(wish, Pin) else None, wish.time, *key, wish.time),
        )
        if isinstance(wish, Forget):
            self._db.execute(
                "UPDATE signatures SET forgotten_at = max(forgotten_at, ?) WHERE uid = ? AND signature = ?",
                (wish.time, *key),
            )

    def _next_serial(self, table: str, uid: int) -> int:
        last = self._db.execute(f"SELECT max(serial) FROM {table} WHERE uid = ?", (uid,)).fetchone()[0]
        return 0 if last is None else max(int(last) + 1, 0)

    def _touch_page(self, kind: str, uid: int, serial: int) -> None:
        self._db.execute("INSERT OR IGNORE INTO stale_pages VALUES (?, ?, ?)", (kind, uid, serial // PAGE))

    def _touch_signature(self, uid: int, signature: str) -> None:
        self._db.execute("INSERT OR IGNORE INTO signatures (uid, signature) VALUES (?, ?)", (uid, signature))
        self._db.execute("INSERT OR IGNORE INTO stale_signatures VALUES (?, ?)", (uid, signature))

    def learn(self) -> list[tuple[int, str, Optional[str]]]:
        """Bring the changed signatures up to date, and return each with its Knowledge as JSON, or None."""
        self.relearn()
        return list(self.newly_learned())

    def relearn(self) -> int:
        """Bring the changed signatures up to date. Returns how many there are."""
        count = 0
        with self._db:
            for uid, signature in self._db.execute("SELECT uid, signature FROM stale_signatures"):
                knowledge = self._knowledge(uid, signature)
                body = codec.dumps(knowledge) if knowledge.estimates or knowledge.pinned_mib else None
                self._db.execute(
                    "UPDATE signatures SET knowledge = ? WHERE uid = ? AND signature = ?", (body, uid, signature)
                )
                count += 1
        return count

    def newly_learned(self) -> Iterator[tuple[int, str, Optional[str]]]:
        yield from self._db.execute(
            "SELECT uid, signature, knowledge FROM stale_signatures CROSS JOIN signatures USING (uid, signature)"
        )

    def _knowledge(self, uid: int, signature: str) -> Knowledge:
        label, pinned, since = self._db.execute(
            "SELECT label, pinned_mib, forgotten_at FROM signatures WHERE uid = ? AND signature = ?", (uid, signature)
        ).fetchone()
        estimates = (self._estimate(uid, signature, name, since) for name in self._server_types(uid, signature))
        return Knowledge(signature, label, tuple(filter(None, estimates)), pinned)

    def _estimate(self, uid: int, signature: str, server_type: str, since: float) -> Optional[r_predict.Estimate]:
        key, where = (uid, signature, server_type, since), "WHERE uid = ? AND signature = ? AND server_type = ?"

        def latest(count: int, which: str = "1", column: str = "body") -> list[str]:
            query = f"SELECT {column} FROM runs {where} AND ended > ? AND {which} ORDER BY ended DESC LIMIT {count}"
            return [text for (text,) in self._db.execute(query, key)][::-1]

        def runs(count: int, which: str = "1") -> list[Run]:
            return [codec.loads(Run, body) for body in latest(count, which)]

        def samples(count: int, which: str = "1") -> list[Sample]:
            rows = json.loads(f"[{','.join(latest(count, which, 'coalesce(sample, body)'))}]")
            return [Sample(*r) if isinstance(r, list) else r_predict.sample_of(codec.decode(Run, r)) for r in rows]

        history = samples(r_predict.HISTORY)
        if not history:
            return None
        anchors = samples(1, "anchors") if any(sample.saw_less for sample in history) else []
        estimate = r_predict.estimate_from(server_type, history, *(anchor.demand_mib for anchor in anchors))
        if history[-1].reruns:
            estimate = replace(estimate, walltime=walltime.plan(runs(r_predict.HISTORY)))
        tuned = self._db.execute(f"SELECT body FROM tunings {where} AND time > ?", key).fetchone()
        special = runs(r_opt.WINDOW, "evidence")
        if not (tuned or special):  # then no run has been let below its demand on purpose
            return estimate
        recent = list(filter(r_predict.is_usable, runs(r_predict.WINDOW)))
        return replace(estimate, evidence=r_opt.gather(recent, special, tuned and codec.loads(Tuned, tuned[0])))

    def _server_types(self, uid: int, signature: str) -> Iterator[str]:
        # One index seek for each type, where DISTINCT would walk every run of the signature.
        following = "SELECT min(server_type) FROM runs WHERE uid = ? AND signature = ? AND server_type > ?"
        name = ""
        while (name := self._db.execute(following, (uid, signature, name)).fetchone()[0]) is not None:
            yield name

    def everything_learned(self) -> Iterator[tuple[int, str, Optional[str]]]:
        yield from self._db.execute("SELECT uid, signature, knowledge FROM signatures WHERE knowledge IS NOT NULL")

    def stale_pages(self) -> list[tuple[str, int, int]]:
        return self._db.execute("SELECT kind, uid, page FROM stale_pages ORDER BY kind, uid, page").fetchall()

    def touch_all_pages(self, latest: int) -> None:
        """Mark each user's latest pages as unpublished, for a snapshot that starts from nothing."""
        with self._db:
            for kind in ("runs", "decisions"):
                for uid, last in self._db.execute(f"SELECT uid, max(serial) FROM {kind} GROUP BY uid").fetchall():
                    for page in range(max(0, last // PAGE - latest + 1), last // PAGE + 1):
                        self._touch_page(kind, uid, page * PAGE)

    def page(self, kind: str, uid: int, page: int) -> list[str]:
        """A user's runs, each as JSON `[run, decision]`, or decisions as `[null, decision]`."""
        query = {
            "runs": "SELECT t.body, d.body FROM runs t LEFT JOIN decisions d ON d.id = t.decision AND d.uid = t.uid",
            "decisions": "SELECT NULL, t.body FROM decisions t",
        }[kind]
        rows = self._db.execute(
            f"{query} WHERE t.uid = ? AND t.serial BETWEEN ? AND ? ORDER BY t.serial",
            (uid, page * PAGE, page * PAGE + PAGE - 1),
        )
        return [f"[{run or 'null'},{decision or 'null'}]" for run, decision in rows]

    def is_full(self, kind: str, uid: int, page: int) -> bool:
        return self._next_serial(kind, uid) >= (page + 1) * PAGE

    def mark_published(self, but: Iterable[tuple[str, int, int]] = ()) -> None:
        """`but` are pages that are still to do."""
        with self._db:
            self._db.execute(
                "DELETE FROM signatures WHERE (uid, signature) IN (SELECT uid, signature FROM stale_signatures)"
                " AND knowledge IS NULL AND label = '' AND pinned_at = 0 AND forgotten_at = 0"
            )
            self._db.execute("DELETE FROM stale_signatures")
            self._db.execute("DELETE FROM stale_pages")
            self._db.executemany("INSERT INTO stale_pages VALUES (?, ?, ?)", but)

    def expire(self, before: float) -> bool:
        """Drops some of the runs and decisions from before that time. Returns whether there may be more."""
        with self._db:
            query = "SELECT id, uid, serial, signature FROM runs INDEXED BY runs_of_signature WHERE ended < ? LIMIT ?"
            runs = self._db.execute(query, (before, _EXPIRED_AT_ONCE)).fetchall()
            for run, uid, serial, signature in runs:
                self._db.execute("DELETE FROM runs WHERE id = ?", (run,))
                self._db.execute("DELETE FROM parts WHERE run = ?", (run,))
                if serial >= 0:
                    self._touch_page("runs", uid, serial)
                if signature:
                    self._expire_signature(uid, signature)
            # Decisions lie in the order in which they came, which is near enough that of their times.
            oldest = self._db.execute(
                "SELECT id, uid, serial, body FROM decisions d"
                " WHERE NOT EXISTS (SELECT 1 FROM runs WHERE decision = d.id)"
                " ORDER BY rowid LIMIT ?",
                (_EXPIRED_AT_ONCE,),
            ).fetchall()
            decisions = [
                (*row[:3], data["signature"]) for row in oldest if (data := json.loads(row[3]))["time"] < before
            ]
            for decision, uid, serial, signature in decisions:
                self._db.execute("DELETE FROM decisions WHERE id = ?", (decision,))
                self._touch_page("decisions", uid, serial)
                self._expire_signature(uid, signature)
        return bool(runs or decisions)

    def _expire_signature(self, uid: int, signature: str) -> None:
        self._touch_signature(uid, signature)
        key = (uid, signature)
        if not self._db.execute("SELECT 1 FROM runs WHERE uid = ? AND signature = ?", key).fetchone():
            self._db.execute("DELETE FROM tunings WHERE uid = ? AND signature = ?", key)
            self._db.execute(
                "UPDATE signatures SET label = '' WHERE uid = ? AND signature = ? AND pinned_mib IS NULL", key
            )

    def forget_batches(self, before: str) -> None:
        with self._db:
            self._db.execute("DELETE FROM batches WHERE name < ?", (before,))

    def casualties(self) -> list[KilledRun]:
        """The latest, newest first."""
        with self._db:
            self._db.execute(
                "DELETE FROM casualties"
                " WHERE ended < (SELECT ended FROM casualties ORDER BY ended DESC LIMIT 1 OFFSET ?)"
                " OR ended < (SELECT max(ended) FROM casualties) - 3600",
                (MAX_CASUALTIES,),
            )
        return [
            codec.loads(KilledRun, b) for (b,) in self._db.execute("SELECT body FROM casualties ORDER BY ended DESC")
        ]

    def faults(self) -> list[Fault]:
        rows = self._db.execute("SELECT last, host, kind, count FROM faults ORDER BY host, kind")
        return [Fault(*row) for row in rows]

    def swapping(self) -> tuple[tuple[str, str], ...]:
        """Each server type, with what one of its hosts lacks for jobs to go below their demand, or else nothing."""
        return tuple(
            self._db.execute(
                "SELECT server_type, coalesce(min(lack || ' on ' || host), '') FROM nodes"
                " WHERE time > (SELECT max(time) FROM nodes) - ? GROUP BY server_type ORDER BY server_type",
                (NODE_SILENCE_S,),
            )
        )

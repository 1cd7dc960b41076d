"""The collector's SQLite database, on its own disk: every run and decision, and what is learned from them."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Optional

from jobcache import codec, optimum, predict
from jobcache.merge import merge_parts
from jobcache.predict import Knowledge
from jobcache.records import DecisionRecord, Fault, Forget, NodeState, Pin, Record, Run, Tuned
from jobcache.spool import NewerFormat

VERSION = 1
PAGE = 100
NODE_SILENCE_S = 3 * 86400  # after which a host no longer counts towards its server type

_SCHEMA = f"""
BEGIN;
CREATE TABLE batches (name TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE parts (run TEXT, part TEXT, body TEXT NOT NULL, PRIMARY KEY (run, part));
CREATE TABLE runs (
    id TEXT PRIMARY KEY, uid INTEGER NOT NULL, serial INTEGER NOT NULL, signature TEXT, server_type TEXT NOT NULL,
    decision TEXT, ended REAL NOT NULL, anchors INTEGER NOT NULL, evidence INTEGER NOT NULL, body TEXT NOT NULL);
CREATE UNIQUE INDEX runs_of_user ON runs (uid, serial);
CREATE INDEX runs_of_signature ON runs (uid, signature, server_type, ended);
CREATE INDEX evidence_of_signature ON runs (uid, signature, server_type, ended) WHERE evidence;
CREATE INDEX runs_of_decision ON runs (decision);
CREATE TABLE decisions (id TEXT PRIMARY KEY, uid INTEGER NOT NULL, serial INTEGER NOT NULL, body TEXT NOT NULL);
CREATE UNIQUE INDEX decisions_of_user ON decisions (uid, serial);
CREATE TABLE signatures (
    uid INTEGER, signature TEXT, label TEXT NOT NULL DEFAULT '', pinned_mib INTEGER,
    pinned_at REAL NOT NULL DEFAULT 0, forgotten_at REAL NOT NULL DEFAULT 0, knowledge TEXT,
    PRIMARY KEY (uid, signature)) WITHOUT ROWID;
CREATE TABLE tunings (
    uid INTEGER, signature TEXT, server_type TEXT, time REAL NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (uid, signature, server_type)) WITHOUT ROWID;
CREATE TABLE nodes (host TEXT PRIMARY KEY, server_type TEXT NOT NULL, time REAL NOT NULL, lack TEXT);
CREATE TABLE faults (host TEXT, kind TEXT, count INTEGER NOT NULL, last REAL NOT NULL, PRIMARY KEY (host, kind));
-- Changed since the last snapshot. Kept here so that a crash between storing and publishing loses nothing.
CREATE TABLE stale_signatures (uid INTEGER, signature TEXT, PRIMARY KEY (uid, signature)) WITHOUT ROWID;
CREATE TABLE stale_pages (kind TEXT, uid INTEGER, page INTEGER, PRIMARY KEY (kind, uid, page)) WITHOUT ROWID;
PRAGMA user_version = {VERSION};
COMMIT;
"""


class Store:
    def __init__(self, path: Path) -> None:
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        self._db = sqlite3.connect(path)
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise NewerFormat(path, version, VERSION)
        self._db.execute("PRAGMA journal_mode = WAL")
        if version == 0:
            self._db.executescript(_SCHEMA)

    def close(self) -> None:
        self._db.close()

    def add(self, batches: Iterable[tuple[str, Iterable[Record]]]) -> None:
        """Take in named batches, all or none. A batch that was taken in before is skipped."""
        with self._db:
            for name, records in batches:
                if self._db.execute("INSERT OR IGNORE INTO batches VALUES (?)", (name,)).rowcount:
                    for record in records:
                        self._add(record)

    def _add(self, record: Record) -> None:
        if isinstance(record, Run):
            self._add_run(record)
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

    def _add_run(self, part: Run) -> None:
        row = self._db.execute("SELECT serial, body FROM runs WHERE id = ?", (part.id,)).fetchone()
        run, serial = part, row[0] if row else self._next_serial("runs", part.uid)
        if row:  # parts are kept apart only for the runs that have several
            if not self._db.execute("SELECT 1 FROM parts WHERE run = ?", (part.id,)).fetchone():
                self._db.execute("INSERT INTO parts VALUES (?, ?, ?)", (part.id, json.loads(row[1])["part"], row[1]))
            self._db.execute("INSERT OR IGNORE INTO parts VALUES (?, ?, ?)", (part.id, part.part, codec.dumps(part)))
            bodies = self._db.execute("SELECT body FROM parts WHERE run = ?", (part.id,))
            run = merge_parts([codec.loads(Run, body) for (body,) in bodies])
        anchors = predict.is_usable(run) and not predict.saw_less(run)
        key = (run.id, run.uid, serial, run.signature, run.server_type, run.decision_id, run.ended, anchors)
        values = (*key, optimum.is_evidence(run), codec.dumps(run))
        self._db.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
        self._touch_page("runs", run.uid, serial)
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
        return 0 if last is None else int(last) + 1

    def _touch_page(self, kind: str, uid: int, serial: int) -> None:
        self._db.execute("INSERT OR IGNORE INTO stale_pages VALUES (?, ?, ?)", (kind, uid, serial // PAGE))

    def _touch_signature(self, uid: int, signature: str) -> None:
        self._db.execute("INSERT OR IGNORE INTO signatures (uid, signature) VALUES (?, ?)", (uid, signature))
        self._db.execute("INSERT OR IGNORE INTO stale_signatures VALUES (?, ?)", (uid, signature))

    def learn(self) -> list[tuple[int, str, Optional[str]]]:
        """Bring the changed signatures up to date, and return each with its Knowledge as JSON, or None."""
        changed = []
        with self._db:
            for uid, signature in self._db.execute("SELECT uid, signature FROM stale_signatures").fetchall():
                knowledge = self._knowledge(uid, signature)
                body = codec.dumps(knowledge) if knowledge.estimates or knowledge.pinned_mib else None
                self._db.execute(
                    "UPDATE signatures SET knowledge = ? WHERE uid = ? AND signature = ?", (body, uid, signature)
                )
                changed.append((uid, signature, body))
        return changed

    def _knowledge(self, uid: int, signature: str) -> Knowledge:
        label, pinned, since = self._db.execute(
            "SELECT label, pinned_mib, forgotten_at FROM signatures WHERE uid = ? AND signature = ?", (uid, signature)
        ).fetchone()
        estimates = (self._estimate(uid, signature, name, since) for name in self._server_types(uid, signature))
        return Knowledge(signature, label, tuple(filter(None, estimates)), pinned)

    def _estimate(self, uid: int, signature: str, server_type: str, since: float) -> Optional[predict.Estimate]:
        key, where = (uid, signature, server_type, since), "WHERE uid = ? AND signature = ? AND server_type = ?"

        def latest(count: int, which: str = "1") -> list[Run]:
            query = f"SELECT body FROM runs {where} AND ended > ? AND {which} ORDER BY ended DESC LIMIT {count}"
            return [codec.loads(Run, body) for (body,) in self._db.execute(query, key)][::-1]

        runs = latest(predict.WINDOW)
        if not runs:
            return None
        anchors = latest(1, "anchors") if any(map(predict.saw_less, runs)) else []
        tuned = self._db.execute(f"SELECT body FROM tunings {where} AND time > ?", key).fetchone()
        evidence = optimum.gather(
            list(filter(predict.is_usable, runs)),
            latest(optimum.WINDOW, "evidence"),
            tuned and codec.loads(Tuned, tuned[0]),
        )
        return replace(predict.estimate(server_type, runs, *anchors), evidence=evidence)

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

    def mark_published(self) -> None:
        with self._db:
            self._db.execute("DELETE FROM stale_signatures")
            self._db.execute("DELETE FROM stale_pages")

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

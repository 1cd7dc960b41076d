"""The collector under a cluster's load: a backlog from 1,000 writers, a steady flow, and 1,000,000 signatures.

The runs are made up, in the shape and size of a sidecar's. The shared directory is on the local disk.
"""

import collections
import contextlib
import json
import os
import random
import sqlite3
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial

from bench.measuring import finish, peak_mib, report
from jobcache.learning import r_predict
from jobcache.shared_fs import keys, spool
from jobcache.store import collector
from jobcache.store.database import Store
from jobcore import codec
from jobcore.files import make_directory
from jobcore.records import Usage
from support.deciding import estimate, made_up_run
from support.rig import Rig

WRITERS, USERS, KINDS_OF_A_USER, SIGNATURES = 1000, 1000, 10, 1_000_000
BATCH = 10  # what a node gathers in 5 s, when 1,000 of them end 2,000 jobs a second
USAGE = Usage(0, 612.345, 0, 12, 598.123, 10**9, 10**8, 10**8, 10**7, 1234.5, 321.5, *[0.123456] * 9, 0)
TEMPLATE = made_up_run(0, 0, usage=USAGE, cgroup="/system.slice/slurmstepd.scope/job_1234567", granted_mib=1500)
TEMPLATE = replace(TEMPLATE, timeline=tuple((10.5 * step, 100 * step) for step in range(12)))


class Writers:
    def __init__(self, places):
        marks = {
            "id": "@id",
            "part": "@id",
            "decision_id": "@id",
            "job_id": "@job",
            "hosts": ("@host",),
            "signature": "@kind",
        }
        text = codec.dumps(replace(TEMPLATE, **marks, uid=7001, started=7002, ended=7003))
        for old, new in {
            "{": "{{",
            "}": "}}",
            "@id": "{0}",
            "@job": "{1}",
            "@host": "node{2}",
            "@kind": "{3:016x}",
        }.items():
            text = text.replace(old, new)
        self._line = (
            '["run",' + text.replace("7001", "{4}").replace("7002", "{5:.3f}").replace("7003", "{6:.3f}") + "]\n"
        )
        self._spool, self._seeded, self.count = make_directory(places.spool), random.Random(1), 0

    def write(self, runs):
        for _ in range(runs // BATCH):
            writer, now, lines = self.count // BATCH % WRITERS, time.time(), []
            for _ in range(BATCH):
                self.count += 1
                user, name = self._seeded.randrange(USERS), self._seeded.randbytes(8).hex()
                kind = user * KINDS_OF_A_USER + self._seeded.randrange(KINDS_OF_A_USER)
                lines.append(self._line.format(name, self.count, writer, kind, 20_000 + user, now - 612, now))
            (self._spool / ".new").write_text(json.dumps({"jobfit_spool": 1, "records": BATCH}) + "\n" + "".join(lines))
            (self._spool / ".new").rename(self._spool / f"{time.time_ns():020d}-{writer:012x}.jsonl")


def ask(rig, query):
    with contextlib.closing(sqlite3.connect(rig.places.store)) as db:
        return db.execute(query).fetchone()[0]


def backlog(count):
    with tempfile.TemporaryDirectory() as directory, Rig(directory) as rig:
        rig.places.prepare()
        Store(rig.places.store).close()
        Writers(rig.places).write(count)
        os.sync()
        start = time.perf_counter()
        rig.start("collector")
        while any(os.scandir(rig.places.spool)) or ask(rig, "SELECT count(*) FROM stale_signatures"):
            time.sleep(0.5)
        taken, mib = time.perf_counter() - start, peak_mib(rig.services["collector"].pid)
        assert ask(rig, "SELECT count(*) FROM runs") == count
        return taken, mib, rig.places.store.stat().st_size / count


def shared_traffic():
    """The real writers' and collector's code, in this process, with every operation on the shared directory counted."""
    counts, written = collections.Counter(), collections.Counter()

    def count(event, arguments):
        if event in ("open", "os.rename", "os.remove", "os.listdir", "os.mkdir") and "/shared" in str(arguments[0]):
            counts[side] += 1
            if event == "os.rename" and "/snapshot/" in str(arguments[0]) and "/." in str(arguments[0]):
                written["users" if "/users/" in str(arguments[0]) else "learned"] += os.path.getsize(arguments[0])

    with tempfile.TemporaryDirectory() as directory, Rig(directory) as rig:
        places, side = rig.places, None
        places.prepare()
        writers, pace = Writers(places), collector.Pace()
        writers.write(50_000)
        collector.collect(places)
        sys.addaudithook(count)
        for _ in range(2):  # the first is the one that finds the spool
            spool.write_batch(places.outbox, [TEMPLATE])
            counts.clear()
            side = "writer"
            spool.ship(places.outbox, places)
        report("file operations of a writer, for each batch", counts["writer"])
        pace.note(pace.PAGE_BURST, 0, behind=False)
        start, before = time.monotonic(), writers.count
        with contextlib.closing(Store(places.store)) as store:
            while (elapsed := time.monotonic() - start) < 30:
                side = None
                writers.write(int(100 * elapsed) - (writers.count - before))
                side = "collector"
                collector.run_round(places, store, pace)
                time.sleep(collector.INTERVAL_S)
        side = None
        report(
            "at 100 runs a second: file operations of the collector, for each run",
            counts["collector"] / (writers.count - before),
        )
        for part, size in sorted(written.items()):
            report(f"  republished each minute, under {part}/", size / 2**20 * 60 / elapsed, "MiB")


def freshness():
    with tempfile.TemporaryDirectory() as directory, Rig(directory) as rig:
        rig.places.prepare()
        keys.shared_key(rig.places)
        Store(rig.places.store).close()
        body = codec.dumps(r_predict.Knowledge("@", "solve", (estimate("default", [TEMPLATE] * 20),)))
        with contextlib.closing(sqlite3.connect(rig.places.store)) as db, db:
            names = ((20_000 + n * USERS // SIGNATURES, f"{n:016x}") for n in range(SIGNATURES))
            rows = ((uid, name, body.replace("@", name)) for uid, name in names)
            db.executemany("INSERT INTO signatures (uid, signature, knowledge) VALUES (?, ?, ?)", rows)
        collector.collect(rig.places)
        rig.install().start("submit", "sidecar", "collector")
        waits = []
        for name in ("first", "second", "third", "fourth"):  # the first waits for the service to copy the snapshot
            submit = partial(rig.bsub, "-R", "rusage[mem=4000]", "sleep", "0.3", environment={"JOBFIT_SIGNATURE": name})
            for process in [rig.dispatch(submit()) for _ in range(3)]:
                process.wait()
            start = time.monotonic()
            while not submit().modify.get("LSB_SUB_RES_REQ"):
                time.sleep(0.2)
            waits.append(time.monotonic() - start)
        report("1,000,000 signatures: a new submit service has its copy within", waits[0], "s")
        report("  from a run's end until it sizes a submission, slowest of 3", max(waits[1:]), "s", at_most=30)


def main():
    (before_s, *_), (long_s, mib, stored), (after_s, *_) = map(backlog, (100_000, 1_000_000, 100_000))
    report("runs a second, of 1,000,000", 1_000_000 / long_s, at_least=2000)
    report(
        f"  time over the mean of 100,000 before and after ({before_s:.0f} s, {after_s:.0f} s)",
        2 * long_s / (before_s + after_s),
        "x",
        at_most=12,
    )
    report("  peak memory", mib, "MiB", at_most=300)
    report("  the store, for each run", stored, "B")
    freshness()
    shared_traffic()
    finish()


if __name__ == "__main__":
    main()

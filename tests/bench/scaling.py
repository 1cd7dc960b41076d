"""The CPU time for ten times the work, of each part that once cost more than that, and the memory of `report`.

python -m bench.scaling [PART...]
"""

import contextlib
import io
import os
import random
import sqlite3
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.collector import TEMPLATE, Writers
from bench.measuring import finish, report
from jobcache.accounting.tally import COLUMNS, Group
from jobcache.shared_fs import spool
from jobcache.store import collector
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobfit.cli import dispatch
from support.rig import Rig

# Quicker than collecting a million. Each copy has signatures of its own, which is the worst case for `report`.
COPY_RUNS = """
INSERT INTO runs SELECT id || :copy || 'c', uid, serial + 1000 * :copy, signature, server_type, NULL, ended, anchors,
    evidence, replace(body, '"signature":"', '"signature":"' || :copy || '-'), sample, family, pool
    FROM runs WHERE rowid <= 20000;
INSERT INTO tally_groups SELECT id + 20000 * :copy, uid, :copy || '-' || signature, {group} FROM tally_groups
    WHERE id <= 20000;
INSERT INTO tallies SELECT group_id + 20000 * :copy, ended, serial + 1000 * :copy, period, {tally} FROM tallies
    WHERE group_id <= 20000
""".format(group=", ".join(Group._fields[2:]), tally=", ".join(COLUMNS))


def command(places, *words):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert dispatch(["--state", str(places.state), "--policy", "default", *map(str, words)]) == 0


def runs(places, count):
    Writers(places).write(count)
    return partial(collector.collect, places)


def parts(places, count, host):
    each = (replace(TEMPLATE, part=f"{n:012x}", hosts=(host.format(n),), leads=n == 0) for n in range(count))
    spool.write_batch(places.spool, each)
    return partial(collector.collect, places)


def trickling_steps(places, count):
    def collect_each():
        for number in range(count):
            spool.write_batch(places.spool, [replace(TEMPLATE, part=f"{number:012x}", leads=False)])
            collector.collect(places)

    return collect_each


def imports(places, count):
    """Of an array whose elements all end within five minutes, beside as many measured ones."""
    now, uid = int(time.time()) - 1000, os.getuid()
    ends = [now + number * 300 // count for number in range(count)]
    measured = (replace(TEMPLATE, id=str(n), uid=uid, job_id=str(2 * n), ended=end) for n, end in enumerate(ends))
    spool.write_batch(places.spool, measured)
    collector.collect(places)
    rows = "".join(f"{number},s,60,{end},100\n" for number, end in enumerate(ends))
    (places.state / "log.csv").write_text(f"job,signature,elapsed,end,peak_mib\n{rows}")
    return partial(command, places, "import", places.state / "log.csv")


def queue(places, count, scheduler):
    """Jobs of differing sizes that all come at once, for ten nodes."""
    draw = random.Random(1).randint
    rows = (f"{1790000000 + n // 100},{draw(60, 5000)},{draw(100, 60000)},{draw(1, 8)}\n" for n in range(count))
    jobs, nodes = places.state / "jobs.csv", places.state / "nodes.csv"
    jobs.write_text("Submit,ActualDuration,ReqMem_mib,ReqCPUs\n" + "".join(rows))
    nodes.write_text("name,mem_gb,cpus\nn[01-10],64,16\n")
    return partial(command, places, "simulate", "--jobs", jobs, "--nodes", nodes, "--scheduler", scheduler)


def reports(places, count):
    runs(places, count)()
    return partial(command, places, "report")


PARTS = {
    "runs": (runs, 20_000),
    "steps": (partial(parts, host="node"), 3000),
    "trickling-steps": (trickling_steps, 200),
    "nodes": (partial(parts, host="node{}"), 1000),
    "import": (imports, 5000),
    **{name: (partial(queue, scheduler=name), 10_000) for name in ("best-fit", "fcfs", "sjf", "easy")},
    "report": (reports, 10_000),
}


def cpu_s(prepare, count):
    with tempfile.TemporaryDirectory() as directory:
        places = Places.of(Site(), Path(directory))
        places.prepare()
        work, start = prepare(places, count), time.process_time()
        work()
        return time.process_time() - start


def report_memory():
    with tempfile.TemporaryDirectory() as directory, Rig(directory) as rig:
        rig.places.prepare()
        Writers(rig.places).write(20_000)
        assert rig.jobfit("cache", "list").returncode == 0  # which collects them
        with contextlib.closing(sqlite3.connect(rig.places.store)) as db, db:
            for copy in range(1, 50):
                for statement in COPY_RUNS.split(";"):
                    db.execute(statement, {"copy": copy})
            assert db.execute("SELECT count(*) FROM runs").fetchone() == (1_000_000,)
        quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
        _, status, usage = os.wait4(
            os.posix_spawn(sys.executable, rig.command("report"), os.environ, file_actions=quiet), 0
        )
    assert status == 0
    report("report on 1,000,000 runs: peak memory", usage.ru_maxrss / 1024, "MiB", at_most=500)


def main(names):
    if not names or "memory" in names:  # first, since a child's peak starts from this process's size
        report_memory()
    for name in [name for name in PARTS if name in names or not names]:
        prepare, count = PARTS[name]
        cpu_s(prepare, count // 10)  # loads and compiles
        before, large, after = (cpu_s(prepare, size) for size in (count, 10 * count, count))
        times = f"{before:.2f}, {large:.2f}, {after:.2f} s"
        report(f"{name}: {10 * count:,} over {count:,} ({times})", 2 * large / (before + after), "x", at_most=12)
    finish()


if __name__ == "__main__":
    main(sys.argv[1:])

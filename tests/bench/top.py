"""`top` on 50,000 running jobs on 2,000 nodes, and a busy node's writes for it: python -m bench.top

The reports are made up, with curves as long as a sidecar's can be, and lie on the local disk.
"""

import os
import random
import subprocess
import tempfile
import time

from bench.measuring import finish, report
from jobcache.shared_fs import live
from jobcore.service import wire
from support import live as made_up
from support.rig import Rig

NODES, JOBS_EACH, USERS = 2000, 25, 800
WATCHED_S = 185


def fill(places):
    draw = random.Random(1)

    def curve(steps, top):
        return tuple((number * 2048.0, round(draw.uniform(0, top), 1)) for number in range(steps))

    shapes = curve(48, 9000), curve(32, 8), curve(32, 100)
    for number in range(NODES):
        host, jobs = f"node{number:04}", []
        for job_id in range(number * JOBS_EACH, (number + 1) * JOBS_EACH):
            gpus = {"gpus": 2, "gpu_util_pct": round(draw.uniform(0, 100), 1), "gpu_mem_mib": draw.randrange(80_000)}
            job = made_up.job(
                5_000_000 + job_id, 20_000 + draw.randrange(USERS), host, **(gpus if number % 4 == 0 else {})
            )
            jobs.append(
                job._replace(
                    decision_id=f"{draw.getrandbits(64):016x}",
                    started=round(time.time() - draw.uniform(0, 3e5), 3),
                    elapsed_s=round(draw.uniform(0, 3e5), 1),
                    used_cpus=round(draw.uniform(0, 8), 2),
                    used_mib=draw.randrange(16_000),
                    cpu_idle_s=round(draw.uniform(0, 1e5), 1) if draw.random() < 0.1 else 0,
                )
            )
        curves = [live.Curves(job.id, *shapes) for job in jobs]
        made_up.report(places, host, jobs, curves=curves, is_full=draw.random() < 0.5, interval_s=3600)


def seconds_of(command):
    began = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def answers(rig):
    fill(rig.places)
    for options in ([], ["--json"], ["--idle"], ["--user", "20001"]):
        times = sorted(seconds_of(rig.command("top", *options)) for _ in range(3))
        report(f"top {' '.join(options)}", times[1], "s", at_most=2)
    rig.start("submit")
    began = time.perf_counter()
    assert "result" in wire.call(rig.socket("submit"), {"op": "running", "uid": "20001"}, 30)
    report("the submit service's answer to a user's top", time.perf_counter() - began, "s", at_most=2)


def writes(rig):
    """Jobs start and end all the time, and each version of the node's file is counted."""
    rig.install().start("submit", "sidecar")
    path, versions, end = rig.places.live / "nodes" / os.uname().nodename, set(), time.monotonic() + WATCHED_S
    while time.monotonic() < end:
        rig.launch("sleep 10")
        time.sleep(1)
        if path.exists():
            versions.add(path.stat().st_mtime)
    times = sorted(versions)
    report(
        "shortest time between a busy node's writes", min(b - a for a, b in zip(times, times[1:])), "s", at_least=59.9
    )


if __name__ == "__main__":
    for part in (answers, writes):
        with tempfile.TemporaryDirectory() as scratch, Rig(scratch) as rig:
            rig.places.prepare()
            part(rig)
    finish()

"""A node of 200 MiB with twice the hot memory that it holds: in batches that fit, with the guard, and without."""

import shutil
import sys
import time

from bench.measuring import finish, in_guest, report, tell
from lab.guest import Machine
from support import workload as workload_source
from support.lab import CGROUPS, Node, rusage
from support.rig import Rig

JOBS, ROUNDS, PATIENCE = 8, 400, 2


def seconds_for(rig, count, patience_s=3600):
    """None if they are not through in time."""
    submissions = [rig.bsub(*rusage(200 // count), "/run/workload", "paced", 48, 100, 48, ROUNDS) for _ in range(count)]
    start = time.monotonic()
    jobs = [rig.dispatch(submission) for submission in submissions]
    while any(job.poll() is None for job in jobs):
        if time.monotonic() - start > patience_s:
            return None
        time.sleep(0.2)
    assert {job.returncode for job in jobs} == {0}
    return time.monotonic() - start


def inside():
    shutil.copy(workload_source.BINARY, "/run/workload")
    Node(CGROUPS / "jobfit").resize(200)
    with Rig("/run/guarded") as rig:
        rig.install().start("submit", "sidecar")
        batches_s, guarded_s = seconds_for(rig, JOBS // 2) + seconds_for(rig, JOBS // 2), seconds_for(rig, JOBS)
    with Rig("/run/unguarded", site={"node": {"guard": False}}) as rig:
        rig.install().start("submit", "sidecar")
        tell(batches_s=batches_s, guarded_s=guarded_s, unguarded_s=seconds_for(rig, JOBS, PATIENCE * batches_s))


def main(versions):
    for version in versions:
        (times,) = in_guest(Machine(version), "bench.guard")
        report(f"cgroup {version}: two batches that fit", times["batches_s"], "s")
        report(f"cgroup {version}: all at once, over that", times["guarded_s"] / times["batches_s"], "x", at_most=1.5)
        if times["unguarded_s"]:
            report(f"cgroup {version}: the same with no guard", times["unguarded_s"] / times["batches_s"], "x")
        else:
            report(f"cgroup {version}: with no guard, stopped unfinished at", PATIENCE, "x")
    finish()


if __name__ == "__main__":
    main(sys.argv[1:] or ["v2", "v1"])

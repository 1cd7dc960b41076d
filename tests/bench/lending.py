"""The sidecar's CPU time with 128 steady lowered jobs that do not all fit, beside an earlier release's in one guest."""

import argparse
import compileall
import os
import shutil
import subprocess
import time
from pathlib import Path

from bench.measuring import cpu_seconds, finish, in_guest, report, tell
from lab.guest import Machine
from support import workload as workload_source
from support.lab import POLICY, rusage
from support.rig import ROOT, Rig, wait_for

JOBS, ASKED_MIB, SETTLE_S, SPAN_S = 128, 1000, 30, 60
# Each job counts with 128 MiB from its start, which it never touches.
MACHINE = Machine("v2", memory_mib=20_000)


def share_of_a_core(source, name):
    """Of the sidecar, with the limits service if this release keeps that running."""
    os.environ["PYTHONPATH"] = source
    with Rig(f"/run/{name}", POLICY) as rig:
        services = ["sidecar", "limits"] if source == str(ROOT) else ["sidecar"]
        rig.install().start("submit", *services)
        submitted = rig.bsub("-q", "lowered", *rusage(ASKED_MIB), "/run/workload", "hold", 2, 3_600_000)
        for _ in range(JOBS):
            job = rig.dispatch(submitted)
            wait_for(lambda job=job: "workload" in os.readlink(f"/proc/{job.pid}/exe"))
        time.sleep(SETTLE_S)
        before = [cpu_seconds(rig.services[name].pid) for name in services]
        time.sleep(SPAN_S)
        shares = [(cpu_seconds(rig.services[name].pid) - cpu) / SPAN_S for name, cpu in zip(services, before)]
        fenced = sum(path.read_text() != "max\n" for path in Path("/sys/fs/cgroup/jobfit").glob("job-*/memory.high"))
        rig.end_jobs()
        time.sleep(10)
    return {"shares": shares, "fenced": fenced}


def inside(release):
    shutil.copy(workload_source.BINARY, "/run/workload")
    subprocess.run(["swapoff", "/dev/vda"], check=True)
    tell(release=share_of_a_core(release, "release"), present=share_of_a_core(str(ROOT), "present"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="a checkout of the release to compare with")
    release = parser.parse_args().release.resolve()
    for source in (release, ROOT):
        for package in source.glob("*/__init__.py"):
            compileall.compile_dir(package.parent, quiet=1)
    (figures,) = in_guest(MACHINE, "bench.lending", str(release))
    (earlier,), (sidecar, limits) = figures["release"]["shares"], figures["present"]["shares"]
    report("jobs that are fenced", figures["present"]["fenced"], at_least=JOBS)
    report("the release's sidecar", earlier * 100, "% of an emulated core")
    report("this sidecar, over that", sidecar / earlier, "x", at_most=1.5)
    report("this sidecar and the limits service, over that", (sidecar + limits) / earlier, "x", at_most=1.5)
    finish()


if __name__ == "__main__":
    main()

"""What the starter and the sidecar cost a node. It needs CAP_NET_ADMIN, and changes no cgroup."""

import subprocess
import tempfile
import time

from bench.measuring import BARE_PYTHON, cpu_seconds, finish, mean_and_error, peak_mib, report, side_by_side
from jobcache.shared_fs import following
from jobstarter.control import hotset_sampler
from jobstarter.kernel import procfs
from jobstarter.measure import hotset
from support import workload as workload_source
from support.rig import Rig

SHORT_PROCESSES, QUIET_JOBS, HOT_MIB = 100_000, 64, 4096


def starter(rig, workload):
    environment = {"PATH": "/usr/bin:/bin", "LSB_JOBID": "1", **rig.bsub("solve").environment}
    job, launcher = [workload, "hold", 1, 0], rig.hooks / "jobstarter"
    shell = " ".join(map(str, job))
    commands = [
        job,
        [launcher, "--", *job],
        ["/bin/sh", "-c", shell],
        ["/bin/sh", "-c", f"{launcher} --attach $$; {shell}"],
    ]
    # The rest lets the sidecar finish one job before the next command is timed.
    bare, alone, started, in_shell, attached = side_by_side([BARE_PYTHON, *commands], environment, 150, 0.02)
    report("python -I -S -c pass", bare * 1000, "ms")
    report("what the starter adds, over that: jobstarter COMMAND", (started - alone) / bare, "x", at_most=1.5)
    report("what the starter adds, over that: jobstarter --attach", (attached - in_shell) / bare, "x", at_most=1.5)


def storm(rig, workload):
    sidecar = rig.services["sidecar"].pid
    for name, program, target in (("/bin/true", ["/bin/true"], 3), ("a fork that only exits", [], None)):
        cpu = cpu_seconds(sidecar)
        job = rig.launch(workload, "storm", SHORT_PROCESSES, *program)
        job.wait()
        run = rig.finish(job)
        report(f"100,000 x {name}: missed", SHORT_PROCESSES + 1 - run.usage.tasks, at_most=0)
        share = (cpu_seconds(sidecar) - cpu) / run.usage.elapsed_s
        report(f"100,000 x {name}: the sidecar's share of their time", share * 100, "%", at_most=target)


def quiet(rig, workload):
    rig.stop("sidecar")
    sidecar = rig.start("sidecar").services["sidecar"].pid
    jobs = [rig.launch("-M", 4000, "-R", "rusage[mem=100]", workload, "hold", 20, 600_000) for _ in range(QUIET_JOBS)]
    time.sleep(45)
    for name in ("the sidecar's share of a core", "the same, with reports for follow_running"):
        cpu = cpu_seconds(sidecar)
        time.sleep(60)
        report(f"64 quiet jobs: {name}", (cpu_seconds(sidecar) - cpu) / 60 * 100, "%", at_most=0.5)
        following.set_wanted(rig.places, wanted=True)
    assert [len(each.jobs) for each in following.read_reports(rig.places).values()] == [QUIET_JOBS]
    report("64 quiet jobs: the sidecar's peak memory", peak_mib(sidecar), "MiB", at_most=40)
    for job in jobs:
        job.kill()
        job.communicate()


def hot_set(workload):
    """A job that never rests, all of it hot: the worst case. Stretches with and without a window take turns.

    The loss is too small to see over a whole interval between windows, so it is measured around the window.
    """
    job = subprocess.Popen([workload, "busy", str(HOT_MIB), "1000000"], stdout=subprocess.PIPE)

    def stretch(window):
        start = time.perf_counter()
        for action in (hotset_sampler.clear, hotset.read_referenced):
            if window:
                action([job.pid])
            for _ in range(15):
                job.stdout.readline()
        return time.perf_counter() - start

    stretch(False)
    loss_s, error_s = mean_and_error([stretch(True) - stretch(False) for _ in range(12)])
    interval_s = next(s for s in range(10_000) if hotset.Schedule().is_due(s, procfs.memory(job.pid).resident))
    job.kill()
    report("4 GiB job: time lost to one window", loss_s * 1000, f"ms (standard error {error_s * 1000:.0f})")
    report("4 GiB job: the shortest time between windows", interval_s, "s")
    report("4 GiB job: slowed by hot-set sampling", loss_s / interval_s * 100, "%", at_most=1)


def main():
    workload = workload_source.build()
    with tempfile.TemporaryDirectory() as directory, Rig(directory, site={"deadlines": {}}) as rig:
        rig.install().start("submit", "sidecar", "collector")
        for benchmark in (starter, storm, quiet):
            benchmark(rig, workload)
    hot_set(workload)
    finish()


if __name__ == "__main__":
    main()

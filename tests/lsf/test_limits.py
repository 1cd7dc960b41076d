"""Jobs near each kind of queue limit fare as they would without jobfit. The queues are those of lsb.queues here."""

import math
import re
import shlex

import pytest

from support.lsf import Lsf
from support.rig import Rig

RUNS, WAITS, REFUSED = "runs", "waits", "refused"
ONE_HOST = "-R 'span[hosts=1] rusage[mem=900]'"
COMMAND = "timeout $(cat seconds) sh -c 'while :; do :; done'; true"
CASES = {
    "-q jobfit_reserves": RUNS,
    "-q jobfit_reserves -M 3000": RUNS,
    "-q jobfit_reserves -R rusage[mem=200]": RUNS,
    "-q jobfit_reserves -R rusage[mem=201]": REFUSED,
    "-q jobfit_reserves -n 4 -R 'span[hosts=1] rusage[mem=200]'": RUNS,
    "-q jobfit_memlimit -M 3000 -R rusage[mem=3000]": RUNS,
    "-q jobfit_memlimit -M 3001 -R rusage[mem=3001]": REFUSED,
    f"-q jobfit_tasks {ONE_HOST}": RUNS,
    f"-q jobfit_tasks -n 1 {ONE_HOST}": REFUSED,
    f"-q jobfit_tasks -n 2 {ONE_HOST}": RUNS,
    f"-q jobfit_tasks -n 4 {ONE_HOST}": RUNS,
    f"-q jobfit_tasks -n 5 {ONE_HOST}": REFUSED,
    f"-q jobfit_runlimit {ONE_HOST}": RUNS,
    f"-q jobfit_runlimit -W 60 {ONE_HOST}": RUNS,
    f"-q jobfit_runlimit -W 61 {ONE_HOST}": REFUSED,
    f"-q jobfit_queue_slots -n 4 {ONE_HOST}": RUNS,
    f"-q jobfit_queue_slots -n 5 {ONE_HOST}": REFUSED,
    f"-q jobfit_user_slots -n 4 {ONE_HOST}": RUNS,
    f"-q jobfit_user_slots -n 5 {ONE_HOST}": REFUSED,
    f"-q jobfit_host_slots -n 4 {ONE_HOST}": RUNS,
    f"-q jobfit_host_slots -n 5 {ONE_HOST}": WAITS,
    f"-q 'jobfit_reserves jobfit_memlimit' {ONE_HOST}": RUNS,
    f"-n 8 {ONE_HOST}": RUNS,
    f"-n 5000 {ONE_HOST}": REFUSED,
    "-R rusage[mem=2000000]": WAITS,
}


@pytest.fixture(scope="module", params=["default", "lean"])
def lsf(request, tmp_path_factory):
    """A cluster whose jobfit has learned that COMMAND needs one CPU and a few MiB."""
    with Rig(tmp_path_factory.mktemp(request.param), request.param) as rig:
        cluster = Lsf(rig)
        cluster.policy = request.param
        (rig.directory / "seconds").write_text("3")
        jobs = [cluster.bsub("-n", 8, "-R", "span[hosts=1] rusage[mem=3000]", COMMAND) for _ in range(3)]
        runs = [cluster.finish(job) for job in jobs]
        rig.wait_until_learned(runs[0].signature, 3)
        (rig.directory / "seconds").write_text("0.01")
        yield cluster
        cluster.run("bkill", *cluster.submitted)
        assert "Traceback" not in "".join(map(rig.log, rig.services))


def submit_held(lsf, options, environment):
    """Return the job's id, or what bsub says if it refuses the job."""
    done = lsf.run("bsub", "-H", "-o", "/dev/null", *shlex.split(options), COMMAND, env=environment)
    if done.returncode:
        return done.stderr
    lsf.submitted.append(re.search(r"Job <(\d+)>", done.stdout)[1])
    return int(lsf.submitted[-1])


def fate(lsf, job):
    if isinstance(job, str):
        return REFUSED, job
    status, queue = re.search(r"Status <(\w+)>, Queue <(\w+)>", lsf.show(job)).groups()
    return {"DONE": RUNS, "PEND": WAITS}.get(status, status), queue


def granted(lsf, job):
    shown = lsf.show(job)
    tasks, mib = re.search(r"Started (\d+) Task", shown), re.search(r"Combined: .*rusage\[mem=(\d+)", shown)
    return int(tasks[1]), int(mib[1])


def host_mib(lsf):
    amount, unit = re.search(r" ([\d.]+)([MGT]) ", lsf.run("lshosts", "-w", lsf.host).stdout).groups()
    return float(amount) * 1024 ** "MGT".index(unit)


def test_a_job_near_a_limit_runs_waits_or_is_refused_as_without_jobfit(lsf):
    without = {**lsf.environment, "LSB_ESUB_METHOD": "none", "JOBFIT_TEST_STARTER": "true"}
    plain = {options: submit_held(lsf, options, without) for options in CASES}
    sized = {options: submit_held(lsf, options, lsf.environment) for options in CASES}
    jobs = [(job, CASES[options]) for each in (plain, sized) for options, job in each.items() if isinstance(job, int)]
    lsf.run("bresume", *(job for job, _ in jobs))
    for job in (job for job, expected in jobs if expected == RUNS):
        lsf.wait(job)
    lsf.wait(lsf.bsub("true"))  # so LSF has tried the others on an empty host
    fates = {options: fate(lsf, job) for options, job in plain.items()}
    assert {options: word for options, (word, _) in fates.items()} == CASES
    assert {options: fate(lsf, job) for options, job in sized.items()} == fates

    ran = {options: granted(lsf, sized[options]) for options, expected in CASES.items() if expected == RUNS}
    if lsf.policy == "lean":  # with no swap it keeps two thirds of its request, times that request's share of the host
        _, kept_mib = ran.pop("-q jobfit_memlimit -M 3000 -R rusage[mem=3000]")
        never_below_mib = 60
        assert kept_mib == max(math.ceil(2 / 3 * 3000 / host_mib(lsf) * 3000), never_below_mib)
    assert [options for options, (_, mib) in ran.items() if mib > 100] == [
        f"-q jobfit_runlimit -W 60 {ONE_HOST}",  # no time could be added
        f"-q 'jobfit_reserves jobfit_memlimit' {ONE_HOST}",  # or it would land in the first of them
    ]
    tasks = [ran[f"{options} {ONE_HOST}"][0] for options in ("-q jobfit_tasks", "-q jobfit_tasks -n 4", "-n 8")]
    assert tasks == {"default": [3, 4, 8], "lean": [2, 2, 1]}[lsf.policy]


def test_a_job_that_needs_more_than_its_queues_default_is_never_refused(lsf, workload):
    def submit():
        return lsf.bsub("-q", "jobfit_reserves", workload, "hold", 190, 1500)

    runs = [lsf.finish(job) for job in [submit() for _ in range(3)]]
    lsf.rig.wait_until_learned(runs[0].signature, 3)
    job = submit()
    run = lsf.finish(job)
    assert (run.requested.reservation_mib, run.granted.reservation_mib) == (200, 200)
    assert (lsf.rig.json("why", "--json", job)["changed_outside"], fate(lsf, int(job))[0]) == ([], RUNS)


def test_doctor_finds_that_lsf_tells_its_limits(lsf):
    said = lsf.rig.jobfit("doctor", env=lsf.environment).stdout
    assert ("LSF tells its limits on a job" in said, "lowers no job" in said) == (True, False), said

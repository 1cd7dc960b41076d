"""The sidecar ends a job only where the admin asks, and then as the scheduler would."""

import os
import signal
import subprocess
import sys

import pytest

from jobcore.records import Ending
from support.rig import Rig

HOLD = f"{sys.executable} -c 'import time; b = bytes([1]) * (80 << 20); time.sleep(1)' 2>/dev/null"
HOLD_LONG = HOLD.replace("sleep(1)", "sleep(20)")
POLICY = """
rules:
  - {name: learned, reservation: optimal}
  - {name: watched, match: {queue: shadow}, mode: shadow}
  - {name: bounded, match: {queue: bounded}, ceiling: 40MiB}
"""


def node_with(tmp_path_factory, site):
    with Rig(tmp_path_factory.mktemp("node"), POLICY, site) as rig:
        yield rig.install().start("submit", "sidecar", "collector")
        assert "Traceback" not in rig.log("sidecar")


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    yield from node_with(tmp_path_factory, {})


@pytest.fixture(scope="module")
def asking(tmp_path_factory):
    yield from node_with(tmp_path_factory, {"node": {"ceilings": True}})


def test_a_job_over_its_lsf_limit_is_left_to_lsf(stock):
    job = stock.launch("-M", 40, f"{HOLD}; echo survived")
    run = stock.finish(job)
    assert (job.returncode, job.output, run.ceiling_mib, run.actions) == (0, "survived\n", None, ())


def test_shadow_mode_kills_nothing_even_where_the_site_asks_for_ceilings(asking):
    job = asking.launch("-q", "shadow", "-M", 40, f"{HOLD}; echo survived")
    assert (asking.finish(job).actions, job.returncode, job.output) == ((), 0, "survived\n")


def test_a_tag_that_cannot_be_verified_gives_no_ceiling(asking):
    submitted = asking.bsub("-M", 40, f"{HOLD}; echo survived")
    job = asking.dispatch(submitted, {"JOBFIT_TAG": submitted.environment["JOBFIT_TAG"][:-4] + "0000"})
    assert (asking.finish(job).ceiling_mib, job.output) == (None, "survived\n")


def test_a_rule_can_ask_for_a_ceiling(stock):
    job = stock.launch("-q", "bounded", f"{HOLD_LONG}; echo survived")
    assert (stock.finish(job).ending, job.output) == (Ending.CEILING, "")


def test_a_job_over_its_ceiling_gets_lsfs_first_signal_and_is_told_why(asking):
    with open(asking.directory / "errors", "a+") as errors:
        # Python's own handler would put off a signal that comes while it fills the memory, until after its sleep.
        hold = HOLD_LONG.replace("import time;", "import signal, time; signal.signal(2, signal.SIG_DFL);")
        script = f"trap 'echo tidied; exit 9' INT; {hold}; echo survived"
        job = asking.launch(
            "-M", 40, script, stderr=errors, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        )
        assert (asking.finish(job).ending, job.returncode, job.output) == (Ending.CEILING, 9, "tidied\n")
        errors.seek(0)
        assert "passed its ceiling of 40 MiB. Ask for more memory." in errors.read()


def test_a_job_that_ignores_the_first_signal_gets_the_next(asking):
    job = asking.launch("-M", 40, f"trap '' INT; {HOLD_LONG}; echo survived")
    assert (asking.finish(job).ending, job.returncode, job.output) == (Ending.CEILING, -signal.SIGTERM, "")


def test_jobfit_run_fails_though_the_jobs_trap_ends_well(asking):
    done = asking.jobfit("run", "--", "bsub", "-M", 40, f"trap 'exit 0' TERM; {HOLD_LONG}")
    assert done.returncode == 128 + signal.SIGTERM


def test_a_limit_that_bmod_raised_or_removed_is_followed(asking):
    jobs = {}
    for job_id, ulimit in (("8", "ulimit -m 200000"), ("9", "true")):
        environment = {**asking.bsub("-M", 40, "x").environment, "LSB_JOBID": job_id, "PATH": os.defpath}
        job_file = f"{ulimit}; export LS_JOBPID=$$; {asking.hooks}/jobstarter --attach $$; {HOLD}"
        jobs[job_id] = subprocess.run(["sh", "-c", job_file], env=environment, start_new_session=True).returncode
    assert jobs == {"8": 0, "9": 0}
    assert [asking.job_history(job_id).run.ceiling_mib for job_id in jobs] == [196, None]

"""200 real sbatch calls, while another user floods the submit service."""

import pwd

import pytest

from support.flood import flooding

CALLS, AT_A_TIME = 200, 20  # with more at a time, the emulated slurmctld passes its MessageTimeout


@pytest.mark.long
def test_every_job_gets_the_policy(slurm):
    with slurm.shipped_deadlines(), flooding(slurm.rig.socket("submit"), pwd.getpwnam("bob").pw_uid, every=8):
        script = f"seq {CALLS} | xargs -P {AT_A_TIME} -I @ sbatch -Q --hold -J crowd --mem=100 --wrap 'solve @'"
        done = slurm.run("sh", "-c", script)
    comments = slurm.run("squeue", "-h", "-n", "crowd", "-O", "admin_comment:200").stdout.splitlines()
    slurm.run("scancel", "-n", "crowd")
    assert (done.returncode, [" jobfit=" in f" {comment}" for comment in comments]) == (0, [True] * CALLS), done

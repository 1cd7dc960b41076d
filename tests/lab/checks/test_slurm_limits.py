"""Slurm's own limits, raised back to the request. The site guest does this on cgroup v2; this also runs on v1."""

from pathlib import Path

import pytest

from jobcore.records import Ending, SchedulerLimits


@pytest.mark.parametrize("allowed_pct", [100, pytest.param(1000, marks=pytest.mark.long)])
def test_a_lowered_job_may_use_its_request_and_no_more(slurm, workload, allowed_pct):
    name = f"allowed-{allowed_pct}"
    work = f"{workload} hold $(cat {name}.$1) 9000 & sleep 5; srun true; wait $! && echo survived"
    script = slurm.script(f"#SBATCH --mem=300\n#JOBFIT signature={name}\n{work}")
    for size, mib in (("small", 5), ("large", 150), ("over", 400)):
        Path(f"/run/home/alice/{name}.{size}").write_text(str(mib))
    with slurm.constrained(allowed_pct):
        slurm.teach(script, "small")
        jobs = [slurm.sbatch("--hold", script, size) for size in ("large", "over")]
        assert all(int(slurm.show(job)["MinMemoryNode"].rstrip("M")) < 100 for job in jobs)
        slurm.run("scontrol", "release", ",".join(jobs))
        large, over = map(slurm.finish, jobs)
    assert (large.ending, large.ceiling_mib, slurm.output(jobs[0])) == (Ending.COMPLETED, 300, "survived\n")
    assert (over.ending, over.scheduler_limits) == (Ending.SCHEDULER_LIMIT, SchedulerLimits.CHANGEABLE)
    assert "survived" not in slurm.output(jobs[1])

"""A real client, which knows nothing of jobfit."""

import subprocess
import sys

from support.rig import as_user

WORKFLOW = """
import logging, math, operator, submitit

logging.disable()  # it warns on stdout that the lab has no sacct
executor = submitit.SlurmExecutor("logs")
executor.update_parameters(job_name="factorials", mem="1000", time=10)
jobs = executor.map_array(math.factorial, [5, 6, 7])
results = [job.result() for job in jobs]
print(jobs[0].job_id, flush=True)
input()
job = executor.submit(operator.add, results[0], results[1] + results[2])
print(job.job_id, job.result())
"""


def test_submitit_finishes_a_workflow_whose_last_job_is_resized(slurm):
    client = subprocess.Popen(
        [sys.executable, "-c", WORKFLOW],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd="/run/home/alice",
        **as_user("alice"),
    )
    first = slurm.rig.job_history(client.stdout.readline().strip()).run
    slurm.rig.wait_until_learned(first.signature, 3, first.uid)
    job, result = client.communicate("\n", timeout=300)[0].split()
    assert (client.returncode, int(result)) == (0, 120 + 720 + 5040)
    last = slurm.finish(job)
    assert last.usage.demand_mib < last.granted.reservation_mib < 200

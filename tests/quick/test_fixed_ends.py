"""A job whose end cannot be moved is not lowered, since time that it lost could not be given back."""

import pytest

from esub.request import HAS_DEADLINE, IN_ADVANCE_RESERVATION
from jobcache.learning.cpus import CpuNeed
from jobfit.logs.formats.submit_line import read_submit_line
from support.deciding import counter_for, decide, knowing

SBATCH, BSUB = "sbatch -c 8 --mem=8000 {} --wrap solve", "bsub -n 8 -R span[hosts=1] -R rusage[mem=8000] {} solve"
SERIAL = knowing(1000, cpu_need=CpuNeed(5, steady_extras=()))


@pytest.mark.parametrize(
    ("line", "option", "reason"),
    [
        (SBATCH, "--deadline=now+2hours", HAS_DEADLINE),
        (SBATCH, "--reservation=course", IN_ADVANCE_RESERVATION),
        (BSUB, "-t 18:00", HAS_DEADLINE),
        (BSUB, "-U 'alice#0'", IN_ADVANCE_RESERVATION),
    ],
)
def test_it_keeps_its_memory_and_its_cpus_and_the_steward_leaves_it(line, option, reason):
    assert decide(line.format(""), "lean", knowledge=SERIAL).decision.outcome.granted.cpus == 1
    record = decide(line.format(option), "lean", knowledge=SERIAL).decision
    assert (record.outcome.granted, record.outcome.kept_detail, record.context) == (record.requested, reason, None)


@pytest.mark.parametrize("match", ["{}", "{granted: {memory: {max: 2GiB}}}"])
def test_the_policy_puts_no_lowered_job_into_an_advance_reservation(match):
    policy = f"rules: [{{reservation: predicted}}, {{match: {match}, set: {{advance_reservation: small}}}}]"
    edits = decide(SBATCH.format(""), policy, knowledge=SERIAL).edits
    assert ("reservation" in edits) != ("min_mem_per_node" in edits)


@pytest.mark.parametrize(
    ("header", "hint", "is_lowered"),
    [("", ":", True), ("", ",deadline:", False), ("#SBATCH -t 5 --deadline=18:00\n", "", False)],
)
def test_slurmctld_learns_of_a_deadline_from_cli_filter_or_from_the_script(header, hint, is_lowered):
    message = {"op": "slurm", "script": f"#!/bin/sh\n{header}solve", "job.min_mem_per_node": "4000"}
    reply = counter_for("default", knowledge=SERIAL)({**message, "env.JOBFIT_HINT": hint})
    assert ("set.min_mem_per_node" in reply) == is_lowered


def test_a_job_from_scrontab_keeps_its_request():
    message = {"op": "slurm", "script": "#!/bin/sh\nsolve", "job.min_mem_per_node": "4000", "cron_job": "1"}
    assert "set.min_mem_per_node" not in counter_for("default", knowledge=SERIAL)(message)


def test_replay_sees_it_in_the_submit_line():
    lines = [f"sbatch {option} job.sh" for option in ("--deadline=18:00", "--reservation course", "-t 5")]
    assert [read_submit_line(line).asks.fixed_end for line in lines] == [HAS_DEADLINE, IN_ADVANCE_RESERVATION, None]

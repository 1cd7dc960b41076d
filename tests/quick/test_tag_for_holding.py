"""What the tag tells the node of a job that may have to wait: whether it can, and what is to be done with it."""

import pytest

from jobcore.records import Relatives, Reruns
from jobcore.resources import Resources
from jobcore.tag import MAX_LENGTH, VARIABLE, Controls, IoLimit, Keeping, OwnMemory, Tag
from support.deciding import ALICE, KEY, decide


def tag_of(line, policy="default", **more):
    return Tag.open(decide(line, policy, **more).environment[VARIABLE], KEY, ALICE.uid)


def rule(actions):
    return f"rules: [{{{actions}}}]"


@pytest.mark.parametrize(
    "line",
    [
        "sbatch -N 2 --wrap solve",
        "sbatch -N 1-4 --wrap solve",
        "sbatch -n 8 --wrap solve",
        "sbatch --gpus=2 --wrap solve",
        "sbatch -L ansys:2 --wrap solve",
        "srun --pty bash",
        "salloc",
        "bsub -n 8 solve",
        "bsub -n 8 -R span[ptile=4] solve",
        "bsub -R rusage[ansys=1] solve",
        "bsub -Is solve",
    ],
)
def test_a_job_with_other_hosts_a_licence_or_a_terminal_is_never_stopped(line):
    assert not tag_of(line).freezable


@pytest.mark.parametrize("line", ["sbatch -N 1 -n 8 --wrap solve", "bsub -n 8 -R span[hosts=1] solve", "bsub solve"])
def test_a_plain_job_on_one_host_can_wait_and_is_counted_on_to_finish(line):
    tag = tag_of(line)
    assert (tag.freezable, tag.lasting, tag.may_requeue) == (True, False, False)


def test_a_licence_that_the_policy_adds_counts():
    assert not tag_of("sbatch --wrap solve", rule("set: {licences: 'ansys:1'}")).freezable


@pytest.mark.parametrize("submit", ["sbatch --wrap", "bsub"])
@pytest.mark.parametrize(
    "command",
    [
        "dask worker tcp://head:8786",
        "ray start --block; $NEXT",
        "nextflow -log run.log run main.nf",
        "/opt/bin/snakemake --executor slurm -j 100",
        "python -m snakemake -j 10",
        "java -jar cromwell-87.jar run flow.wdl",
        "toil-cwl-runner flow.cwl",
        "id=$(sbatch --parsable --wait part.sh); merge",
        "bsub -K solve",
        "python -c 'import submitit'",
    ],
)
def test_a_worker_and_a_job_that_submits_others_are_not_counted_on_to_finish(submit, command):
    assert tag_of([*submit.split(), command]).lasting


def test_a_job_at_a_terminal_is_not_counted_on_to_finish():
    assert tag_of("srun solve").lasting
    assert tag_of("bsub -I solve").lasting


def test_a_program_in_another_language_may_submit_jobs(tmp_path):
    (tmp_path / "drive").write_text("#!/usr/bin/env python3\nimport os\nos.system('sbatch -W part.sh')\n")
    assert tag_of(["sbatch", "--wrap", str(tmp_path / "drive")]).lasting


@pytest.mark.parametrize(
    "command",
    [
        "# submit with sbatch\nsolve",
        "/data/nextflow/bin/solve .snakemake/in snakemake-work/in",
        "python -m snakemake --snakefile /w/Snakefile --target-jobs align:sample=a --allowed-rules align",
    ],
)
def test_a_task_of_a_workflow_or_a_mere_mention_waits_for_no_other_job(command):
    assert not tag_of(["sbatch", "--wrap", command]).lasting


@pytest.mark.parametrize(
    ("line", "policy", "consent"),
    [
        ("bsub -r solve", "default", True),
        ("bsub solve", rule("requeue: true"), True),
        ("bsub -r solve", rule("requeue: false"), False),
        ("sbatch --no-requeue --wrap solve", rule("requeue: true"), False),
        ("bsub -I solve", rule("requeue: true"), False),
    ],
)
def test_a_job_may_be_sent_back_only_with_consent(line, policy, consent):
    assert tag_of(line, policy).may_requeue is consent


def test_the_tag_of_a_large_job_with_every_control_still_opens():
    mib, seconds, name = 9_999_999, 9_999_960, "f" * 16
    amounts = Resources(9999, mib, mib, seconds, 999, gpus=999)
    controls = Controls(
        *(mib, True, mib, IoLimit(10**10, 10**10, 10**6, 10**6), 99999, True, mib, True, 0.25, True),
        *(OwnMemory(mib, "cpus", 1000, 100, Keeping.EXACT, 1000), 300, True, mib),
    )
    tag = Tag(
        *(name, 2**32 - 2, name, amounts, amounts, controls, False, False, True, seconds, 999999.9, 999999.9, True),
        *(Reruns(3600, 3600, 10), ((seconds, False),) * 12, "cpus", Relatives(name, name, name[:8]), 9999, "f" * 24),
        may_requeue=True,
        lasting=True,
    )
    assert len(tag.seal(KEY)) <= MAX_LENGTH
    assert Tag.open(tag.seal(KEY), KEY, tag.uid) == tag

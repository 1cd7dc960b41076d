"""What is particular to each scheduler's way of writing a request."""

import pytest

from jobcore.resources import ABSENT
from jobcore.site.model import LsfSite, Site, SlurmSite
from support.deciding import counter_for, decide, knowing

R, M, N = "LSB_SUB_RES_REQ", "LSB_SUB_RLIMIT_RSS", "LSB_SUB_NUM_PROCESSORS"


def rule(body):
    return f"rules: [{{name: r, {body}}}]"


def edits(line, policy="default", knowledge=None, **lsf):
    result = decide(line, policy, Site(lsf=LsfSite(job_description=False, **lsf)), knowledge)
    return {name: value for name, value in result.edits.items() if name != "admin_comment"}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("select[mem>4000] rusage[mem=4000] span[hosts=1]", "select[mem>100] rusage[mem=100] span[hosts=1]"),
        ("select[mem>9 && maxmem>4000] rusage[mem=4000]", "select[mem>9 && maxmem>4000] rusage[mem=100]"),
        ("mem>=4000 && avx2 rusage [ mem = 4000 ]", "mem>=100 && avx2 rusage [ mem = 100 ]"),
        ("select[mem>=4GB]rusage[mem=4GB/job]", "select[mem>=100MB]rusage[mem=100MB/job]"),
        ("rusage[mem=4000, lic=1:duration=2]", "rusage[mem=100, lic=1:duration=2]"),
        ("rusage[shmem=4000:mem=4000:duration=1h:decay=1]", "rusage[shmem=4000:mem=100:duration=1h:decay=1]"),
        ("rusage[mem=4000:a=1||mem=4000:b=1]", "rusage[mem=100:a=1||mem=100:b=1]"),
        ("rusage[a=1||b=1]", "rusage[mem=100:a=1||mem=100:b=1]"),
        ("rusage[lic=1:duration=2, tmp=5]", "rusage[mem=100,lic=1:duration=2, tmp=5]"),
        ("select[hname!='a[1]']", "select[hname!='a[1]'] rusage[mem=100]"),
        ('select[hname!="x"] rusage[mem=4000]', "select[hname!='x'] rusage[mem=100]"),
    ],
)
def test_lsf_requirements_are_edited_in_place_and_the_limit_is_kept(before, after):
    assert edits(["bsub", "-M", "4000", "-R", before, "solve"], knowledge=knowing(100)) == {R: after}


def test_memory_is_not_added_where_it_would_take_on_a_licences_duration():
    assert edits("bsub -R rusage[lic=1:duration=2] solve", knowledge=knowing(100)) == {}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("rusage[mem=9]", "SUB_RESET"),
        (
            "select[mem>9 && avx2] rusage[mem=9:duration=5, lic=1] span[hosts=1]",
            "select[avx2] rusage[ lic=1] span[hosts=1]",
        ),
    ],
)
def test_stripping_the_reservation_keeps_the_rest(before, after):
    assert edits(["bsub", "-R", before, "solve"], rule("reservation: strip")) == {R: after}


def test_teras_raises_the_tasks_in_the_order_that_lsf_needs_and_keeps_them_on_one_host():
    assert list(edits("bsub -n 1 -M 16384 solve", "teras").items()) == [
        (N, "16"),
        ("LSB_SUB_MAX_NUM_PROCESSORS", "16"),
        (R, "rusage[mem=16384] span[hosts=1]"),
        (M, "SUB_RESET"),
    ]


def test_raising_tasks_at_a_per_task_site_does_not_multiply_memory():
    policy = rule("ratio: {memory_per_cpu: 1GiB}")
    changed = edits("bsub -M 16384 -R rusage[mem=16384] solve", policy, reserve_per="task", limit_per="task")
    assert (changed[N], changed[R], changed[M]) == ("16", "rusage[mem=1024] span[hosts=1]", "1024")


def test_a_select_on_the_total_follows_a_per_task_reservation():
    line = "bsub -n 4 -R 'select[mem>=4000] rusage[mem=1000]' solve"
    assert edits(line, knowledge=knowing(101), reserve_per="task") == {R: "select[mem>=104] rusage[mem=26]"}


@pytest.mark.parametrize(
    ("unit", "requirement", "limit"),
    [("KB", "rusage[mem=100]", "102400"), ("MB", "rusage[mem=100]", "100"), ("GB", "rusage[mem=0.109375]", "1")],
)
def test_values_are_written_in_the_sites_unit_rounded_up_and_never_zero(unit, requirement, limit):
    assert edits("bsub solve", rule("reservation: 100MiB, memory_limit: 100MiB"), unit=unit) == {
        R: requirement,
        M: limit,
    }


def test_a_hard_limit_stays_hard():
    assert edits("bsub -M 5000! solve", rule("memory_limit: 1GiB")) == {M: "1024!"}


def test_a_compound_requirement_is_left_whole_and_counted():
    parm = 'LSB_SUB_RES_REQ="1*{rusage[mem=9]} + 3*{rusage[mem=2]}"\nLSB_SUB_RLIMIT_RSS=9\n'
    assert R not in counter_for("teras")({"op": "lsf", "parm": parm})["modify"]
    assert M not in counter_for("teras")({"op": "lsf", "parm": parm})["modify"]


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ("--mem=4G", {"min_mem_per_node": "100"}),
        ("-n 2 -c 3 --mem-per-cpu=1G", {"min_mem_per_cpu": "17"}),
        ("-N 1 --gpus=2 --mem-per-gpu=4G", {"mem_per_tres": "gres:gpu:50"}),
        ("--mem=0", {}),
        ("", {}),
        ("--exclusive --mem=4G", {}),
        ("--mem=4G : --mem=4G", {}),
    ],
)
def test_slurm_keeps_the_kind_of_memory_option(options, changed):
    assert edits(f"sbatch {options} --wrap solve", knowledge=knowing(100)) == changed


def test_slurm_changes_all_three_cpu_fields():
    changed = edits("sbatch -N 1 -n 2 --mem=5G --wrap solve", "teras")
    assert changed == {"cpus_per_task": "3", "min_cpus": "6", "pn_min_cpus": "3", "min_mem_per_node": "6144"}


def test_srun_is_rejected_and_not_shrunk_since_its_step_would_fail():
    assert decide("srun -c 8 solve", rule("max: {cpus: 2}, over_max: clamp")).decision.outcome.rejected


def test_without_cli_filter_a_job_that_hands_its_memory_on_keeps_it():
    message = {"op": "slurm", "job.min_mem_per_node": "4000", "script": "#!/bin/sh\nsrun --mem=4000 solve\n"}
    counter = counter_for("default", knowledge=knowing(100))
    assert "set.min_mem_per_node" not in counter(message)
    assert counter({**message, "env.JOBFIT_HINT": ":"})["env.JOBFIT_RESIZED"] == "4000:100:0"


@pytest.mark.parametrize(
    ("line", "policy", "ceiling"),
    [
        ("bsub -M 4000 -R rusage[mem=3000] solve", "default", 4000),
        ("bsub -R rusage[mem=3000] solve", "default", None),
        ("bsub -M 4000 solve", "swap", None),
        ("bsub -M 4000 solve", "observe", None),
        ("bsub -M 4000 solve", rule("reservation: optimal, memory_limit: strip, ceiling: 1.5x"), 6000),
        ("bsub -M 4000 solve", rule("reservation: optimal, memory_limit: reservation"), 100),
        ("sbatch --mem=3000 --wrap solve", "default", None),
        ("sbatch --mem=3000 --wrap solve", rule("reservation: optimal, memory_limit: reservation"), 100),
        ("sbatch --mem=3000 --wrap solve", "swap", None),
    ],
)
def test_the_ceiling(line, policy, ceiling):
    outcome = decide(line, policy, knowledge=knowing(100)).decision.outcome
    assert outcome.ceiling_mib == ceiling
    assert line.startswith("bsub") or outcome.granted.limit_mib is ABSENT


def test_where_slurm_constrains_memory_the_request_stays_the_ceiling():
    site = Site(slurm=SlurmSite(constrain_ram=True))
    outcome = decide("sbatch --mem=3000 --wrap solve", site=site, knowledge=knowing(100)).decision.outcome
    assert (outcome.granted.reservation_mib, outcome.ceiling_mib) == (100, 3000)

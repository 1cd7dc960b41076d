"""GPUs in every spelling, and the rules that bound them or give them CPUs."""

import pytest

from jobcore.resources import ABSENT, UNKNOWN
from jobcore.site.model import LsfSite, Site
from jobfit.output.views import decision_json
from support.deciding import counter_for, decide, knowing

CLAMP = "rules: [{max: {gpus: 4}, over_max: clamp, ratio: {cpus_per_gpu: 2}}]"


def line(options):
    return f"{options} solve" if options.startswith(("bsub", "srun")) else f"sbatch {options} --wrap solve"


@pytest.mark.parametrize(
    ("options", "gpus", "types"),
    [
        ("", ABSENT, ""),
        ("--gres=gpu", 1, ""),
        ("--gres=gpu:0", ABSENT, ""),
        ("--gres=none", ABSENT, ""),
        ("--gres=gpumem:10G,tmp:5", ABSENT, ""),
        ("--gres=gpu:a100", 1, "a100"),
        ("--gres=tmp:5,gpu:a100:2", 2, "a100"),
        ("--gres=gpu:1g.5gb:3", 3, "1g.5gb"),
        ("--gres=gpu:2080ti:1,gpu:v100:2", 3, "2080ti v100"),
        ("--gres=gpu:2080:8", 8, "2080"),
        ("--gpus=3090:2", 2, "3090"),
        ("-n 16 --ntasks-per-gpu=2", 8, ""),
        ("-N 3 --gres=gpu:2", 6, ""),
        ("-n 8 --gres=gpu:2", UNKNOWN, ""),
        ("-G 4", 4, ""),
        ("--gpus=h100:4 -N 2", 4, "h100"),
        ("--gpus=a100:2,v100:1", 3, "a100 v100"),
        ("-N 2 --gpus-per-node=a40:2 --gres=tmp:5", 4, "a40"),
        ("-n 3 --gpus-per-task=2", 6, ""),
        ("-N 1 --sockets-per-node=2 --gpus-per-socket=2", 4, ""),
        ("-n 2 --tres-per-task=cpu=4,gres/gpu:a100=1", 2, "a100"),
        ("bsub", ABSENT, ""),
        ("bsub -gpu -", 1, ""),
        ("bsub -gpu mode=exclusive_process", 1, ""),
        ("bsub -gpu num=0", ABSENT, ""),
        ("bsub -gpu num=2:gmodel=TeslaV100_SXM2_32GB-32G:j_exclusive=yes", 2, "TeslaV100_SXM2_32GB"),
        ("bsub -n 8 -R span[ptile=4] -gpu num=2", 4, ""),
        ("bsub -n 8 -R span[hosts=1] -gpu num=2/host", 2, ""),
        ("bsub -n 8 -gpu num=2", UNKNOWN, ""),
        ("bsub -n 3 -gpu num=2/task", 6, ""),
        ("bsub -R rusage[mem=100:ngpus_physical=2:gmodel=K80#12G]", 2, "K80"),
        ("bsub -n 4 -R rusage[ngpus_physical=1/task]", 4, ""),
        ("bsub -R rusage[ngpus_excl_p=1.00]", 1, ""),
    ],
)
def test_count_and_type(options, gpus, types):
    decision = decide(line(options)).decision
    assert (decision.requested.gpus, decision.outcome.granted.gpus, decision.gpu_types) == (
        gpus,
        gpus,
        (*types.split(),),
    )
    assert decision_json(decision)["granted"]["gpus"] == (gpus if isinstance(gpus, int) else None)


@pytest.mark.parametrize("tres", ["gpu:a100:2", "gres:gpu:a100:2", "gres/gpu:a100:2", "gres/gpu:a100=2"])
def test_each_release_of_slurm_is_answered_in_its_own_spelling(tres):
    policy = "rules: [{match: {gpu_type: a100}, max: {gpus: 1}, over_max: clamp}]"
    message = {"op": "slurm", "script": "solve", "job.tres_per_job": tres, "env.SLURM_GPUS": "a100:2"}
    reply = counter_for(policy)(message)
    assert (reply["set.tres_per_job"], reply["env.SLURM_GPUS"]) == (tres[:-1] + "1", "a100:1")


def test_a_site_that_reserves_for_each_task_counts_gpus_so():
    site = Site(lsf=LsfSite(reserve_per="task"))
    assert decide("bsub -n 3 -gpu num=1 solve", site=site).decision.requested.gpus == 3


@pytest.mark.parametrize(
    ("options", "gpus", "cpus", "edit"),
    [
        ("-c 9", ABSENT, 9, None),
        ("--gres=gpu:2 -c 9", 2, 9, None),
        ("--gres=gpu:2", 2, 4, ("cpus_per_task", "4")),
        ("-N 1 -n 3 --gres=gpu:2", 2, 6, ("cpus_per_task", "2")),
        ("--gres=gpu:2 -n 4 --ntasks-per-node=2", UNKNOWN, 8, ("cpus_per_task", "2")),
        ("-G 3 --cpus-per-gpu=1", 3, 6, ("cpus_per_tres", "gres:gpu:2")),
        ("--gres=tmp:5,gpu:a100:8", 4, 8, ("tres_per_node", "tmp:5,gpu:a100:4")),
        ("-N 3 --gres=gpu:2", 3, 6, ("tres_per_node", "gpu:1")),
        ("-n 2 --gpus-per-task=3", 4, 8, ("tres_per_task", "gres:gpu:2")),
        ("bsub -gpu num=8:mode=shared", 4, 8, ("LSB_SUB4_GPU_REQ", "num=4:mode=shared")),
        ("bsub -R rusage[ngpus_physical=8]", 4, 8, ("LSB_SUB_RES_REQ", "rusage[ngpus_physical=4] span[hosts=1]")),
        ("bsub -n 2 -gpu num=1/task", 2, 2, None),  # more tasks would take more GPUs
    ],
)
def test_gpus_are_clamped_and_cpus_follow(options, gpus, cpus, edit):
    result = decide(line(options), CLAMP)
    assert (result.decision.outcome.granted.gpus, result.decision.outcome.granted.cpus) == (gpus, cpus)
    assert edit in result.edits.items() if edit else not result.decision.outcome.changes


@pytest.mark.parametrize(
    "options",
    [
        "-N 5 --gres=gpu:1",
        "-G 8 --mem-per-gpu=1G",
        "-G 8 --cpus-per-gpu=2",
        "--gres=gpu:a:3,gpu:b:3",
        "-n 9 --gres=gpu:5",
        "srun -G 8",
    ],
)
def test_gpus_that_cannot_be_clamped_are_refused(options):
    assert "above the maximum of 4" in decide(line(options), CLAMP).decision.outcome.rejected


def test_gpus_for_each_host_follow_a_cap_on_hosts():
    policy = "rules: [{max: {hosts: 1}, ratio: {cpus_per_gpu: 8}}]"
    granted = decide(line("-n 2 --gres=gpu:2"), policy).decision.outcome.granted
    assert (granted.hosts, granted.gpus, granted.cpus) == (1, 2, 16)


def test_the_memory_ratio_follows_the_gpu_ratio_and_off_cancels_both():
    policy = "rules: [{ratio: {cpus_per_gpu: 4, memory_per_cpu: 1GiB}}, {match: {name: free}, ratio: off}]"
    granted = decide(line("-G 2 -N 1"), policy).decision.outcome.granted
    assert (granted.cpus, granted.reservation_mib) == (8, 8192)
    assert decide(line("-G 2 -J free"), policy).decision.outcome.changes == ()


def test_a_gpu_job_gets_a_learned_reservation_in_its_own_notation():
    result = decide(line("-N 1 -G 2 --mem-per-gpu=8G"), knowledge=knowing(1000))
    assert result.edits["mem_per_tres"] == "gres:gpu:500"

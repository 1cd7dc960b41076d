"""Node-hours count GPUs in `replay` and `simulate`, and a GPU job keeps the CPUs that feed them."""

import csv

import pytest

from jobcore.site.model import ServerType, Site
from support.learning_cluster import SOLVE, Cluster, lean

HEADER = "job,user,command,submit,elapsed_s,cpus,gpus,request_mib,peak_mib,%cpu\n"
TRAIN = "sbatch -c 8 --gres=gpu:1 --mem=8000 -t 60 --wrap train"


def log(jobfit, gpus):
    """Four jobs of an hour, one after another, which use one of their 16 CPUs and little of their memory."""
    rows = (f"j{n},ann,train,{1_700_000_000 + 7200 * n},3600,16,{gpus},32768,1000,100\n" for n in range(4))
    return jobfit.file("log.csv", HEADER + "".join(rows))


@pytest.mark.parametrize("policy", ["default", "lean"])
def test_a_job_that_holds_all_gpus_of_a_node_shows_no_saving(jobfit, policy):
    figures = jobfit.json("replay", "--policy", policy, "--node", "32:128GiB:4", log(jobfit, 4))
    assert figures["all_requested_node_hours"] == figures["all_node_hours"] == figures["bound_node_hours"] == 4
    assert figures["node"] == {"cpus": 32, "memory_mib": 131072, "gpus": 4}


def test_a_job_keeps_the_cpus_that_go_with_its_gpus(jobfit):
    figures = jobfit.json("replay", "--policy", "lean", "--node", "32:128GiB:4", "--grants", "g.csv", log(jobfit, 1))
    assert (figures["all_requested_node_hours"], figures["all_node_hours"]) == (2, 0.5 + 3 * 0.25)
    with open(jobfit.directory / "g.csv") as file:
        assert [row["cpus"] for row in csv.DictReader(file)] == ["16", "8", "8", "8"]


def test_replay_says_when_it_cannot_count_gpus(jobfit):
    assert "the GPUs of 4 jobs are not counted" in jobfit("replay", log(jobfit, 4)).err
    done = jobfit("replay", "--node", "32:128GiB:4", log(jobfit, 4))
    assert "not counted" not in done.err
    assert "A node is 32 CPUs, 128 GiB and 4 GPUs." in done.out


@pytest.mark.parametrize("options", [(), ("--apply-policy",)])
def test_simulate_counts_gpus_and_waits_for_them(jobfit, options):
    nodes = jobfit.file("nodes.csv", "name,mem_gb,cpus,gpus\nn1,128,64,4\n")
    words = ("--jobs", log(jobfit, 4), "--nodes", nodes, "--load", "4", *options)
    figures = jobfit.json("simulate", "--policy", "lean", *words)
    assert (figures["job_node_hours"], figures["max_wait_s"]) == (4, 3 * 1800)


def test_a_gpu_job_keeps_the_cpus_for_its_bursts(tmp_path):
    cluster, bursts = Cluster(tmp_path), ((0.5, 90), (6.0, 10))
    cluster.policy = lean()
    cluster.run(SOLVE, profile=bursts)
    cluster.run(TRAIN, profile=bursts)
    assert (cluster.granted(SOLVE)[0], cluster.granted(TRAIN)[0]) == (1, 5)


def test_the_prior_takes_no_cpus_from_a_gpu_job(tmp_path):
    cluster = Cluster(tmp_path)
    cluster.run(SOLVE, times=3)
    assert (cluster.granted(SOLVE.replace("solve", "other"))[0], cluster.granted(TRAIN)[0]) == (1, 8)


def test_the_hooks_leave_a_job_its_share_of_a_gpu_node(tmp_path):
    cluster = Cluster(tmp_path)
    cluster.site = Site(server_types=(ServerType("default", memory_mib=128_000, slots=16, gpus=4),))
    cluster.run(TRAIN)
    outcome = cluster.submit(TRAIN).outcome
    assert outcome.granted.cpus == 4
    assert "given its GPUs" in outcome.changes[-1].reason

"""CPUs, early values and relatives: from runs in the spool to what a submission gets."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from esub.request import Work
from esub.signature import imported
from jobcache.learning import cpu_profile
from jobcore.errors import InputError
from jobcore.records import SENT_BACK, Action, Ending, Forget
from jobcore.site.cluster import SlurmConfig
from jobcore.site.model import LsfSite, Site, SlurmSite
from support.deciding import ALICE, KEY, made_up_run, policy_of
from support.learning_cluster import BOB, CAROL, LSF, MALLORY, SERIAL, SLURM, SOLVE, Cluster, lean


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cluster(tmp_path / "state")


@pytest.mark.parametrize("asking", [SLURM, LSF])
@pytest.mark.parametrize(
    ("profile", "cpus"),
    [
        (SERIAL, 1),
        (((0.05, 100),), 1),
        (((3.0, 100),), 3),
        (((8.0, 100),), 8),
        (((16.0, 100),), 8),
        (((2.0, 100),), 2),
        (((0.0, 75), (8.0, 25)), 2),  # the same mean, in a burst that can borrow
        (((1.0, 1000), (8.0, 1)), 1),
        ((), 8),
    ],
)
def test_one_run_gives_the_cpus_of_its_mean_use(cluster, asking, profile, cpus):
    assert cluster.run(f"{asking} solve", profile=profile) == 8
    assert cluster.granted(f"{asking} solve") == (cpus, 1166)


def test_the_default_policy_keeps_cpus_and_waits_for_three_runs(cluster):
    cluster.policy = "default"
    cluster.run(SOLVE, times=2)
    assert cluster.granted(SOLVE) == (8, 8000)
    cluster.run(SOLVE)
    assert cluster.granted(SOLVE) == (8, 1316)
    assert cluster.granted(f"{SLURM} solve_--fast") == (8, 8000)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sbatch -N2 -c 8 --mem=8000 --wrap solve", "several hosts"),
        ("bsub -n 8 -R rusage[mem=8000] solve", "several hosts"),
        ("bsub -n 2 -R span[hosts=1] -R affinity[core(4)] -R rusage[mem=8000] solve", "lays out its tasks"),
        ("sbatch -c 8 --wrap solve", "names no memory"),
        ("sbatch --gpus=1 --cpus-per-gpu=8 --mem=8000 --wrap solve", "follow its GPUs"),
    ],
)
def test_jobs_that_keep_their_cpus(cluster, line, cause):
    cluster.run(line)
    record = cluster.submit(line)
    assert record.outcome.granted.cpus == record.requested.cpus
    assert cause in " ".join(record.outcome.notes)


@pytest.mark.parametrize(
    "line",
    [
        f"{SLURM} srun_-c8_solve",
        f"{SLURM} python_-m_snakemake_--executor_slurm-jobstep_--allowed-rules_map",
        f"{LSF} mpirun solve",
        "sbatch -c 8 --mem=8000 -t 2 --wrap solve",
    ],
)
def test_a_job_with_steps_or_a_tight_walltime_gets_less_of_both(cluster, line):
    cluster.site = Site(slurm=SlurmSite(config=SlurmConfig()))
    cluster.run(line)
    assert cluster.granted(line) == (1, 1166)


def test_a_job_on_several_hosts_gets_less_memory_and_keeps_its_cpus(cluster):
    cluster.site = Site(slurm=SlurmSite(config=SlurmConfig()))
    line = "sbatch -N 2 -n 4 -c 2 --mem=8000 --wrap mpirun_solve"
    cluster.run(line)
    assert cluster.granted(line) == (8, 1166)


@pytest.mark.parametrize(("tasks", "cpus"), [("-n 4 -c 2", 4), ("-n 8", 8)])
def test_the_number_of_tasks_never_changes(cluster, tasks, cpus):
    line = f"sbatch -N1 {tasks} --mem=8000 --wrap solve"
    cluster.run(line)
    assert cluster.granted(line)[0] == cpus


def test_memory_for_each_cpu_keeps_its_ceiling(cluster):
    cluster.site = Site(slurm=SlurmSite(config=SlurmConfig()))
    line = "sbatch -c 8 --mem-per-cpu=1000 --wrap solve"
    cluster.run(line)
    outcome = cluster.submit(line).outcome
    assert (outcome.granted.cpus, outcome.ceiling_mib) == (1, 8000)
    assert cluster.result.controls.own_memory.each_mib == 8000


def test_a_limit_for_each_task_keeps_its_total(cluster):
    cluster.site = Site(lsf=LsfSite(unit="MB", limit_per="task"))
    for line, expected in ((f"{LSF} -M 1000 solve", (1, 8000)), (f"{LSF} mesh", (8, None))):
        cluster.run(line)
        granted = cluster.submit(line).outcome.granted.to_json()
        assert (granted["cpus"], granted["mem_limit_mib"]) == expected


def test_the_ratio_still_holds(cluster):
    cluster.policy = lean(ratio={"memory_per_cpu": "1000MiB"})
    cluster.run(SOLVE)
    assert cluster.granted(SOLVE) == (2, 2000)


@pytest.mark.parametrize("borrows", [True, False])
def test_a_job_that_has_come_to_need_more_cpus_gets_them_as_such_runs_add_up(cluster, borrows):
    cluster.run(SOLVE, times=20)
    granted = [cluster.run(SOLVE, profile=((4.0, 100),), borrows=borrows) for _ in range(9)]
    assert granted == [1, 2, 2, 3, 3, 3, 3, 4, 4]


@pytest.mark.parametrize("borrows", [True, False])
def test_a_run_teaches_the_same_whether_or_not_it_lost_time_to_sharing(cluster, borrows):
    profile = ((1.0, 1000), (8.0, 2))
    assert [cluster.run(SOLVE, profile=profile, borrows=borrows) for _ in range(2)] == [8, 1]
    (estimate,) = cluster.mirror.lookup(ALICE.uid, cluster.submit(SOLVE).signature).estimates
    assert (estimate.elapsed_s, estimate.cpu_need.extra(1), estimate.cpu_need.mean_extras[0]) == (1002, 0.014, 0.014)


@pytest.mark.parametrize("ending", [Ending.SIGNALLED, Ending.UNKNOWN, Ending.COMPLETED])
def test_a_run_that_was_sent_back_while_it_waited_for_memory_is_a_lower_bound(cluster, ending):
    cluster.run(SOLVE, times=3)
    cluster.run(SOLVE, 3000, ending=ending, actions=(Action(50, SENT_BACK, ""),))
    assert cluster.granted(SOLVE) == (8, 8000)
    cluster.run(SOLVE, times=3)
    assert 3000 < cluster.granted(SOLVE)[1] < 8000


@pytest.mark.parametrize("ending", [Ending.SIGNALLED, Ending.COMPLETED])
def test_a_run_that_was_sent_back_before_it_began_teaches_nothing(cluster, ending):
    cluster.run(SOLVE, times=3)
    cluster.run(SOLVE, 1, ending=ending, actions=(Action(0, SENT_BACK, ""),))
    assert cluster.granted(SOLVE) == (1, 1166)


def test_a_time_out_for_time_that_was_not_credited_ends_the_experiment(cluster):
    cluster.policy = lean(reservation="keep")
    assert [cluster.run(SOLVE), cluster.run(SOLVE, profile=((2.0, 100),), ending=Ending.WALLTIME)] == [8, 1]
    assert cluster.run(SOLVE, profile=((2.0, 100),)) == 8


def test_cpus_that_a_cap_took_are_no_experiment(cluster):
    cluster.policy = lean(max={"cpus": 4}, over_max="clamp", reservation="keep")
    cluster.run(SOLVE, ending=Ending.FAILED, times=3)
    assert [cluster.run(SOLVE), cluster.run(SOLVE)] == [4, 1]


def test_deciding_again_changes_nothing(cluster):
    cluster.run("sbatch -c 8 --mem=100000 -t 60 --wrap solve", 100, ((2.5, 100),))
    assert cluster.granted("sbatch -c 8 --mem=100000 -t 60 --wrap solve") == (3, 2000)
    assert cluster.granted("sbatch -c 3 --mem=2000 -t 60 --wrap solve") == (3, 2000)


@given(st.lists(st.tuples(st.floats(0, 40), st.floats(0.1, 1e5)), min_size=1, max_size=6), st.integers(1, 32))
def test_fewer_cpus_never_cost_less_nor_more_than_in_proportion(profile, own):
    extras = cpu_profile.extra_times(profile, own, own)
    assert list(extras) == sorted(extras, reverse=True)
    assert all(0 < extra <= own / cpus - 1 + 0.001 for cpus, extra in zip(cpu_profile.COUNTS, extras))


@pytest.mark.parametrize("runs", [1, 2, 5])
def test_min_runs(cluster, runs):
    cluster.policy = lean(min_runs=runs)
    assert [cluster.run(SOLVE) for _ in range(runs + 1)] == [*[8] * runs, 1]
    assert cluster.granted(SOLVE)[1] < 8000


@pytest.mark.parametrize(("least", "mib"), [("off", 33), ("10%", 800), ("1GiB", 1024), ("1TiB", 8000)])
def test_never_below(cluster, least, mib):
    cluster.policy = lean(never_below=least)
    cluster.run(SOLVE, 10)
    assert cluster.granted(SOLVE)[1] == mib


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"min_runs": 0}, "1"),
        ({"min_runs": 500}, "20 or less"),
        ({"cpus": 4}, "predicted"),
        ({"share": "team"}, "project"),
        ({"never_below": "200%"}, "100%"),
        ({"never_below": 2}, "unit"),
    ],
)
def test_a_wrong_value_is_refused_with_the_remedy(keys, remedy):
    with pytest.raises(InputError, match=remedy):
        policy_of(lean(**keys))


def test_a_new_signature_starts_from_its_family_with_a_wider_margin(cluster):
    cluster.policy = lean()
    cluster.run(f"{SLURM} solve_--model_a", times=3)
    new = f"{SLURM} solve_--model_b"
    assert cluster.granted(new) == (1, 1514)
    assert "3 runs of its family" in cluster.submit(new).outcome.changes[0].reason
    assert cluster.granted(new, BOB) == cluster.granted(f"{SLURM} mesh") == (8, 8000)
    cluster.run(new, 100)
    assert cluster.granted(new) == (1, 187)


def test_a_job_that_was_killed_on_its_familys_value_gets_its_own_request(cluster):
    cluster.policy = lean()
    cluster.run(f"{SLURM} solve_--model_a", times=3)
    cluster.run(f"{SLURM} solve_--model_b", ending=Ending.NODE_FULL)
    cluster.run(f"{SLURM} solve_--model_c")
    assert cluster.granted(f"{SLURM} solve_--model_b") == (8, 8000)


def test_other_jobs_runs_do_not_size_a_job_whose_limit_follows_its_reservation(cluster):
    cluster.policy = lean(memory_limit="reservation", from_prior=True, share="site")
    cluster.run(f"{SLURM} solve_--model_a", times=3)
    assert cluster.granted(f"{SLURM} solve_--model_b") == cluster.granted(f"{SLURM} solve_--model_a", BOB) == (8, 8000)


def test_forgotten_runs_leave_their_family_and_their_pool(cluster):
    cluster.policy = lean(share="site")
    cluster.run(SOLVE, times=3)
    cluster.learn(Forget(time.time(), ALICE.uid, cluster.submit(SOLVE).signature))
    assert cluster.granted(SOLVE) == cluster.granted(SOLVE, BOB) == (8, 8000)


def test_a_family_that_a_sidecar_has_measured_lowers_a_job_under_slurms_limits(cluster):
    cluster.policy, cluster.site = lean(), Site(slurm=SlurmSite(config=SlurmConfig()))
    cluster.run(f"{SLURM} srun_solve_--model_a", times=3)
    assert cluster.granted(f"{SLURM} srun_solve_--model_b") == (1, 1514)


def test_a_snakemake_workflow_is_lowered_in_a_second_directory(cluster):
    def job(directory):
        return f"{SLURM} python_-m_snakemake_--snakefile_/{directory}/Snakefile_--allowed-rules_map"

    cluster.policy = lean()
    cluster.run(job("pilot"))
    assert cluster.submit(job("pilot")).signature != cluster.submit(job("study")).signature
    assert cluster.granted(job("study"))[1] == 1975


@pytest.mark.parametrize(
    ("share", "accounts", "shared"),
    [("user", "aa", False), ("project", "aa", True), ("project", "ab", False), ("site", "ab", True)],
)
def test_whose_runs_count(cluster, share, accounts, shared):
    cluster.policy = lean(share=share)
    cluster.run(f"sbatch -A {accounts[0]} -c 8 --mem=8000 --wrap solve", 1234)
    record = cluster.submit(f"sbatch -A {accounts[1]} -D /elsewhere -c 8 --mem=8000 --wrap solve", BOB)
    assert (record.outcome.granted.cpus, record.outcome.granted.reservation_mib) == ((1, 2432) if shared else (8, 8000))
    assert "1234" not in repr(record.outcome)
    assert cluster.mirror.of_user(BOB.uid, limit=10) == []
    assert len(cluster.mirror.of_user(ALICE.uid, limit=10)) == 1


@pytest.mark.parametrize(
    "spoil",
    [
        {"demand_mib": 1, "profile": ((0.01, 1),), "times": 25},
        {"demand_mib": 7900, "profile": ((8.0, 3000),)},
        {"demand_mib": 7900, "ending": Ending.SCHEDULER_LIMIT},
        {"ending": Ending.FAILED},
    ],
)
def test_one_user_does_not_spoil_a_pool(cluster, spoil):
    cluster.policy = lean(share="site")
    for user in (ALICE, CAROL):
        cluster.run(SOLVE, profile=((2.0, 100),), user=user)
    before = cluster.granted(SOLVE, BOB)
    cluster.run(SOLVE, user=MALLORY, **spoil)
    assert cluster.granted(SOLVE, BOB) == before == (2, 1975)


def test_a_variant_sizes_a_job_once_its_runs_show_that_it_matters(cluster):
    cluster.policy = "default"
    small, large, unseen = (f"{LSF} spectre {name}.scs" for name in ("bandgap", "pll", "adc"))
    for _ in range(20):
        cluster.run(small, 100)
        cluster.run(large, 2000)
    assert cluster.submit(small).signature == cluster.submit(large).signature
    assert (cluster.granted(small)[1], cluster.granted(large)[1]) == (120, 2089)
    assert cluster.granted(unseen)[1] > 2089


def test_variants_that_differ_by_chance_share_a_value(cluster):
    cluster.policy = "default"
    for name, demand_mib in zip("ababab", (100, 300, 900, 100, 500, 450)):
        cluster.run(f"{LSF} spectre {name}.scs", demand_mib)
    assert cluster.granted(f"{LSF} spectre a.scs") == cluster.granted(f"{LSF} spectre b.scs")


def test_what_was_learned_under_a_released_signature_is_kept(cluster):

    cluster.policy, line = "default", f"{LSF} xrun -f uart.f"
    identity = imported.without_files(Work("xrun -f uart.f", cwd=str(cluster.places.state.parent)))
    released = imported.sign(identity.earlier, KEY)
    asked = cluster.submit(line).requested
    assert cluster.submit(line).signature != released
    cluster.learn(
        *(
            made_up_run(1000, time.time() - 9 + at, signature=released, requested=asked, granted=asked)
            for at in range(3)
        )
    )
    assert cluster.granted(line) == (8, 1316)
    cluster.run(line, 100, times=3)
    assert cluster.granted(line) == (8, 146)


@pytest.mark.parametrize("size", [40, 3000, 200_000, 5 << 20, 8 << 30])
def test_a_larger_input_counts_alike_however_small_the_inputs_are(cluster, tmp_path, size):
    def job(times):
        with open(tmp_path / "amplifier.cir", "wb") as file:
            file.truncate(int(times * size))
        return f"{SLURM} ngspice_-b_amplifier.cir"

    cluster.policy = "default"
    cluster.run(job(1), 200, times=3)
    assert cluster.granted(job(0.5))[1] == cluster.granted(job(1))[1] == 276
    assert cluster.granted(job(1.5))[1] == pytest.approx(1.5 * 276, abs=1)
    assert [cluster.granted(job(times))[1] for times in (2.1, 6, 38)] == [8000] * 3


def test_a_pilots_value_grows_with_the_real_data(cluster, tmp_path):
    def job(mib):
        with open(tmp_path / "reads.fq", "wb") as file:
            file.truncate(mib << 20)
        return f"{SLURM} python_-m_snakemake_--allowed-rules_map_--wait-for-files_reads.fq_--force"

    cluster.run(job(84), 200, times=3)
    assert cluster.granted(job(84))[1] == 246
    assert cluster.granted(job(840))[1] == 2460

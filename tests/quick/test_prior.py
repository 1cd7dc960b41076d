"""The prior, runs that end badly or still run, and the time estimate: from the spool to what a submission gets."""

import time
from dataclasses import replace

import pytest

from esub.decision import recorded
from esub.decision.decide import decide
from esub.decision.inputs import build_inputs
from esub.policy.matching import Matcher
from jobcore.records import Ending, Forget, Kept, NodeState, StillRunning, Usage
from jobcore.schedulers import slurm_commands, slurm_time_min
from jobcore.site.cluster import Cluster as Scheduler
from jobcore.site.cluster import SlurmConfig
from jobcore.site.model import ServerType, Site, SlurmSite
from jobcore.tag import Tag
from support.deciding import ALICE, KEY, made_up_run, policy_of
from support.learning_cluster import BOB, CAROL, LSF, MALLORY, SLURM, SOLVE, Cluster, lean

NEW = f"{SLURM} mesh"
BY_PRIOR = (1, 1120)  # 12% of 8,000 MiB, with the margin
AS_ASKED = (8, 8000)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cluster(tmp_path / "state")


def teach(cluster, user=ALICE, demand_mib=960, **more):
    for program in ("align", "sort", "count"):
        cluster.run(f"{SLURM} {program}", demand_mib, user=user, **more)


@pytest.mark.parametrize("ending", [Ending.COMPLETED, Ending.FAILED, Ending.SIGNALLED, Ending.WALLTIME])
def test_a_new_kind_of_job_is_sized_from_its_users_other_jobs_however_they_ended(cluster, ending):
    teach(cluster, ending=ending)
    assert (cluster.granted(NEW), cluster.granted(NEW, BOB)) == (BY_PRIOR, AS_ASKED)
    assert "the prior: its user's jobs with this request" in cluster.submit(NEW).outcome.changes[0].reason
    assert cluster.granted("sbatch -c 32 --mem=80000 --wrap mesh") == (4, 11056)


def test_the_default_policy_has_no_prior(cluster):
    teach(cluster)
    cluster.policy = "default"
    assert cluster.granted(NEW) == AS_ASKED


def test_jobs_that_fail_at_once_give_no_prior(cluster):
    teach(cluster, demand_mib=1, ending=Ending.FAILED, profile=((1.0, 50),))
    assert cluster.granted(NEW) == AS_ASKED


def test_jobs_with_the_same_request_go_before_the_users_others(cluster):
    teach(cluster)
    for _ in range(3):
        cluster.run("sbatch -c 2 --mem=1000 --wrap busy", 800, ((2.0, 10_000),))
    assert cluster.granted(NEW) == BY_PRIOR
    assert cluster.granted("sbatch -c 8 --mem=9000 --wrap mesh") == (8, 8296)


def test_long_runs_weigh_more_than_many_short_ones(cluster):
    cluster.run(f"{SLURM} probe", 10, times=20)
    cluster.run(f"{SLURM} real", 4000, ((4.0, 50_000),))
    assert cluster.granted(NEW) == (4, 4616)


@pytest.mark.parametrize(
    "line",
    [f"{SLURM} jupyter_lab", f"{SLURM} dask_worker_tcp://head:8786", f"{LSF} -I solve", f"{LSF} $TOOL"],
)
def test_a_job_that_cannot_be_told_from_others_gets_the_prior_and_never_its_own_runs(cluster, line):
    teach(cluster)
    cluster.run(line, 10, ((1.0, 1),), times=3)
    record = cluster.submit(line)
    assert (record.outcome.granted.cpus, record.outcome.granted.reservation_mib) == BY_PRIOR
    assert (record.barrier, bool(record.why_no_signature), record.context.resizable) == (None, True, True)


@pytest.mark.parametrize(
    "line",
    ["srun -c 8 --mem=8000 mesh", "sbatch -c 8 --mem=8000 --deadline=now+1day --wrap mesh"],
)
def test_a_job_that_could_not_be_protected_gets_no_prior(cluster, line):
    teach(cluster)
    assert cluster.granted(line) == AS_ASKED


def test_the_prior_covers_the_heap_that_a_command_names(cluster):
    teach(cluster)
    assert cluster.granted(f"{SLURM} java_-Xmx4g_-jar_x.jar")[1] > 4096


def test_a_retry_with_more_memory_gets_no_prior(cluster):
    teach(cluster)
    cluster.run(NEW, ending=Ending.FAILED)
    assert cluster.granted("sbatch -c 8 --mem=16000 -t 60 --wrap mesh") == (8, 16000)


def test_the_sites_prior_takes_three_users_and_no_one_of_them_can_move_it(cluster):
    newcomer = replace(BOB, uid=2000)
    for user in (ALICE, BOB):
        teach(cluster, user)
    assert cluster.granted(NEW, newcomer) == AS_ASKED
    cluster.run(SOLVE, 960, user=CAROL)
    assert cluster.granted(NEW, newcomer) == BY_PRIOR
    for demand_mib, profile in ((1, ((0.01, 1e6),)), (8000, ((8.0, 1e8),))):
        teach(cluster, MALLORY, demand_mib, profile=profile, borrows=True)
        assert cluster.granted(NEW, newcomer) == BY_PRIOR
    assert cluster.mirror.of_user(newcomer.uid) == []
    assert "a typical user's jobs" in cluster.submit(NEW, newcomer).outcome.changes[0].reason


def test_forgotten_runs_leave_the_prior(cluster):
    cluster.run(SOLVE, 960, times=3)
    assert cluster.granted(NEW) == BY_PRIOR
    cluster.learn(Forget(time.time(), ALICE.uid, cluster.submit(SOLVE).signature))
    assert cluster.granted(NEW) == AS_ASKED


def test_under_slurms_limits_any_users_measured_job_shows_that_a_sidecar_is_there(cluster, jobfit):
    cluster.site = Site(slurm=SlurmSite(config=SlurmConfig()))
    rows = [f"{job},root,tool{job},600,8,8000,960,100\n" for job in range(3)]
    log = jobfit.file("log.csv", "job,user,command,elapsed_s,cpus,request_mib,peak_mib,%cpu\n" + "".join(rows))
    jobfit("--state", cluster.places.state, "import", log)
    cluster.learn()
    root = replace(ALICE, uid=0)
    assert cluster.submit(NEW, root).outcome.kept is Kept.NO_SIDECAR
    cluster.run(SOLVE, user=BOB)
    assert cluster.granted(NEW, root) == BY_PRIOR


def test_deciding_again_starts_from_the_users_own_request(cluster):
    teach(cluster)
    record = cluster.submit(f"{SLURM} jupyter_lab")
    request, identity = recorded.restore(record, cluster.site)
    rules = Matcher(policy_of("lean")).result_of(record.context.rules).enforced
    history = recorded.history_of(record, record.context, rules.actions, cluster.mirror.lookup, ())
    again = decide(request, rules, cluster.site, build_inputs(request, identity, rules.actions, history, now=None))
    assert again.outcome.granted == record.outcome.granted != record.requested


def test_a_lowered_job_that_submits_itself_again_is_not_lowered_twice(cluster):
    teach(cluster)
    assert cluster.granted(NEW) == BY_PRIOR
    cluster.environment = {"JOBFIT_TAG": cluster.result.environment["JOBFIT_TAG"]}
    assert cluster.granted("sbatch -c 1 --mem=1120 -t 60 --wrap mesh") == BY_PRIOR


def on_nodes(cpus, mib):
    return Site(server_types=(ServerType("default", slots=cpus, memory_mib=mib),))


def test_the_prior_lowers_only_what_frees_a_part_of_a_node(cluster):
    teach(cluster)
    cluster.site = on_nodes(16, 64_000)
    assert cluster.granted(NEW) == (1, 4000)
    cluster.site = on_nodes(128, 32_000)
    assert cluster.granted(NEW) == (4, 1120)
    cluster.site = on_nodes(8, 64_000)
    assert (cluster.granted(NEW), cluster.submit(NEW).outcome.kept) == ((1, 8000), Kept.FREES_NOTHING)
    cluster.learn(NodeState(time.time(), "node1", "default"))
    assert cluster.granted(NEW) == BY_PRIOR


@pytest.mark.parametrize("node", [(7, 64_000), (64, 7999)])
def test_a_job_that_fits_no_node_is_not_lowered_until_it_does(cluster, node):
    teach(cluster)
    cluster.site = on_nodes(*node)
    assert cluster.granted(NEW) == cluster.granted(f"{SLURM} sort") == AS_ASKED


@pytest.mark.parametrize(("node_mib", "mib"), [(8000, 5334), (16_000, 2667), (64_000, 1166)])
def test_with_no_swap_a_job_keeps_more_the_more_of_a_node_it_asks_for(cluster, node_mib, mib):
    cluster.site = on_nodes(8, node_mib)
    cluster.run(SOLVE)
    cluster.learn(NodeState(time.time() - 1, "node1", "default", "there is no swap"))
    assert cluster.granted(SOLVE)[1] == mib
    cluster.learn(NodeState(time.time(), "node1", "default"))
    assert cluster.granted(SOLVE)[1] == 1166


@pytest.mark.parametrize("ending", [Ending.WALLTIME, Ending.SIGNALLED])
def test_a_job_that_is_always_stopped_is_sized_unless_a_low_guess_would_kill_it(cluster, ending):
    cluster.policy = "default"
    cluster.run(SOLVE, ending=ending, times=5)
    assert cluster.granted(SOLVE) == (8, 1166)
    cluster.policy = "rules: [{reservation: predicted, memory_limit: reservation}]"
    assert cluster.granted(SOLVE) == AS_ASKED


@pytest.mark.parametrize("seconds", [5, 500])
def test_a_test_that_exits_with_1_ends_nothing_and_shows_a_lower_bound(cluster, seconds):
    cluster.run(SOLVE, times=3)
    cluster.run(SOLVE, 10, ((1.0, seconds),), ending=Ending.FAILED)
    assert cluster.granted(SOLVE) == (1, 1166)
    cluster.run(SOLVE, 2000, ((1.0, seconds),), ending=Ending.FAILED)
    assert cluster.granted(SOLVE) == (1, 2316)


def test_three_lowered_runs_that_fail_in_a_row_get_one_try_at_the_request(cluster):
    cluster.run(SOLVE)
    assert [cluster.run(SOLVE, ending=Ending.FAILED) for _ in range(9)] == [1, 1, 1, 8, 1, 1, 1, 1, 1]


def so_far(cluster, line, demand_mib, elapsed_s, name="long"):
    cluster.submit(line)
    tag = Tag.open(cluster.result.environment["JOBFIT_TAG"], KEY, ALICE.uid)
    of_tag = {field: getattr(tag, field) for field in ("signature", "requested", "granted", "own_cpus")}
    usage, at = Usage(elapsed_s=elapsed_s, demand_mib=demand_mib), time.time() - 20_000 + elapsed_s
    return made_up_run(0, at, Ending.SIGNALLED, id=name, usage=usage, cpu_profile=((1.0, elapsed_s),), **of_tag)


def test_a_long_job_teaches_while_it_runs_and_counts_once(cluster):
    def runs():
        return [each.runs for each in cluster.mirror.lookup(ALICE.uid, cluster.submit(SOLVE).signature).estimates]

    first, second, last = (so_far(cluster, SOLVE, mib, 3600 * mib // 1000) for mib in (1000, 2000, 3000))
    cluster.learn(StillRunning(first))
    assert cluster.granted(SOLVE) == (1, 1166)
    cluster.learn(StillRunning(second), StillRunning(first))
    assert (cluster.granted(SOLVE), runs()) == ((1, 2316), [1])
    cluster.learn(replace(last, ending=Ending.COMPLETED), StillRunning(second))
    assert (cluster.granted(SOLVE), runs()) == ((1, 3466), [1])


def test_long_jobs_that_still_run_feed_the_prior(cluster):
    cluster.learn(*(StillRunning(so_far(cluster, f"{SLURM} {name}", 960, 3600, name)) for name in "abc"))
    assert cluster.granted(NEW) == BY_PRIOR


def with_soft_limits(cluster):
    known = (Scheduler(name, no_time_estimate=None, for_past_jobs=True) for name in ("slurm", "lsf"))
    cluster.site = Site(clusters=tuple(known))


@pytest.mark.parametrize(
    ("asking", "written"), [(SLURM, "'set.time_min': '2'"), (LSF, "LSB_SUB3_RUNTIME_ESTIMATION=120")]
)
def test_the_scheduler_is_told_the_longest_run_and_the_limit_stays(cluster, asking, written):
    with_soft_limits(cluster)
    cluster.run(f"{asking} solve")
    outcome = cluster.submit(f"{asking} solve").outcome
    assert (outcome.estimate_s, outcome.granted.walltime_s, written in str(cluster.reply)) == (120, 3600, True)


def test_a_new_kind_of_job_gets_its_estimate_from_the_prior(cluster):
    with_soft_limits(cluster)
    teach(cluster)
    assert cluster.submit("sbatch --mem=100 -t 600 --wrap mesh").outcome.estimate_s == 17 * 60


@pytest.mark.parametrize(
    "line",
    [
        "sbatch -c 8 --mem=8000 -t 60 --time-min 30 --wrap solve",
        "sbatch -c 8 --mem=8000 --wrap solve",
        "sbatch -c 8 --mem=8000 -t 2 --wrap solve",
        "sbatch -c 8 --mem=8000 -t 60 --deadline=now+1day --wrap solve",
        f"{LSF} -We 30 solve",
    ],
)
def test_jobs_that_get_no_estimate(cluster, line):
    with_soft_limits(cluster)
    cluster.run(line)
    assert cluster.submit(line).outcome.estimate_s is None


def test_no_estimate_is_given_where_it_could_end_a_job(cluster):
    cluster.run(SOLVE)
    outcome = cluster.submit(SOLVE).outcome
    assert (outcome.estimate_s, "no time estimate" in " ".join(outcome.notes)) == (None, True)
    with_soft_limits(cluster)
    cluster.policy = lean()
    assert cluster.submit(SOLVE).outcome.estimate_s is None
    cluster.policy = "lean"
    cluster.learn(NodeState(time.time(), "node1", "default", no_credit="it may not"))
    assert cluster.submit(SOLVE).outcome.estimate_s is None


@pytest.mark.parametrize(
    ("parameters", "reservations", "is_soft"),
    [
        ("bf_continue", "", False),
        ("bf_continue,time_min_as_soft_limit", "No reservations in the system", True),
        ("time_min_as_soft_limit", None, False),
        ("time_min_as_soft_limit", "ReservationName=m StartTime=9999999999 EndTime=1 Flags=MAINT", False),
        ("time_min_as_soft_limit", "ReservationName=class StartTime=5 EndTime=9999999999 Flags=DAILY", False),
        ("time_min_as_soft_limit", "ReservationName=owned StartTime=5 EndTime=9999999999 Flags=SPEC_NODES", True),
        ("time_min_as_soft_limit", "ReservationName=jobfit-closed-n StartTime=9999999999 EndTime=1 Flags=", True),
    ],
)
def test_slurms_time_min_is_soft_only_with_the_option_and_no_reservation_ahead(
    monkeypatch, parameters, reservations, is_soft
):
    monkeypatch.setattr(slurm_commands, "query", lambda *_: reservations)
    assert (slurm_time_min.why_not_soft(Site(), f"SchedulerParameters     = {parameters}\n") is None) == is_soft

"""Walltime plans whose attempts each reserve the memory of their own phase: learned, decided and carried out."""

import random
import subprocess
import time
from dataclasses import replace

import pytest

from esub.pipeline import Pipeline
from esub.scheduler.queue import Queued, Stage
from jobcache.learning.r_predict import Knowledge
from jobcache.learning.samples import is_usable
from jobcache.learning.walltime import planning
from jobcache.learning.walltime.planning import START_S
from jobcache.shared_fs import ledger, off_switch, spool
from jobcache.shared_fs.mirror import Mirror
from jobcache.store import collector
from jobcore.records import CHECKPOINT, RESUMED, Action, Ending, Reruns, Usage
from jobcore.resources import Resources
from jobcore.site.model import Site, SlurmSite
from jobfit.admin.hook_templates import render
from jobfit.client.hook_emulation import read_submission, submit
from jobfit.client.service_client import plain_transport
from jobfit.context import Context
from jobfit.steward.restoring import restore
from support.deciding import ALICE, KEY, decide, estimate, made_up_run
from support.rig import ROOT
from support.stewarding import Cluster

POLICY = "rules: [{name: planned, reservation: predicted, walltime: planned}]"
RERUNS, CONSENT = Reruns(60, 30, 10), {"JOBFIT_RERUN": "checkpoint=60s,restart=30s"}
PHASES = ((0, 400), (3000, 3000), (6000, 800))
BSUB = "bsub -W 24:00 -M 4000 -R rusage[mem=4000] ./a"


def ran(seconds=9000, timeline=PHASES, ago=100, **more):
    ending, demand_mib = more.pop("ending", Ending.COMPLETED), max(mib for _, mib in timeline)
    fields = {"usage": Usage(0, seconds, demand_mib=demand_mib), "timeline": timeline, "reruns": RERUNS}
    asked = {"requested": Resources(1, 4000, walltime_s=86400), "granted": Resources(1, 4000)}
    return made_up_run(demand_mib, time.time() - ago, ending, **{**fields, **asked, **more})


def decided(line=BSUB, policy=POLICY, runs=None, **more):
    runs = runs or [ran() for _ in range(30)]
    learned = replace(estimate("default", runs), walltime=planning.plan(runs))
    return decide(line, policy, knowledge=Knowledge("any", estimates=(learned,)), environment=CONSENT, **more)


def test_each_attempt_has_the_memory_of_its_phase_and_the_limit_stays():
    outcome = decided().decision.outcome
    low, high, late, *_, whole = outcome.attempt_mib
    assert (400 < low < 550, 3000 < high == whole < 3200, 800 < late < 1050) == (True, True, True)
    assert (outcome.granted.reservation_mib, outcome.granted.limit_mib, outcome.attempts[-1]) == (
        low,
        4000,
        (86400, False),
    )


@pytest.mark.parametrize("seed", range(15))
def test_no_attempt_in_whole_minutes_meets_more_memory_than_it_has(seed):
    seeded = random.Random(seed)
    times = [0, *sorted(seeded.sample(range(100, 9000), 3))]
    timeline = tuple(zip(times, seeded.sample([100, 300, 900, 3000], 4)))
    outcome, saved_s = decided(runs=[ran(timeline=timeline) for _ in range(40)]).decision.outcome, 0
    for (request_s, checkpoint), mib in zip(outcome.attempts, outcome.attempt_mib or [outcome.granted.memory_mib] * 7):
        reached_s = saved_s + request_s - (RERUNS.restart_s if saved_s else 0)
        met = [held for (start, held), end in zip(timeline, [*times[1:], 9000]) if start < reached_s and end > saved_s]
        assert (request_s % 60, max(met, default=0) < mib) == (0, True)
        saved_s = reached_s - RERUNS.checkpoint_s - START_S if checkpoint else saved_s


def test_on_slurm_the_ceiling_is_the_request_and_the_epilog_learns_the_whole_memory():
    result = decided("sbatch -t 1-0 --mem=4000 --wrap ./a", site=Site(slurm=SlurmSite(constrain_ram=True)))
    outcome = result.decision.outcome
    assert (outcome.ceiling_mib, int(result.edits["min_mem_per_node"])) == (4000, outcome.attempt_mib[0])
    assert f"jobfit-mib-Node={outcome.attempt_mib[-1] | 1} " in result.edits["admin_comment"]


def test_the_policys_floor_holds_for_every_attempt():
    sizes = decided(policy=POLICY.replace("}", ", never_below: 1500MiB}")).decision.outcome.attempt_mib
    assert (sizes[0], sizes[2]) == (1500, 1500)


def test_a_request_that_just_covers_the_peak_is_still_lowered_for_the_other_phases():
    sizes = decided(BSUB.replace("4000", "3050")).decision.outcome.attempt_mib
    assert (sizes[0] < 550, sizes[1], sizes[-1]) == (True, 3050, 3050)


@pytest.mark.parametrize(
    "change",
    [
        {"policy": POLICY.replace("predicted", "keep")},
        {"policy": POLICY.replace("}", ", memory_limit: reservation}")},
        {"policy": POLICY.replace("}", ", resident_cap: reservation}")},
        {"policy": POLICY.replace("walltime: planned", "walltime: keep")},
        {"line": BSUB.replace("4000", "9000")},
        {"line": BSUB.replace("24:00", "30")},
        {"line": BSUB.replace("./a", "java -Xmx3g -jar a.jar")},
        {"runs": [ran(timeline=((0, 3000),)) for _ in range(30)]},
        {"runs": [ran(granted=Resources(2, 4000)) for _ in range(30)]},
        {"runs": [*(ran() for _ in range(30)), ran(ago=50, ending=Ending.NODE_FULL)]},
    ],
)
def test_the_first_attempt_covers_the_whole_job_unless_all_speaks_for_less(change):
    outcome = decided(**change).decision.outcome
    assert (outcome.attempt_mib, outcome.granted.reservation_mib > 3000) == ((), True)


def in_pieces(job_id="7", peak_mib=3000, ago=50, **more):
    """One job's three attempts, each of which was given less than it asked for."""
    job = {"decision_id": "d" * 16, "job_id": job_id, "granted": Resources(1, 3200), **more}
    stop = {"ending": Ending.WALLTIME, "goes_on": True, **job}
    return [
        ran(2860, ((0, 400),), ago + 2, attempt=0, actions=(Action(2800, CHECKPOINT, ""),), **stop),
        ran(
            3690,
            ((0, 400), (230, peak_mib), (3230, 800)),
            ago + 1,
            attempt=1,
            actions=(Action(3630, CHECKPOINT, ""),),
            gaps=(RESUMED,),
            **stop,
        ),
        ran(2630, ((0, 800),), ago, attempt=2, gaps=(RESUMED,), **job),
    ]


def test_the_attempts_of_a_plan_count_as_one_good_run_only_when_all_were_seen():
    attempts = in_pieces()
    (whole,) = planning.joined(attempts)
    assert (is_usable(whole), whole.usage.demand_mib, whole.usage.elapsed_s) == (True, 3000, 9000)
    assert whole.timeline == ((0, 400), (2800, 400), (3000, 3000), (6000, 800), (6400, 800))
    assert planning.joined(attempts[:2]) == []
    for seen in (attempts[1:], attempts[::2], attempts[2:]):
        assert (list(map(is_usable, planning.joined(seen))), planning.durations(seen)[0].timeline) == (
            [False],
            (),
        )


class Planned(Cluster):
    """With one job, `0`, that has a plan by memory."""

    def __init__(self, directory):
        super().__init__(directory, POLICY)
        self.signature = self.decide().signature
        self.learn([ran(signature=self.signature) for _ in range(30)])
        self.decision = self.decide()
        spool.write_batch(self.places.spool, [self.decision])
        self.sizes, granted = self.decision.outcome.attempt_mib, self.decision.outcome.granted
        memory = f"rusage[mem={granted.reservation_mib}]"
        job = Queued("0", 1000, self.decision.id, Stage.WAITING, "q", 1, memory, rerunnable=True)
        self.queue.jobs["0"] = replace(job, walltime_s=granted.walltime_s)

    def learn(self, runs):
        spool.write_batch(self.places.spool, runs)
        collector.collect(self.places)

    def decide(self):
        mirror = Mirror(self.places)
        mirror.refresh()
        line = BSUB.replace("-M 4000", "").split()
        submission = read_submission(line, self.settings.site, CONSENT, str)
        return submit(
            submission, plain_transport(Pipeline(self.settings, KEY, mirror.lookup), ALICE), dry=False
        ).decision

    def next_attempt(self):
        self.queue.set("0", stage=Stage.REQUEUEABLE)
        job = {"job_id": "0", "decision_id": self.decision.id, "signature": self.signature}
        self.learn([ran(100, ((0, 400),), 1, ending=Ending.WALLTIME, attempt=0, goes_on=True, **job)])
        return self.round()[0]


@pytest.fixture
def cluster(tmp_path):
    return Planned(tmp_path)


def test_the_steward_gives_each_attempt_its_memory_and_leaves_it_so_while_it_waits(cluster):
    assert cluster.round() == [cluster.sizes[0]]
    for mib, (request_s, _) in list(zip(cluster.sizes, cluster.decision.outcome.attempts))[1:]:
        assert (cluster.next_attempt(), cluster.round(), cluster.queue.jobs["0"].walltime_s) == (mib, [mib], request_s)
    assert "and a reservation of" in str(ledger.read(cluster.places, cluster.decision.id).amendments[-1])


def test_restoring_gives_a_later_attempt_its_own_memory_and_walltime(cluster):
    cluster.next_attempt()
    off_switch.turn(cluster.places, off=True)
    restore(cluster.settings, cluster.places, cluster.queue)
    assert (cluster.round(), cluster.queue.jobs["0"].walltime_s) == ([4000], 86400)


def test_an_attempt_that_a_full_node_kills_runs_again_at_its_own_request_for_good(cluster):
    cluster.next_attempt()
    cluster.next_attempt()
    cluster.kill("0", Ending.NODE_FULL)
    assert (cluster.round(), cluster.next_attempt()) == ([4000], 4000)


def test_an_owners_memory_outlasts_the_attempts(cluster):
    cluster.queue.set("0", memory="rusage[mem=2222]")
    assert [cluster.next_attempt() for _ in range(2)] == [2222, 2222]


def test_a_job_whose_owner_sets_its_walltime_gets_the_memory_of_the_whole_job(cluster):
    cluster.queue.set("0", walltime_s=50000)
    assert (cluster.round(), cluster.round(), cluster.queue.changed) == ([cluster.sizes[-1]],) * 2 + (["0"],)


def test_with_jobfit_off_the_plan_goes_on_at_the_jobs_own_request(cluster):
    off_switch.turn(cluster.places, off=True)
    assert [cluster.next_attempt() for _ in range(2)] == [4000, 4000]
    assert [entry.reservation_mib for entry in ledger.read(cluster.places, cluster.decision.id).amendments] == [4000]


@pytest.mark.parametrize("waits", [True, False])
def test_a_sibling_that_is_killed_for_memory_ends_the_lowering(cluster, waits):
    cluster.next_attempt()
    cluster.learn([ran(ago=1, ending=Ending.NODE_FULL, signature=cluster.signature)])
    assert (cluster.round()[0] if waits else cluster.next_attempt()) == 4000


def test_jobs_that_follow_the_plan_keep_it_alive_and_show_their_growth(cluster):
    cluster.learn([run for n in range(34) for run in in_pieces(str(n), 3300, signature=cluster.signature)])
    low, high, late, *_ = cluster.decide().outcome.attempt_mib
    assert (low < 600, 3300 < high < 3600, late < 1100) == (True, True, True)


def test_a_crowd_of_jobs_that_are_under_way_hides_none_that_have_ended(cluster):
    cluster.learn([run for n in range(100) for run in in_pieces(f"a{n}", signature=cluster.signature)])
    cluster.learn([in_pieces(f"b{n}", ago=10, signature=cluster.signature)[0] for n in range(120)])
    low, high, late, *_ = cluster.decide().outcome.attempt_mib
    assert (low < 600, 3000 < high < 3200, late < 1100) == (True, True, True)


@pytest.mark.parametrize(
    ("comment", "held", "setting"),
    [
        ("jobfit-minutes=60 jobfit-mib-Node=3103 jobfit-memory=4000:host", "497M", "MinMemoryNode=3103"),
        ('{"jobfit-minutes": "60", "jobfit-mib-CPU": "777", "jobfit": "1"}', "100M", "MinMemoryCPU=777"),
        ("jobfit-minutes=60 jobfit-mib-Node=3103", "8000M", None),
        ("jobfit-minutes=60 jobfit-memory=4000:host", "497M", None),
    ],
)
def test_with_no_steward_the_epilog_raises_the_memory_to_that_of_the_whole_job(tmp_path, comment, held, setting):
    calls = calls_of_epilog(tmp_path, comment, held)
    assert [call for call in calls if "Memory" in call] == [f"--uid=5 update JobId=7 {setting}"] * bool(setting)
    assert calls[-1] == "release 7"


@pytest.mark.parametrize(
    ("comment", "requeued"),
    [
        ("jobfit-minutes=60 jobfit-credit=70:10", True),
        ('{"jobfit-minutes": "60", "jobfit-credit": "70:10"}', True),
        ("jobfit-minutes=60 jobfit-credit=70:60", False),
        ("jobfit-minutes=60 jobfit-credit=15:10", False),
    ],
)
def test_with_no_steward_credited_time_does_not_cost_a_job_its_last_attempt(tmp_path, comment, requeued):
    calls = calls_of_epilog(tmp_path, comment, limit="1:10:00")
    assert ("--uid=5 update JobId=7 TimeLimit=60" in calls) == requeued


def calls_of_epilog(tmp_path, comment, held="100M", limit="1:00"):
    (tmp_path / "calls").touch()
    programs = {
        "squeue": f'case $* in *%l) echo {limit} ;; *%m) echo "$HELD" ;; *) echo "None $COMMENT" ;; esac',
        "scontrol": f'echo "$*" >>{tmp_path}/calls',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "site.yaml").write_text(f"slurm: {{directory: {tmp_path}}}")
    context = Context(tmp_path / "site.yaml", ROOT / "policies/default.yaml", tmp_path / "state")
    context.places.planned.parent.mkdir(parents=True, exist_ok=True)
    context.places.planned.touch()
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_UID": "5", "SLURM_JOB_EXIT_CODE2": "85:0", "HELD": held, "COMMENT": comment}
    subprocess.run(["/bin/sh", "-c", render("jobfit-epilog-slurmctld", context)], env=job, check=True, timeout=60)
    return (tmp_path / "calls").read_text().splitlines()

"""The steward's following of running jobs, over a made-up queue. tests/lsf and the lab run it on real ones."""

import time
from dataclasses import replace

import pytest

from esub.decision.running import MOST_CHANGES, Bounds, Held, next_reservation
from esub.lsf.queue import parse_entry
from esub.scheduler.queue import Stage
from esub.slurm import cluster as slurm_cluster
from esub.slurm.queue import parse_line
from jobcache.learning.phases import Decline, Use, after_peak_mib, decline_of, has_levelled_off, use_of
from jobcache.learning.samples import was_given_less
from jobcache.shared_fs import following, off_switch, spool
from jobcache.shared_fs.following import Report, RunningJob
from jobcore.records import Ending
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobcore.tag import Keeping, OwnMemory
from jobcore.units import MIB
from jobfit.steward.restoring import restore
from jobstarter.cgroups.limit_files import Limits
from jobstarter.schedulers.slurm.raise_limits import limits_of_running_step
from support.deciding import made_up_run
from support.stewarding import Cluster, MadeUpQueue

FOLLOWING = "rules: [{name: follow, follow_running: true}]"
BOTH, DOWN = Bounds(0, 8000, both_ways=True), Bounds(0, 8000, both_ways=False)


def steady(mib, peak_mib=None, growth_mib=0):
    return Use(10_000, mib, mib, peak_mib or mib, growth_mib)


def wished(use, mibs, bounds=BOTH, since_s=10_000):
    wish = next_reservation(use, Held(mibs, since_s), bounds, 15)
    return wish and wish.mib


@pytest.mark.parametrize(
    ("use", "mibs", "mib"),
    [
        (steady(1000), [8000], 1378),
        (replace(steady(1000), watched_s=299), [8000], None),
        (replace(steady(1000), recent_mib=4000), [8000], 5128),
        (steady(1000), [8000, 1700], None),
        (steady(1300), [8000, 1378], 1753),
        (steady(1000, growth_mib=400), [8000, 1378], 1878),
        (steady(7900), [8000, 1378], 8000),
        (steady(9000), [8000], None),
        (steady(990), [1000], None),
        (steady(1100), [1000], 1503),
    ],
)
def test_a_reservation_falls_with_hysteresis_and_rises_ahead_of_the_job_up_to_its_request(use, mibs, mib):
    assert wished(use, mibs) == mib


def test_a_job_waits_longer_after_each_lowering_that_was_taken_back_and_ends_at_its_request():
    assert [wished(steady(100), [8000, 253, 4000], since_s=s) for s in (599, 600)] == [None, 253]
    many = [8000, *range(1000, 1000 + MOST_CHANGES - 1)]
    assert (wished(steady(100), many), wished(steady(1050), many)) == (None, 8000)


def test_where_it_cannot_rise_again_it_falls_only_once_earlier_runs_show_that_the_peak_is_past():
    known = replace(DOWN, decline=Decline(3, 6000, 500))
    assert wished(steady(400, 5500), [8000], DOWN) is None
    assert wished(steady(400, 5500), [8000], known) == 753
    assert [wished(steady(*use), [8000], known) for use in ((400, 3000), (4000, 5500), (400, 7600))] == [None] * 3
    assert wished(steady(5000), [8000, 753], known) is None


def test_one_run_that_peaks_late_or_falls_only_as_it_exits_shows_no_decline():
    early, late, exits = [(0, 900), (50, 100)], [(0, 900), (50, 100), (80, 950)], [(0, 900), (99, 1)]
    assert [after_peak_mib(steps, 100) for steps in (early, late, exits, [])] == [100, 950, 900, None]
    assert after_peak_mib([(0, 900), (20, 100), (21, 900), *early[1:]], 100) == 100
    assert decline_of([(900, 100)] * 3) == Decline(3, 900, 100)
    assert decline_of([(900, 100)] * 2) is decline_of([(900, 100)] * 9 + [(950, 950)]) is None


def test_demand_has_levelled_off_only_if_inputs_of_several_sizes_gave_the_same():
    assert has_levelled_off([(50, 400), *((size, 1000) for size in (100, 105, 110, 115))])
    assert not has_levelled_off([(size, 10 * size) for size in range(100, 120)])
    assert not has_levelled_off([(100, 1000)] * 9)


def test_use_is_read_from_a_timeline():
    assert use_of([(0, 900), (100, 300), (500, 100), (580, 150)], 600, 600, 15) == Use(600, 150, 300, 900, 50)
    assert use_of([(0, 100), (580, 150)], 600, 600, 15, mapped_mib=40) == Use(600, 190, 190, 190, 50)


class Killed(BaseException):
    pass


class RunningQueue(MadeUpQueue):
    _is_ibm, dies, looks = True, None, 0

    def look(self, job_id):
        self.looks += 1
        return super().look(job_id)

    def change(self, job, share, old, new, place=None):
        if self.dies != "before":
            super().change(job, share, old, new)
        if self.dies:
            raise Killed


class Running(Cluster):
    def __init__(self, directory, policy=FOLLOWING, site="{}"):
        super().__init__(directory, policy, site)
        self.queue, self.seen = RunningQueue(self.settings.site), {}

    def start(self, use_mib, mib=4000, **options):
        job = self.submit(mib, **options)
        self.queue.set(job, stage=Stage.OTHER, running=True)
        self.seen[job] = RunningJob(job, 1000, self.decision.id, time.time() - 1000, mib, steady(use_mib))
        return job

    def use(self, job, mib):
        self.seen[job] = replace(self.seen[job], use=steady(mib))

    def round(self, report_age_s=0):
        report = Report(following.VERSION, time.time() - report_age_s, "default", tuple(self.seen.values()))
        following.write_report(self.places, "node1", report)
        return super().round()

    def told(self):
        return [record.mibs for record in following.read_notice(self.places, "node1")]


@pytest.fixture
def cluster(tmp_path):
    return Running(tmp_path)


def test_a_job_with_no_history_is_followed_down_and_up_and_a_quiet_one_costs_no_call(cluster):
    job = cluster.start(400)
    assert cluster.round() == cluster.round() == [628]
    cluster.use(job, 1600)
    assert (cluster.round(), cluster.told(), cluster.queue.looks) == ([2128], [[4000, 628, 2128]], 2)


def test_updates_are_rationed_with_rises_first_and_then_the_largest_gain(tmp_path):
    cluster = Running(tmp_path, site="steward: {interval: 30s, updates_per_minute: 4}")
    for mib in (1000, 4000, 2000, 3000, 900):
        cluster.start(100, mib)
    cluster.round()
    cluster.use("3", 250)
    cluster.round()
    assert (cluster.queue.changed, cluster.queue.looks) == (["1", "3", "3", "2"], 4)


@pytest.mark.parametrize("lowered_first", [False, True])
def test_an_owners_change_stands(cluster, lowered_first):
    job = cluster.start(400)
    if lowered_first:
        cluster.round()
    cluster.queue.set(job, memory="rusage[mem=700]")
    cluster.use(job, 2000)
    assert cluster.round() == cluster.round(report_age_s=1000) == [700]


@pytest.mark.parametrize("rest", ["mode: shadow", "control: 100%", "never_below: 90%", "min: {memory: 3500MiB}"])
def test_the_policy_can_keep_a_running_job_as_it_is(tmp_path, rest):
    cluster = Running(tmp_path, FOLLOWING.replace("}", f", {rest}}}"))
    cluster.start(400)
    assert cluster.round() == [4000]


def test_so_can_an_opt_out_and_a_report_on_another_users_job(cluster):
    cluster.start(400, environment={"JOBFIT_OPT_OUT": "1"})
    cluster.queue.set(cluster.start(400), uid=1001)
    cluster.seen["x"] = replace(cluster.seen["1"], job_id="../x")
    assert cluster.round() == [4000, 4000]


def test_after_a_kill_of_a_job_that_was_lowered_while_it_ran_the_next_keeps_its_request(cluster):
    assert was_given_less(made_up_run(100, 0, reservations=((300, 500),)))
    cluster.start(400)
    cluster.finish(400, ending=Ending.NODE_FULL, reservations=((0.2, 500),))
    assert cluster.round() == [4000]


@pytest.mark.parametrize("cause", ["silence", "off", "policy"])
def test_a_job_that_can_no_longer_be_followed_gets_back_what_was_taken(cluster, cause):
    cluster.start(400)
    cluster.round()
    if cause == "off":
        off_switch.turn(cluster.places, off=True)
    if cause == "policy":
        cluster.sources.policy.write_text("rules: []")
    assert (cluster.round(report_age_s=200 * (cause == "silence")), cluster.told()) == ([4000], [[4000, 628, 4000]])


@pytest.mark.parametrize(("moment", "mibs"), [("before", [4000]), ("after", [4000, 628])])
def test_the_next_steward_settles_a_change_that_was_cut_short(cluster, moment, mibs):
    cluster.start(400)
    cluster.queue.dies = moment
    with pytest.raises(Killed):
        cluster.round()
    cluster.queue.dies = None
    assert (cluster.round(), cluster.told()) == (mibs[-1:], [mibs])


def test_a_refused_change_is_not_tried_in_every_round(cluster):
    cluster.start(400)
    cluster.queue.refuses = True
    for _ in range(4):
        cluster.round()
    assert (cluster.queue.looks, cluster.told()) == (2, [[4000]])


@pytest.mark.parametrize("by", ["a round", "a kill", "restore"])
def test_a_requeued_job_gets_its_reservation_back(cluster, by):
    job = cluster.start(400)
    cluster.round()
    del cluster.seen[job]
    cluster.queue.set(job, running=False, stage=Stage.WAITING)
    if by == "a kill":
        cluster.kill(job, Ending.NODE_FULL)
    if by == "restore":
        restore(cluster.settings, cluster.places, cluster.queue)
    else:
        cluster.round()
    assert (cluster.queue.jobs[job].memory, cluster.queue.jobs[job].stage) == ("rusage[mem=4000]", Stage.WAITING)


def test_volclava_changes_only_a_reservation_with_a_duration(cluster):
    entry = (
        f"Job <7>, User <root>, Status <RUN>, Queue <q>, Job Description <jobfit={'a' * 16}>\n"
        "Fri Dec 25 10:00:00: Submitted from host <h>, Requested Resources <rusage[mem=9]>;\n"
        " Effective: select[type == local] rusage[mem=9.00:duration=31536000]\n"
    )
    cluster.queue._is_ibm = False
    timed, untimed = parse_entry(entry), parse_entry(entry.replace(":duration=31536000", ""))
    assert (timed.running, cluster.queue.why_not_followed(timed)) == (True, None)
    assert "miscounts" in cluster.queue.why_not_followed(untimed)


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("", None),
        ("SLURM_VERSION = 25.11.2", "which takes 26.05"),
        ("PrologFlags = Alloc", "extern step"),
        ("JobAcctGatherParams = OverMemoryKill", "passes its reservation"),
    ],
)
def test_slurm_is_asked_to_lower_a_running_job_only_where_that_is_possible_and_safe(setting, said):
    lines = ["SLURM_VERSION = 26.05.5", "PrologFlags = Alloc,Contain", "AllowedRAMSpace = 100.0%"]
    lines = [line for line in lines if line.split()[:1] != setting.split()[:1]] + [setting, "ConstrainRAMSpace = yes"]
    obstacle = slurm_cluster.following_obstacle("\n".join(lines))
    assert said in obstacle.text if said else obstacle is None
    assert parse_line(f"1|0|RESIZING|a|1|9M|1:00|1|1|None|jobfit={'a' * 16}|").changing


def test_a_new_sidecar_gives_a_step_that_slurm_has_rewritten_the_jobs_limits():
    own, ours = OwnMemory(0, keeping=Keeping.EXACT), Limits(300 * MIB, 300 * MIB, 0)
    assert limits_of_running_step(900 * MIB, own, ours) == ours
    assert limits_of_running_step(900 * MIB, own, Limits(1000 * MIB, 100 * MIB, 0)) == Limits(900 * MIB, 900 * MIB, 0)


def test_the_report_counts_what_was_held_over_time(jobfit):
    run = made_up_run(900, 0, asked_mib=4096, ended=3600, reservations=((900, 1024), (2700, 2048)))
    places = Places.of(Site(), jobfit.directory / "state")
    spool.write_batch(places.spool, [run])
    report = jobfit.json("report")
    assert (report["memory"]["granted_gibh"], report["saved_gibh"], report["followed"], report["lowered"]) == (
        2,
        2,
        1,
        1,
    )
    assert (report["accounts"][0]["gib_hours"], report["accounts"][0]["unit_hours"]) == (2, 2)
    spool.write_batch(places.spool, [replace(run, id="other", timeline=((0, 900), (3000, 2500)))])
    assert (report["undersized"], jobfit.json("report")["undersized"]) == (0, 1)

"""R_opt with no `tune`: ordinary submissions, through the real decision, store and snapshot."""

import random
import time
from dataclasses import replace

import pytest

from esub.pipeline import Pipeline
from esub.settings import VERSION, Settings
from jobcache.learning.r_opt import slowdown
from jobcache.shared_fs import spool
from jobcache.shared_fs.mirror import Mirror
from jobcache.store import collector
from jobcore.records import POOL_TOO_LARGE, Action, Ending, Forget, NodeState, Tuned, Usage
from jobcore.site.model import Site, SlurmSite
from jobcore.site.paths import Places
from jobcore.tag import Tag
from jobfit.client.hook_emulation import read_submission, submit
from jobfit.client.service_client import plain_transport
from jobfit.commands import cache
from support.curves import CURVES, GIB
from support.deciding import ALICE, KEY, made_up_run, policy_of

COLD = CURVES["3.4 test1"]
POLICY = "rules: [{name: best, reservation: optimal, slowdown_budget: 10%, trials: 50%}]"
BSUB = ("bsub", "-M", "65536", "-R", "rusage[mem=65536]", "./solve")


class Cluster:
    """Its nodes have memory to spare, so only a run under a resident cap is slowed."""

    def __init__(self, directory):
        self.places, self.random, self.clock = Places.of(Site(), directory), random.Random(1), time.time() - 20 * 86400
        self.places.prepare()
        self.mirror = Mirror(self.places)
        random.seed(1)
        self.record(NodeState(self.clock, "node1", "default"))

    def record(self, *records):
        spool.write_batch(self.places.spool, records)
        collector.collect(self.places)
        self.mirror.refresh()

    def submit(self, words=BSUB, policy=POLICY, site=Site(), environment=None):  # noqa: B008
        pipeline = Pipeline(Settings(VERSION, site, policy_of(policy)), KEY, self.mirror.lookup, self.mirror.reports)
        result = submit(
            read_submission(words, site, environment or {}, str), plain_transport(pipeline, ALICE), dry=True
        )
        self.outcome, self.sealed = result.decision.outcome, result.environment["JOBFIT_TAG"]
        return Tag.open(self.sealed, KEY, ALICE.uid)

    def run(self, curve, count=1, alter=lambda run: run, **how):
        tags = []
        for _ in range(count):
            tags.append(tag := self.submit(**how))
            cap = tag.controls.trial_cap_mib
            fields = {"signature": tag.signature, "granted": tag.granted, "resident_cap_mib": cap}
            run = alter(curve.run(cap or curve.demand_mib, self.clock, self.random, **fields))
            self.clock = run.ended + 1
            self.record(run)
        return tags

    def granted_mib(self, *words, **how):
        return self.submit(*words, **how).granted.reservation_mib


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


@pytest.fixture
def settled(cluster):
    cluster.run(COLD, 25)
    assert cluster.granted_mib() < COLD.demand_mib
    return cluster


def slowed(run, share):
    usage = run.usage
    return replace(run, usage=replace(usage, swapin_delay_s=share * usage.cpu_s, elapsed_s=(1 + share) * usage.cpu_s))


@pytest.mark.parametrize("name", CURVES)
def test_the_value_settles_within_the_budget(cluster, name):
    curve = CURVES[name]
    tags = cluster.run(curve, 40)
    assert all(curve.delay(tag.granted.reservation_mib) <= 0.115 for tag in tags)
    assert all(tag.granted.limit_mib == 65536 for tag in tags)
    assert sum(bool(tag.controls.trial_cap_mib) for tag in tags[-10:]) <= 3
    if curve.delay(0.75 * curve.demand_mib) < 0.08:
        assert tags[-1].granted.reservation_mib <= 0.8 * curve.demand_mib + 1


def test_a_hot_job_is_never_put_on_trial(cluster):
    assert not any(tag.controls.trial_cap_mib for tag in cluster.run(CURVES["3.7 NVMe"], 15))


def test_runs_with_memory_to_spare_are_no_evidence(settled):
    before = settled.granted_mib()
    settled.run(COLD, 25, policy=POLICY.replace("50%", "off"))
    assert settled.granted_mib() == before
    assert (settled.submit().controls.gives_way, "R_opt" in settled.outcome.changes[0].reason) == (True, True)


def test_a_smaller_budget_gives_a_larger_value(settled):
    assert settled.granted_mib(policy=POLICY.replace("10%", "6%")) > settled.granted_mib()


def test_delay_on_a_crowded_node_does_not_speak_against_a_value(settled):
    before, tag = settled.granted_mib(), settled.submit()
    trial = slowed(COLD.run(before, settled.clock, settled.random, signature=tag.signature, resident_cap_mib=before), 1)
    settled.record(replace(trial, crowded=True))
    assert settled.granted_mib() == before
    settled.record(replace(trial, id="another"))
    assert settled.granted_mib() > before


@pytest.mark.parametrize(
    "harm",
    [
        lambda run: replace(run, usage=replace(run.usage, frozen_s=30)),
        lambda run: replace(run, ending=Ending.WALLTIME),
        lambda run: replace(run, ending=Ending.NODE_FULL),
        lambda run: slowed(run, 0.5),
    ],
)
def test_it_backs_off_at_once_on_harm(settled, harm):
    (tag,) = settled.run(COLD, alter=harm, policy=POLICY.replace("50%", "off"))
    assert settled.granted_mib() > tag.granted.reservation_mib


@pytest.mark.parametrize("change", [{"delays": ((4, 0), (3, 1))}, {"seconds": 5000}, {"hot_gib": 2.2}])
def test_it_starts_over_when_the_job_drifts(settled, change):
    drifted = replace(COLD, **change)
    settled.run(drifted, 2, policy=POLICY.replace("50%", "off"))
    assert settled.granted_mib() > drifted.demand_mib


def test_nothing_goes_below_demand_without_swap_time_or_leave(settled, monkeypatch):
    sbatch = ("sbatch", "--mem=64G", "--wrap", "./solve")
    assert settled.granted_mib(sbatch) < COLD.demand_mib
    assert settled.granted_mib(sbatch, site=Site(slurm=SlurmSite(constrain_ram=True))) > COLD.demand_mib
    assert settled.granted_mib(policy=POLICY.replace("optimal", "predicted")) > COLD.demand_mib
    assert settled.granted_mib(policy=POLICY.replace("trials: 50%", "memory_limit: reservation")) > COLD.demand_mib
    assert settled.granted_mib(("bsub", "-W", "20", *BSUB[1:])) > COLD.demand_mib
    assert "might not fit its walltime" in settled.outcome.notes[0]
    settled.record(NodeState(settled.clock, "node2", "default", "swap is off"))
    tags = [settled.submit() for _ in range(10)]
    assert all(tag.granted.reservation_mib > COLD.demand_mib and not tag.controls.trial_cap_mib for tag in tags)
    assert "swap is off on node2" in settled.outcome.notes[0]
    later = time.time() + 4 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    settled.record(NodeState(later, "node1", "default"))  # node2 is long gone
    assert settled.granted_mib() < COLD.demand_mib


def test_a_tuned_value_holds_until_it_harms_or_is_forgotten(cluster):
    signature = cluster.run(COLD, 3)[0].signature
    tuned = Tuned(cluster.clock - 0.5, ALICE.uid, signature, "default", GIB, 30, COLD.demand_mib, slowdown=0.4)
    cluster.record(tuned)
    cluster.run(COLD, 2, alter=lambda run: slowed(run, 0.45))
    assert cluster.granted_mib() == GIB
    cluster.run(COLD, alter=lambda run: slowed(run, 3))
    assert cluster.granted_mib() > COLD.demand_mib
    cluster.record(replace(tuned, time=cluster.clock - 0.5))
    assert cluster.granted_mib() == GIB
    cluster.record(Forget(cluster.clock - 0.2, ALICE.uid, signature))
    cluster.run(COLD, 3)
    assert cluster.granted_mib() > COLD.demand_mib


def test_a_probe_keeps_the_ceiling_and_does_not_pass_to_nested_jobs(cluster):
    tag = cluster.submit(environment={"JOBFIT_PROBE": "500:cap:default"})
    assert (tag.granted.reservation_mib, tag.controls.resident_cap_mib, tag.controls.ceiling_mib) == (500, 500, 65536)
    assert cluster.granted_mib(environment={"JOBFIT_PROBE": "500:cap:default", "JOBFIT_TAG": cluster.sealed}) == 65536
    assert cluster.granted_mib(environment={"JOBFIT_PROBE": "500:swap:another"}) == 65536


FROM_THE_FIRST = POLICY.replace("50%", "100%, min_runs: 1")
ROOMY = CURVES["3.5 NVMe"]


def on(tier, s_per_mib=None):
    return lambda run: replace(run, swap_tier=tier, swap_s_per_mib=s_per_mib)


def test_one_ordinary_run_starts_small_steps_of_which_each_confirms_the_last(cluster):
    tags = cluster.run(ROOMY, 5, on("zram", 0.001), policy=FROM_THE_FIRST)
    assert [tag.controls.trial_cap_mib for tag in tags] == [None, 1762, 1410, 1128, 903]
    assert [tag.granted.reservation_mib for tag in tags[3:]] == [1762, 1410]
    assert [tag.controls.below_demand for tag in tags] == [False] * 3 + [True] * 2
    assert min(tag.granted.reservation_mib for tag in tags[:3]) > ROOMY.demand_mib


@pytest.mark.parametrize(("s_per_mib", "first_mib"), [(0.001, 589), (0.3, 1905), (1.0, None)])
def test_the_first_estimate_pays_for_each_mib_at_the_node_s_price(cluster, s_per_mib, first_mib):
    (tag,) = cluster.run(ROOMY, 1, on("disk", s_per_mib), policy=FROM_THE_FIRST)
    (estimate,) = cluster.mirror.lookup(ALICE.uid, tag.signature).estimates
    assert cache.first_r_opt_mib(estimate) == (first_mib and pytest.approx(first_mib, rel=0.01))
    cap_mib = cluster.submit(policy=FROM_THE_FIRST).controls.trial_cap_mib
    assert cap_mib == (first_mib and pytest.approx(max(first_mib, 1762), rel=0.01))


def test_the_first_estimate_leaves_room_for_growth(cluster):
    def growing(run):
        return replace(run, swap_tier="disk", timeline=((0, 472), (run.usage.elapsed_s - 1, 2202)))

    (tag,) = cluster.run(ROOMY, 1, growing, policy=FROM_THE_FIRST)
    (estimate,) = cluster.mirror.lookup(ALICE.uid, tag.signature).estimates
    assert cache.first_r_opt_mib(estimate) == pytest.approx(589 + 2 * 4, abs=1)


def test_what_was_seen_on_one_tier_does_not_hold_on_another(cluster):
    cluster.run(ROOMY, 5, on("disk"), policy=FROM_THE_FIRST)
    assert cluster.granted_mib() < ROOMY.demand_mib
    cluster.run(ROOMY, 1, on("zram"), policy=POLICY.replace("50%", "off"))
    assert cluster.granted_mib() > ROOMY.demand_mib


def test_a_server_type_whose_nodes_swap_differently_stays_above_demand(settled):
    settled.record(
        *(NodeState(settled.clock, host, "default", None, tier) for host, tier in (("a", "disk"), ("b", None)))
    )
    assert settled.granted_mib() < COLD.demand_mib  # an older sidecar names no tier
    settled.record(NodeState(settled.clock + 1, "b", "default", None, "zram"))
    assert settled.granted_mib() > COLD.demand_mib
    assert "disk on a and zram on b" in settled.outcome.notes[0]


def test_a_trial_whose_memory_did_not_compress_bars_its_cap(cluster):
    cluster.run(ROOMY, 1, policy=FROM_THE_FIRST)
    lifted = (Action(1, POOL_TOO_LARGE, ""),)
    tags = cluster.run(ROOMY, 6, lambda run: replace(run, actions=lifted), policy=FROM_THE_FIRST)
    assert [tag.controls.trial_cap_mib for tag in tags] == [1762, 1982, None, None, None, None]
    assert cluster.granted_mib() > ROOMY.demand_mib


def test_the_pager_s_cpu_time_counts_in_the_slowdown():
    usage = Usage(elapsed_s=104, cpu_s=100, swapin_delay_s=4, paging_cpu_s=3)
    assert slowdown(made_up_run(100, 0, usage=usage)) == pytest.approx(0.07)


def test_the_first_estimate_is_shown_before_there_is_any_swap(cluster):
    (tag,) = cluster.run(ROOMY, 1)
    (row,) = cache.rows_of(cluster.mirror.lookup(ALICE.uid, tag.signature))
    assert "with swap, R_opt may be near 589 MiB" in row[-1]

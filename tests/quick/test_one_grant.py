"""Submission, steward and replay give one job one grant."""

import time

from hypothesis import example, given
from hypothesis import strategies as st

from esub.decision.inputs import History
from esub.policy.matching import Matcher
from esub.settings import VERSION, Settings
from jobcache.learning import r_predict
from jobcache.learning.r_predict import Knowledge
from jobcache.learning.samples import sample_of
from jobcache.shared_fs.snapshot import JobHistory
from jobcore import codec
from jobcore.cost import DEFAULT_NODE
from jobcore.records import DecisionRecord
from jobcore.resources import number
from jobcore.site.model import Site
from jobfit.logs.stored import past_job
from jobfit.plan.replay.engine import Replay
from jobfit.plan.replay.rows import Rows
from jobfit.plan.replay.table import JobTable
from jobfit.steward.managed_job import ManagedJob
from support.deciding import decide, knowing, made_up_run, policy_of

ACTIONS = (
    "defaults: {cpus: 4}",
    "defaults: {memory: 3GiB, walltime: 2h}",
    "ratio: {memory_per_cpu: 1GiB}",
    "memory_limit: strip",
    "memory_limit: reservation",
    "max: {cpus: 6, memory: 8GiB}, over_max: clamp",
    "max: {hosts: 1}",
    "ceiling: 2x",
    "cpus: predicted",
    "min_runs: 1, never_below: 10%",
)
mib, count = st.integers(200, 40_000), st.integers(1, 8)


def option(*templates):
    written = st.builds(lambda text, m, n: text.format(mib=m, n=n), st.sampled_from(templates), mib, count)
    return st.just("") | written


def line(*parts):
    return st.tuples(*(st.just(part) if isinstance(part, str) else part for part in parts)).map(" ".join)


COMMANDS = st.sampled_from(["solve", "'java -Xmx1g -jar a.jar'", "bash"])
LINES = line(
    "bsub",
    option("-n {n}", "-n {n},9", "-n {n} -R span[hosts=1]", "-n {n} -R span[ptile=2]"),
    option("-R rusage[mem={mib}]", "-R rusage[mem={mib}/task]"),
    option("-M {mib}"),
    option("-W {n}:00", "-Is"),
    COMMANDS,
) | line(
    "sbatch",
    option("-n {n}", "-c {n}", "-N1 -n {n}", "-N2 --ntasks-per-node={n}", "-N1-3 -n 8"),
    option("--mem={mib}", "--mem-per-cpu={mib}", "--gres=gpu:2 --mem-per-gpu={mib}", "--mem=0"),
    option("-t {n}:00:00", "--exclusive"),
    "--wrap",
    COMMANDS,
)
POLICIES = st.lists(st.sampled_from(ACTIONS), max_size=3).map(
    lambda actions: (
        "rules: [{name: learn, reservation: predicted}, "
        + ", ".join(f"{{name: r{number}, {action}}}" for number, action in enumerate(actions))
        + "]"
    )
)


def stored(record):
    return codec.loads(DecisionRecord, codec.dumps(record))


def managed_job(record, policy):
    matcher = Matcher(policy_of(policy))
    return ManagedJob(record, record.context, matcher.result_of(record.context.rules).enforced, Site(), matcher)


def replayed(record, runs, policy):
    """The outcome for one more job of the kind, after these runs."""
    outcomes = []
    table = JobTable(Rows(Settings(VERSION, Site(), policy_of(policy)), lambda _: DEFAULT_NODE))
    for run in runs:
        job, _ = past_job(JobHistory(run, record))
        table.add(job, (run.started, run.started, run.ended), named=True)
    table.add(job, (record.time,) * 3, named=True)
    Replay(table, False, on_outcome=lambda _, outcome: outcomes.append(outcome)).run(None, 1, int)
    return outcomes[-1]


@given(LINES, POLICIES, st.lists(st.integers(50, 3000), min_size=3, max_size=3), st.sampled_from([1.0, 2.0]))
@example("bsub -n 4 -R rusage[mem=265/task] -M 200 solve", "rules: [{reservation: predicted}]", [50, 50, 201], 1.0)
def test_submission_steward_and_replay_agree(words, policy, demands, cpus_used):
    first = stored(decide(words, policy).decision)
    asked = {"requested": first.requested, "granted": first.outcome.granted, "scheduler": first.scheduler}
    measured = {"cpu_profile": ((cpus_used, 0.5),), "own_cpus": number(first.outcome.granted.cpus)}
    runs = [made_up_run(mib, time.time() - 60 + at, **measured, **asked) for at, mib in enumerate(demands)]
    estimate = r_predict.estimate_from("default", list(map(sample_of, runs)), demands[-1])
    knowledge = Knowledge(first.signature, estimates=(estimate,))
    submitted = decide(words, policy, knowledge=knowledge).decision.outcome
    if first.context:  # the steward leaves the others alone
        managed = managed_job(first, policy)
        assert managed.own.granted == first.outcome.granted
        assert managed.decide(History(knowledge)).outcome.granted == submitted.granted
    if first.requested.memory_mib:  # replay assumes a request where a log has none at all
        outcome = replayed(first, runs, policy)
        assert (outcome.granted, outcome.rejected) == (submitted.granted, submitted.rejected)


def test_the_steward_counts_the_cpus_that_a_default_gave():
    policy = "rules: [{name: r, defaults: {cpus: 4}, reservation: predicted}]"
    managed = managed_job(stored(decide("sbatch --mem=4000 --wrap solve", policy).decision), policy)
    granted = managed.decide(History(knowing(100))).outcome.granted
    assert (granted.cpus, granted.reservation_mib) == (4, 100)


def test_a_requeue_gives_what_the_ratio_gave_at_submission():
    policy = "rules: [{name: r, ratio: {memory_per_cpu: 1GiB}, reservation: predicted}]"
    words = "sbatch -N1 -n4 --mem=9000 --wrap solve"
    assert decide(words, policy).decision.outcome.granted.reservation_mib == 12288
    lowered = stored(decide(words, policy, knowledge=knowing(100)).decision)
    assert managed_job(lowered, policy).own.granted.reservation_mib == 12288

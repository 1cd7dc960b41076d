"""A decision stores why it did not lower a job, and `report` and `replay` put that into words."""

from dataclasses import replace

import pytest

from jobcache.shared_fs import spool
from jobcore import codec
from jobcore.records import Kept, Outcome
from jobcore.site.model import Queue, Site
from jobcore.site.paths import Places
from jobfit.plan.replay.deciding import why_kept
from support.deciding import decide, knowing, made_up_run, policy_of

BSUB = "bsub -q big -R rusage[mem=4000] ./solve"
LEARNS = "rules: [{reservation: predicted}]"


def reported_reasons(jobfit, record):
    record = replace(record, id="1")
    sizes = {"requested": record.requested, "granted": record.outcome.granted}
    run = made_up_run(100, 1_700_000_000, decision_id="1", signature=record.signature, **sizes)
    spool.write_batch(Places.of(Site(), jobfit.directory / "state").spool, [run, record])
    return [row["reason"] for row in jobfit.json("report")["not_lowered"]]


@pytest.mark.parametrize(
    ("policy", "knowledge", "kept"),
    [
        (LEARNS, knowing(200), None),
        (LEARNS, None, Kept.TOO_FEW_RUNS),
        (LEARNS, knowing(5000), Kept.FITS),
        (LEARNS, knowing(200, failed_mib=1000), Kept.AFTER_FAILURE),
        (LEARNS, knowing(200, usual_mib=1000), Kept.LARGER),
        ("rules: [{max: {cpus: 8}}]", knowing(200), Kept.NOT_IN_POLICY),
        ("rules: [{reservation: predicted, min: {memory: 4000MiB}}]", knowing(200), Kept.POLICY_MINIMUM),
        ("rules: [{reservation: predicted, never_below: 4000MiB}]", knowing(200), Kept.POLICY_MINIMUM),
    ],
)
def test_a_stored_outcome_says_why_its_job_was_kept(policy, knowledge, kept):
    outcome = decide(BSUB, policy, knowledge=knowledge).decision.outcome
    assert codec.loads(Outcome, codec.dumps(outcome)).kept is kept


@pytest.mark.parametrize("least_mib", [4000, 5000], ids=["at the minimum", "below it as asked"])
def test_a_job_that_the_schedulers_limits_hold_up_has_its_own_reason(jobfit, least_mib):
    site = Site(queues=(Queue("big", min_reservation_mib=least_mib),))
    record = decide(BSUB, LEARNS, site, knowing(200)).decision
    assert record.outcome.granted.reservation_mib == 4000
    assert reported_reasons(jobfit, record) == ["scheduler_limits"]
    actions = policy_of(LEARNS).rules[0].actions
    assert why_kept(record.requested, record.outcome, actions) == "the scheduler's own limits hold it up"


@pytest.mark.parametrize(
    ("knowledge", "reason"),
    [
        (None, "too_few_runs"),
        (knowing(5000), "fits"),
        (knowing(200, failed_mib=1000), "after_failure"),
        (knowing(200, usual_mib=1000), "larger"),
    ],
)
def test_a_record_of_an_earlier_release_has_its_reason_from_its_notes(jobfit, knowledge, reason):
    record = decide(BSUB, LEARNS, knowledge=knowledge).decision
    assert reported_reasons(jobfit, replace(record, outcome=replace(record.outcome, kept=None))) == [reason]


def test_a_job_that_an_earlier_release_kept_for_its_steps_still_has_that_reason(jobfit):
    record = decide(BSUB, LEARNS).decision
    stored = (
        codec.dumps(record).replace("too_few_runs", "steps").replace('"grounds":{', '"grounds":{"starts_steps":true,')
    )
    assert reported_reasons(jobfit, codec.loads(type(record), stored)) == ["steps"]

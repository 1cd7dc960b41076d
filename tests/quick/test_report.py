"""`report`, in each of its forms."""

import csv
import io
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from prometheus_client.parser import text_string_to_metric_families

from esub.service import queries
from jobcache.learning.r_predict import Knowledge
from jobcache.shared_fs import spool
from jobcore.records import (
    SENT_BACK,
    SHARES_CPUS,
    Action,
    DecisionContext,
    DecisionRecord,
    Ending,
    Fault,
    Outcome,
    SchedulerLimits,
    Usage,
)
from jobcore.resources import Resources
from jobcore.site.cluster import SlurmConfig
from jobcore.site.model import Site, SlurmSite
from jobcore.site.paths import Places
from jobfit.context import Context
from jobfit.output.views import money
from support.deciding import decide, estimate, knowing, made_up_run

START, GIB = 1_700_000_000, 1024
HOSTILE = '=cmd|<script>alert("x")</script>\\;=1\n'
SITE = "server_types: {default: {memory: 64GiB, slots: 16, price_per_hour: 16}}"


def job(
    day,
    asked,
    granted,
    demand,
    *,
    cpus=1,
    text="p",
    stalled_s=None,
    ending=Ending.COMPLETED,
    server_type="default",
    **more,
):
    """Of one hour, after a wait of a minute."""
    at, sizes = START + 86400 * day, [Resources(cpus, gib * GIB) for gib in (asked, granted)]
    usage = Usage(elapsed_s=3600, demand_mib=demand * GIB, hot_mib=demand * GIB / 2, swapin_delay_s=stalled_s)
    fields = {
        "usage": usage,
        "ended": at + 3600,
        "requested": sizes[0],
        "granted": sizes[1],
        "server_type": server_type,
    }
    run = made_up_run(0, at, ending, decision_id=str(day), **fields)
    more = {"mode": "enforce", "context": DecisionContext((), resizable=True), "project": text, **more}
    return run, DecisionRecord(
        str(day), at - 60, 1000, "lsf", "ab" * 8, text, policy="", requested=sizes[0], outcome=Outcome(sizes[1]), **more
    )


@pytest.fixture
def report(jobfit):
    def of(*jobs):
        spool.write_batch(
            Places.of(Site(), jobfit.directory / "state").spool, [record for pair in jobs for record in pair]
        )
        return jobfit.json("report", "--site", jobfit.file("site.yaml", SITE))

    return of


def test_memory_is_saved_in_money_only_while_it_is_the_scarcer_share(report):
    figures = report(job(0, 32, 8, 4), job(1, 8, 2, 1, cpus=8))
    assert [figures["memory"][f"{name}_gibh"] for name in ("asked", "granted", "demand", "hot")] == [40, 10, 5, 2.5]
    assert (figures["saved_gibh"], figures["saved_money"], len(figures["series"])) == (30, 6, 2)
    assert figures["server_types"][0]["delay_share"] is None


def test_swap_delay_and_kills_count_against_the_saving(report):
    figures = report(job(0, 16, 4, 8, stalled_s=900), job(1, 16, 4, 5, ending=Ending.NODE_FULL))
    assert (figures["saved_gibh"], figures["server_types"][0]["delay_share"]) == (16 * 0.75 - 8 - 5, 0.25)
    assert (figures["undersized"], figures["killed_for_memory"], figures["undersized_jobs"][0]["demand_mib"]) == (
        2,
        1,
        8 * GIB,
    )


def test_the_control_group_and_shadow_mode_are_kept_apart(report):
    shadow = job(4, 16, 16, 3, mode="shadow", shadow=Outcome(Resources(1, 2 * GIB)))
    figures = report(
        job(0, 16, 4, 1), job(1, 16, 6, 1), job(2, 16, 16, 1, control=True), job(3, 14, 14, 1, control=True), shadow
    )
    control = figures["against_control"]
    assert (control["saved_gibh"], control["saved_gibh_error"], control["control"]["wait_s"]) == (
        20,
        pytest.approx(2 * 2**0.5),
        60,
    )
    assert (figures["saved_gibh"], figures["shadow_gibh"], figures["undersized_if_enforced"]) == (22, 13, 1)
    assert (control["saved_node_hours"], figures["shadow_node_hours"]) == (20 / 64, 12 / 64)


def test_a_job_is_charged_the_more_of_its_cpus_and_its_gigabytes(report, jobfit):
    report(job(0, 16, 16, 1, text="a"), job(1, 2, 2, 1, cpus=8, text="b"), job(2, 16, 3, 1, text="b"))
    rows = list(csv.DictReader(io.StringIO(jobfit("report", "--csv", "-").out)))
    assert [(row["project"], float(row["unit_hours"]), float(row["asked_unit_hours"])) for row in rows] == [
        ("a", 16, 16),
        ("b", 11, 24),
    ]
    assert jobfit.json("report", "--since", "2023-11-16", "--unit-memory", "2GiB")["accounts"][-1]["unit_hours"] in (
        2,
        10,
    )


def test_users_text_stays_text_in_every_form(report, jobfit):
    report(
        job(0, 16, 4, 8, text=HOSTILE, server_type=HOSTILE, ending=Ending.NODE_FULL),
        job(3, 16, 4, 1),
        [Fault(1, "node", "hook-failed", 2)],
    )
    text = jobfit("report", "--html", "page", "--csv", "table", "--prometheus", "metrics").out
    jobfit("report", "--html", "own", "--user", "1000")
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.feed((jobfit.directory / "page").read_text() + (jobfit.directory / "own").read_text())
    assert ({"script", "src", "href"} & set(tags), "svg" in tags, "hook-failed, 2 times" in text) == (set(), True, True)
    for separator in ",;":
        rows = csv.reader(io.StringIO((jobfit.directory / "table").read_text()), delimiter=separator)
        assert not [cell for row in rows for cell in row if cell.startswith("=")]
    metrics = {
        family.name: family.samples
        for family in text_string_to_metric_families((jobfit.directory / "metrics").read_text())
    }
    assert (metrics["jobfit_jobs"][0].value, metrics["jobfit_swap_delay_ratio"]) == (2, [])
    report(job(5, 16, 4, 1, server_type=HOSTILE, stalled_s=36))
    families = text_string_to_metric_families(jobfit("report", "--prometheus", "-").out)
    assert [s.labels for f in families for s in f.samples if "delay" in s.name] == [{"server_type": HOSTILE}]


def test_an_empty_store_and_bad_options(jobfit):
    assert "No measured job" in jobfit("report", "--html", "page", "--csv", "table", "--prometheus", "metrics").out
    assert "neither a date" in jobfit("report", "--since", "lately", status=2).err
    assert "cannot be written" in jobfit("report", "--html", "no/such/page", status=2).err
    assert "only one form" in jobfit("report", "--json", "--csv", "-", status=2).err


def changed(pair, usage=None, **fields):
    run, decision = pair
    return replace(run, usage=replace(run.usage, **usage or {}), **fields), decision


@pytest.mark.parametrize(
    ("amount", "currency", "text"),
    [
        (-0.00112, "USD", "0.00 USD"),
        (0.606, "EUR", "0.61 EUR"),
        (-12.5, "£", "-£12.50"),
        (99.996, "€", "€100"),
        (1234567.89, "zł", "1,234,568 zł"),
    ],
)
def test_money_has_a_currency_and_sensible_digits(amount, currency, text):
    assert money(amount, currency) == text


def test_it_leads_with_node_hours_and_money_in_the_sites_currency(report, jobfit):
    figures = report(job(0, 32, 8, 4), job(1, 8, 2, 1, cpus=8))
    assert [figures[f"{name}node_hours"] for name in ("requested_", "", "saved_")] == [1, 0.625, 0.375]
    text = jobfit("report", "--html", "page", "--site", jobfit.file("euro.yaml", f"{SITE}\ncurrency: EUR")).out
    assert text.startswith("Saved 0.375 node-hours, 38% of the 1 that were asked for, worth 6.00 EUR.\n")
    assert "<b>6.00 EUR</b>" in (jobfit.directory / "page").read_text()
    assert jobfit.json("report", "--node", "32:32GiB")["saved_node_hours"] == 0.75
    assert "not a currency" in jobfit("report", "--site", jobfit.file("bad.yaml", "currency: 5"), status=2).err


@pytest.mark.parametrize(
    ("demand", "usage", "more", "saved_gibh"),
    [
        (12, {}, {}, 4),
        (20, {}, {}, 0),
        (12, {"swapped_mib": 6 * GIB, "pool_mib": 2 * GIB}, {}, 8),
        (12, {}, {"resident_cap_mib": 4 * GIB}, 12),
        (12, {}, {"resident_cap_mib": 4 * GIB, "actions": (Action(1, "cap-lifted", ""),)}, 4),
        (8, {}, {"reservations": ((1800, GIB),), "timeline": ((0, 2 * GIB), (1800, 8 * GIB))}, 10),
    ],
    ids=["within its request", "beyond it", "partly in swap", "capped", "cap lifted", "followed"],
)
def test_memory_used_above_a_reservation_is_no_saving(report, demand, usage, more, saved_gibh):
    figures = report(changed(job(0, 16, 4, demand), usage, **more))
    assert (figures["saved_gibh"], figures["saved_node_hours"]) == (saved_gibh, saved_gibh / 64)
    assert figures["saved_money"] == saved_gibh / 4


def test_a_change_by_the_jobs_owner_is_neither_saving_nor_loss(report):
    raised, cut = (changed(job(day, 16, 4, 1), granted=Resources(1, gib * GIB)) for day, gib in enumerate((32, 2)))
    figures = report(raised, cut)
    assert (figures["saved_node_hours"], figures["saved_gibh"], figures["lowered"]) == (0, 0, 0)
    assert [(row["reason"], row["jobs"]) for row in figures["not_lowered"]] == [("changed_by_owner", 2)]


def test_every_harmed_job_is_listed_and_none_that_would_have_died_anyway(report, jobfit):
    fewer = {"requested": Resources(4, 16 * GIB), "own_cpus": 4, "cpu_profile": ((4.0, 3600.0),)}
    figures = report(
        *(job(day, 16, 4, 5, ending=Ending.NODE_FULL) for day in range(12)),
        job(12, 16, 4, 4, ending=Ending.SCHEDULER_LIMIT),
        changed(job(13, 16, 4, 8), {"frozen_s": 60}),
        job(14, 16, 4, 8, stalled_s=900),
        changed(job(15, 16, 4, 1), **fewer),
        changed(job(16, 16, 4, 1, ending=Ending.WALLTIME), **fewer),
        *(job(17, 16, 4, 15.9, ending=Ending.SCHEDULER_LIMIT), job(18, 16, 16, 16, ending=Ending.SCHEDULER_LIMIT)),
        *(job(19, 16, 4, 8), job(20, 16, 4, 1, ending=Ending.WALLTIME), job(21, 16, 4, 1, ending=Ending.FAILED)),
    )
    harms = [row["harm"] for row in figures["harmed_jobs"]]
    assert harms == ["timed_out", "slowed", "slowed", "frozen", *["killed"] * 13]
    assert (figures["killed_for_memory"], len(figures["outgrown_jobs"])) == (15, 2)
    text, page = jobfit("report", "--html", "page").out, (jobfit.directory / "page").read_text()
    for row in (*figures["harmed_jobs"], *figures["outgrown_jobs"]):
        assert (row["job_id"] in text, row["job_id"] in page) == (True, True)
    assert ("33% longer, waiting for swap" in text, "300% longer, on fewer CPUs" in text) == (True, True)


BSUB, SBATCH = "bsub -R rusage[mem=4000] ./solve", "sbatch --mem=4000 --wrap ./solve"
CONSTRAINED = Site(slurm=SlurmSite(config=SlurmConfig()))


def learned_from(*endings):
    runs = [made_up_run(100, at, ending) for at, ending in enumerate(endings)]
    return Knowledge("any", estimates=(estimate("default", runs),))


def decided(day, line, demand_mib=100, elapsed_s=3600, ending=Ending.COMPLETED, profile=(), **how):
    """A run of a job as the real decision leaves it."""
    record = replace(decide(line, **how).decision, id=str(day))
    sizes = {"requested": record.requested, "granted": record.outcome.granted, "cpu_profile": profile}
    more = {"usage": Usage(0, elapsed_s, demand_mib=demand_mib), "decision_id": record.id, **sizes}
    return made_up_run(0, START + day, ending, signature=record.signature, **more), record


def test_each_job_that_was_not_lowered_has_its_reason(report, jobfit):
    cases = [
        ("too_few_runs", BSUB, {}),
        ("too_few_runs", BSUB, {"knowledge": learned_from(Ending.COMPLETED)}),
        ("after_failure", BSUB, {"knowledge": learned_from(Ending.COMPLETED, Ending.NODE_FULL)}),
        ("after_failure", BSUB, {"knowledge": knowing(200, failed_mib=1000)}),
        ("larger", BSUB, {"knowledge": knowing(200, usual_mib=1000)}),
        ("fits", BSUB, {"knowledge": knowing(5000)}),
        (
            "no_sidecar",
            SBATCH,
            {"knowledge": knowing(200, scheduler_limits=SchedulerLimits.FIXED), "site": CONSTRAINED},
        ),
        ("no_request", "sbatch --wrap ./solve", {"knowledge": knowing(200)}),
        ("opted_out", BSUB, {"environment": {"JOBFIT_OPT_OUT": "1"}}),
        ("cannot_learn", "bsub -I -R rusage[mem=4000] bash", {}),
        ("shadow", BSUB, {"knowledge": knowing(200), "policy": "{mode: shadow, rules: [{reservation: optimal}]}"}),
        ("not_in_policy", BSUB, {"policy": "rules: [{max: {cpus: 8}}]"}),
        ("raised", BSUB, {"policy": "rules: [{reservation: 8GiB}]"}),
    ]
    figures = report(
        *(decided(day, line, **how) for day, (_, line, how) in enumerate(cases)),
        decided(50, BSUB, knowledge=knowing(200)),
        job(51, 16, 16, 1, control=True),
        [replace(made_up_run(1, START), requested=None, granted=None)],
    )
    found = sorted(row["reason"] for row in figures["not_lowered"] for _ in range(row["jobs"]))
    assert found == sorted(["control", "no_decision", *(reason for reason, _, _ in cases)])
    assert "Lowered: 1 of 16 jobs, 6%." in jobfit("report").out


@pytest.mark.parametrize(
    ("line", "how", "options"),
    [
        ("sbatch --mem=16G -t 600 --wrap ./a", {}, "--mem=1400M --time=2:00:00"),
        ("sbatch -c 4 --mem-per-cpu=4G --wrap ./a", {}, "--mem-per-cpu=350M"),
        (
            "sbatch -c 4 --mem-per-cpu=4G --wrap ./a",
            {"profile": ((0.9, 3600),)},
            "--cpus-per-task=1 --mem-per-cpu=1400M",
        ),
        ("sbatch -N 1 -n 4 --mem=16G --wrap ./a", {"profile": ((0.9, 3600),)}, "--mem=1400M"),
        ("sbatch -N 2 --mem=16G --wrap ./a", {}, "--mem=700M"),
        ("sbatch --mem=1500 -t 120 --wrap ./a", {}, None),
        ("sbatch --mem=1024 -t 600 --wrap ./a", {"ending": Ending.SCHEDULER_LIMIT}, "--mem=1800M"),
        ("bsub -M 16000 -R rusage[mem=16000] -W 600 ./a", {}, '-R "rusage[mem=1400]" -W 2:00'),
        ("bsub -M 1024 -R rusage[mem=500] ./a", {}, '-R "rusage[mem=1400]" -M 1400'),
        ("bsub -n 4 -R rusage[mem=4GB/task] ./a", {}, '-R "rusage[mem=350/task]"'),
    ],
)
def test_a_user_is_told_the_request_to_use_next_time(report, jobfit, line, how, options):
    report(*(decided(day, line, 1000, **how) for day in range(3)))
    assert [row["options"] for row in jobfit.json("report", "--user", "1000")["advice"]] == [options]
    assert (options or "the same") in jobfit("report", "--user", "1000").out


def test_a_user_and_the_helpdesk_get_the_stores_figures_from_the_submit_service(report, jobfit, monkeypatch):
    mine = [changed(job(day, 16, 4, 1), uid=4242) for day in range(120)]  # on two pages
    whole = report(*((run, replace(decision, uid=4242)) for run, decision in mine), job(200, 32, 8, 4))
    own = jobfit.json("report", "--user", "4242", "--since", "2023-11-20")
    places, site = Places.of(Site(), jobfit.directory / "state"), jobfit.directory / "site.yaml"
    monkeypatch.setattr(Context, "owns_state", False)
    monkeypatch.setattr("jobfit.client.service_client._call", lambda _, message: queries.consult(places, 4242, message))
    assert (own["user"], own["jobs"] // 10, jobfit.json("report", "--since", "2023-11-20")) == ("4242", 11, own)
    assert "shown only to root" in jobfit("report", "--user", "1000", status=1).err
    monkeypatch.setattr("esub.service.access.Caller.sees_all_jobs", True)
    assert jobfit.json("report", "--site", site) == whole
    monkeypatch.setattr("jobcache.shared_fs.snapshot.KEPT_PAGES", 1)
    (places.snapshot / "users/4242/runs-000000000").unlink()
    assert "only the latest 10,000 jobs of 4242." in jobfit("report").out


def held_for(pair, seconds, credited_s=0):
    usage = {"elapsed_s": 3600 - seconds, "frozen_s": seconds, "held_s": seconds, "credited_s": credited_s}
    return changed(pair, usage)


def test_every_form_of_the_report_tells_of_waits(report, jobfit):
    figures = report(held_for(job(0, 32, 8, 8), 1800, 1920), held_for(job(1, 32, 8, 8), 60, 120), job(2, 32, 8, 8))
    keys = ("held", "held_s", "longest_held_s", "credited_s", "frozen")
    assert [figures[key] for key in keys] == [2, 1860, 1800, 2040, 0]
    assert [row["what"] for row in figures["harmed_jobs"]] == ["ran 100% longer, held for memory"]
    text = jobfit("report", "--html", "page", "--prometheus", "metrics").out
    words = "2 jobs waited for memory on a node, for 31m in all and at most 30m. Time limits were raised by 34m in all."
    assert (words in text, words in (jobfit.directory / "page").read_text()) == (True, True)
    families = text_string_to_metric_families((jobfit.directory / "metrics").read_text())
    values = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    names = [("job_events", "held"), ("lost_seconds", "held"), ("longest_held_seconds",), ("credited_seconds",)]
    assert [values[(f"jobfit_{name}", *labels)] for name, *labels in names] == [2, 1860, 1800, 2040]


def test_a_held_job_is_charged_for_its_wait_and_would_not_have_waited_as_asked(report):
    figures = report(held_for(job(0, 32, 8, 8), 1800))
    assert (figures["node_hours"], figures["requested_node_hours"]) == (8 / 64, 32 / 64 / 2)


def test_a_job_that_borrowed_cpus_is_charged_their_use_and_only_the_time_that_it_lost(report):
    fewer = {"requested": Resources(8, GIB), "own_cpus": 8, "cpu_profile": ((4.0, 3600.0),)}
    usage, actions = {"cpu_s": 3 * 3600, "shared_s": 900}, (Action(0, SHARES_CPUS, ""),)
    figures = report(changed(job(0, 1, 1, 1), usage, actions=actions, **fewer))
    assert (figures["node_hours"], figures["requested_node_hours"], figures["shared_s"]) == (3 / 16, 0.75 * 8 / 16, 900)
    assert figures["harmed_jobs"][0]["what"].startswith("ran 33% longer, sharing CPUs")


@pytest.mark.parametrize(("credited_s", "harms"), [(120, []), (0, ["timed_out"])])
def test_a_time_out_after_a_wait_is_harm_only_if_the_wait_was_not_credited(report, credited_s, harms):
    figures = report(held_for(job(0, 32, 8, 8, ending=Ending.WALLTIME), 100, credited_s))
    assert [row["harm"] for row in figures["harmed_jobs"]] == harms


def test_a_run_that_was_sent_back_counts_whole_and_its_rerun_is_not_its_owners_change(report):
    first, decided = changed(
        held_for(job(0, 32, 8, 8, ending=Ending.SIGNALLED), 1800), actions=(Action(5, SENT_BACK, ""),)
    )
    again = replace(job(1, 32, 32, 30)[0], decision_id=first.decision_id, job_id=first.job_id)
    figures = report((again,), (first, decided))
    assert (figures["sent_back"], figures["killed_for_memory"], figures["saved_node_hours"]) == (1, 0, -8 / 64)
    assert [row["reason"] for row in figures["not_lowered"]] == ["sent_back"]
    assert [row["harm"] for row in figures["harmed_jobs"]] == ["sent_back"]

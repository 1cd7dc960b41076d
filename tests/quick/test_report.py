"""`report`, in each of its forms."""

import csv
import io
from html.parser import HTMLParser

import pytest
from prometheus_client.parser import text_string_to_metric_families

from jobcache.records import DecisionContext, DecisionRecord, Ending, Fault, Outcome, Usage
from jobcache.resources import Resources
from jobcache.shared_fs import spool
from jobcache.site import Site
from jobcache.site.paths import Places
from support.deciding import made_up_run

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
    more = {"mode": "enforce", "grounds": DecisionContext((), resizable=True), "project": text, **more}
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
    assert (figures["saved_gibh"], figures["server_types"][0]["delay_share"]) == (16 * 0.75 - 4 - 4, 0.25)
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
    assert (figures["saved_gibh"], figures["shadow_gibh"], figures["undersized_if_enforced"]) == (22, 14, 1)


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
    report(job(0, 16, 4, 8, text=HOSTILE, server_type=HOSTILE), job(3, 16, 4, 1), [Fault(1, "node", "hook-failed", 2)])
    text = jobfit("report", "--html", "page", "--csv", "table", "--prometheus", "metrics").out
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.feed((jobfit.directory / "page").read_text())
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

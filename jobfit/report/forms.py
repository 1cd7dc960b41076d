"""Formats the report as text, as an HTML page and as CSV."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Optional

from jobcore import masking
from jobcore.service.faults import describe
from jobfit import __version__
from jobfit.context import SHIPPED
from jobfit.output import files, views
from jobfit.output.views import Json, money
from jobfit.report import waste
from jobfit.report.figures import ACCOUNT
from jobfit.report.numbers import amount, duration, percent, share, size
from jobfit.report.waste import advice_cells

if TYPE_CHECKING:
    import jinja2

AMOUNTS = {"asked_gibh": "asked", "granted_gibh": "granted", "demand_gibh": "demand", "hot_gibh": "hot set"}
_ALSO = {
    "resized": "resized while they waited",
    "followed": "resized while they ran",
    "undersized": "undersized",
    "undersized_if_enforced": "undersized if shadow mode were enforced",
    "requeued": "requeued",
}


def as_text(report: Json) -> str:
    faults = [
        f"Fault {kind}, {count} times so far: {describe(kind, report['faults_by_user'])}"
        for kind, count in report["faults"].items()
    ]
    if not report["jobs"]:
        whose = f" of {report['user']}" if report.get("user") else ""
        hint = " For imported jobs, run `jobfit replay`." if report["imported"] else ""
        return masking.lines([f"No measured job{whose} ended in that period.{hint}", *faults])
    details = [_advice(report)] if report.get("user") else [_server_types(report), _wasters(report)]
    parts = [
        masking.lines(_summary(report)),
        masking.lines(waste.sentences(report)),
        *(f"{each.title}:\n{views.table(each.rows, each.headers)}" for each in waste.tables(report)),
        _lowering(report),
        waits(report),
        *_harm(report),
        *details,
        masking.lines(faults),
    ]
    return masking.printable("\n\n".join(filter(None, parts)))


def _summary(report: Json) -> Iterator[str]:
    asked, saved, currency = report["requested_node_hours"], report["saved_node_hours"], report["currency"]
    yield (
        f"{'Lost' if saved < 0 else 'Saved'} {amount(abs(saved))} node-hours, {share(abs(saved), asked)}"
        f" of the {amount(asked)} that were asked for{_worth(report['saved_money'], currency, saved < 0)}."
    )
    whose = f" of {report['user']}" if report.get("user") else ""
    period = f"from {views.when(report['first'])} to {views.when(report['last'])}"
    yield f"{views.counted(report['jobs'], 'job')}{whose}, {period}."
    yield from caveats(report)
    yield "GiB-hours: " + ", ".join(f"{name} {amount(report['memory'][key])}" for key, name in AMOUNTS.items()) + "."
    above = f", after the {amount(report['above_gibh'])} that jobs used above their reservations"
    yield f"Memory saved: {amount(report['saved_gibh'])} GiB-hours{above if report['above_gibh'] else ''}."
    if report["shadow_node_hours"] or report["shadow_gibh"]:
        yield (
            f"Enforcing the rules in shadow mode would have saved {amount(report['shadow_node_hours'])} node-hours"
            f" and {amount(report['shadow_gibh'])} GiB-hours more."
        )
    if (control := report["against_control"]) and not report.get("user"):
        held, others = control["control"], control["enforced"]
        yield (
            f"Against the control group of {held['jobs']:,}:"
            f" {amount(control['saved_node_hours'], control['saved_node_hours_error'])} node-hours and"
            f" {amount(control['saved_gibh'], control['saved_gibh_error'])} GiB-hours"
            f"{_worth(control['saved_money'], currency)}."
        )
        yield f"Mean wait: {duration(others['wait_s'])}, and {duration(held['wait_s'])} in the control group."


def caveats(report: Json) -> Iterator[str]:
    """Yield what a reader has to know to understand the headline saving."""
    node, unsized = report["node"], report["on_default_node"]
    if unsized:
        which = "A node" if unsized == report["jobs"] else f"For {views.counted(unsized, 'job')}, a node"
        gpus = f", with {views.counted(node['gpus'], 'GPU')}" if "gpus" in node else ""
        yield f"{which} is taken to have {node['cpus']} CPUs and {size(node['memory_mib'])}{gpus}; see --node."
    if gpu_hours := report["uncounted_gpu_hours"]:
        yield (
            f"Node-hours leave out {amount(gpu_hours)} GPU-hours, since it is unknown how many GPUs those nodes have;"
            " give --node CPUS:MEMORY:GPUS, or the server types' `gpus`."
        )
    yield from report["warnings"]
    if report["saved_gibh"] > 0 >= report["saved_node_hours"] and not report["harmed"]:
        gpus = " or GPUs" if report["efficiency"]["gpu_hours"] else ""
        yield f"The memory that was saved frees no node, since these jobs take a larger share of its CPUs{gpus}."
    if report["saved_money"] is None and not report.get("user"):
        sizes = ", `memory` and `slots`" if unsized else ""
        yield f"For money, give the server types `price_per_hour`{sizes} in site.yaml."
    elif report["saved_money"] is not None and report["unpriced"]:
        yield f"The money leaves out {views.counted(report['unpriced'], 'job')} on server types with no price."
    if names := report.get("cut_short"):
        yield f"It has only the latest 10,000 jobs of {', '.join(names)}. Root gets all, on the collector's machine."


def _worth(value: Optional[float], currency: str, negated: bool = False) -> str:
    return "" if value is None else f", worth {money(-value if negated else value, currency)}"


def _lowering(report: Json) -> str:
    jobs, lowered = report["jobs"], report["lowered"]
    text = f"Lowered: {lowered:,} of {views.counted(jobs, 'job')}, {share(lowered, jobs)}."
    if events := [f"{report[event]:,} {words}" for event, words in _ALSO.items() if report[event]]:
        text += f" Of all the jobs: {', '.join(events)}."
    rows = [
        (f"{row['jobs']:,}", share(row["jobs"], jobs), amount(row["node_hours"]), row["text"])
        for row in report["not_lowered"]
    ]
    return f"{text}\n{views.table(rows, ('jobs', 'share', 'node-hours', 'not lowered, since'))}" if rows else text


def waits(report: Json) -> str:
    """Return sentences on the time that jobs lost on their nodes, and on the time that they were credited."""

    def time_of(key: str) -> str:
        return duration(report[key])

    sentences = ["No job waited for memory on its node."]
    if report["held"]:
        sentences = [
            f"{views.counted(report['held'], 'job')} waited for memory on a node, for {time_of('held_s')} in all"
            f" and at most {time_of('longest_held_s')}."
        ]
    if report["sent_back"]:
        sentences.append(f"Nodes sent {views.counted(report['sent_back'], 'job')} back to the queue.")
    if report["shared_s"]:
        sentences.append(f"Sharing CPUs cost {time_of('shared_s')}.")
    if report["credited_s"]:
        sentences.append(f"Time limits were raised by {time_of('credited_s')} in all.")
    return " ".join(sentences)


def cpus_cell(row: Json) -> str:
    """Return the CPUs that a job had, with those that it asked for if they differ."""
    asked, granted = row["asked_cpus"], row["granted_cpus"]
    return str(granted) if granted == asked else f"{granted} of {asked}"


def _harm(report: Json) -> Iterator[str]:
    def cells(row: Json) -> list[str]:
        sizes = (size(row[key]) for key in ("asked_mib", "granted_mib", "demand_mib"))
        return [row["job_id"], row["user"], row["label"], views.when(row["ended"]), cpus_cell(row), *sizes]

    headers = ("job", "user", "program", "ended", "CPUs", "asked", "granted", "demand")
    if rows := [[*cells(row), row["what"]] for row in report["harmed_jobs"]]:
        yield f"Harmed: {views.counted(len(rows), 'job')}.\n{views.table(rows, (*headers, 'what happened'))}"
    else:
        yield "Harmed: none."
    if rows := list(map(cells, report["outgrown_jobs"])):
        count = report["outgrew_request"]
        latest = f" These are the latest {len(rows)}; see --top." if len(rows) < count else ""
        heading = f"Killed for outgrowing their own requests, as without jobfit: {views.counted(count, 'job')}."
        yield f"{heading}{latest}\n{views.table(rows, headers)}"


def _server_types(report: Json) -> str:
    rows = ((t["name"], t["jobs"], t["below_demand"], percent(t["delay_share"])) for t in report["server_types"])
    return views.table(rows, ("server type", "jobs", "below demand", "swap delay"))


def _wasters(report: Json) -> str:
    rows = [
        (w["user"], w["label"], w["signature"], w["jobs"], *(amount(w[key]) for key in AMOUNTS))
        for w in report["wasters"]
    ]
    table = views.table(rows, ("user", "program", "signature", "jobs", *AMOUNTS.values()))
    return f"The programs that ask for most memory that they do not use, in GiB-hours:\n{table}" if rows else ""


def _advice(report: Json) -> str:
    rows = [(row["label"], row["last_job"], f"{row['jobs']:,}", *advice_cells(row)) for row in report["advice"]]
    table = views.table(rows, ("program", "last job", "jobs", "asked", "largest demand", "next time"))
    return f"The request to use next time, for work of the same size:\n{table}" if rows else ""


def as_csv(report: Json) -> str:
    columns = ("user", "project", *ACCOUNT)
    rows = ([account[column] for column in columns] for account in report["accounts"])
    return b"".join(files.csv_lines([columns, *rows])).decode()


def page_environment() -> jinja2.Environment:
    """Return a new environment for the templates of HTML pages, which escapes every value."""
    import jinja2  # slow to import, and most reports are text

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(str(SHIPPED / "etc/report")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def as_html(report: Json) -> str:
    """Return the report as one page. Its charts are CSS and SVG, and it has no script and fetches nothing."""
    environment = page_environment()
    environment.filters.update(amount=amount, percent=percent, size=size, duration=duration, when=views.when)
    environment.filters.update(share=share, counted=views.counted, cpus=cpus_cell, advice=advice_cells)
    environment.filters.update(money=lambda value: money(value, report["currency"]))
    return environment.get_template("report.html.j2").render(
        report=report,
        caveats=list(caveats(report)),
        efficiency=list(waste.sentences(report)),
        waste=list(waste.tables(report)) if report["jobs"] else [],
        waits=waits(report),
        amounts=AMOUNTS,
        describe_fault=describe,
        version=__version__,
        host=os.uname().nodename,
    )

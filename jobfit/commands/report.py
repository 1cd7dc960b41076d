"""jobfit report: sums up everybody's runs or one user's, as text, JSON, a page, CSV or metrics."""

from __future__ import annotations

from argparse import Namespace

from esub.submitters import submitter_of
from jobcore.cost import Node
from jobfit import period
from jobfit.context import Context
from jobfit.output import files, views
from jobfit.report import forms
from jobfit.report.advice import Adviser
from jobfit.report.cluster import ClusterFacts
from jobfit.report.figures import Figures, Json
from jobfit.report.page import as_html
from jobfit.report.sources import open_source


def execute(context: Context, arguments: Namespace) -> int:
    since, until = period.of(arguments)
    # The metrics are for a node exporter to read. The rest name users' programs and projects.
    wanted = [
        (arguments.html, as_html, 0o600),
        (arguments.csv, forms.as_csv, 0o600),
        (arguments.prometheus, forms.as_prometheus, 0o644),
    ]
    report = _gather(context, arguments, since, until)
    for path, form, mode in wanted:
        if path:
            files.write(path, form(report).encode("utf-8", "replace"), mode)
    if arguments.json:
        views.print_json(report)
    elif not any(files.is_stdout(path) for path, _, _ in wanted):
        print(forms.as_text(report))
    return 0


def _gather(context: Context, arguments: Namespace, since: float, until: float) -> Json:
    source = open_source(context, getattr(arguments, "user", None), since, until, views.warn)
    given = getattr(arguments, "node", None)
    cluster = ClusterFacts(context.site, Node(*given) if given else None, since, source.uid)
    figures, adviser = Figures(context.site, arguments.unit_memory, arguments.top, cluster), Adviser(context.site)
    with views.progress(0, "job") as (advance, _):
        for job_history in source.job_histories:
            figures.add(job_history)
            if job_history.run and source.uid is not None:
                adviser.add(job_history.run, job_history.decision)
            advance(1)
    return {
        **figures.to_json(source.faults),
        "user": None if source.uid is None else submitter_of(source.uid).name,
        "advice": adviser.to_json(),
        "cut_short": [submitter_of(uid).name for uid in source.cut_short],
    }

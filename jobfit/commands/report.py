"""`jobfit report`: sums up everybody's runs or one user's, as text, JSON, a page, CSV or metrics."""

from __future__ import annotations

from argparse import Namespace

from jobcore.cost import Node
from jobfit.context import Context
from jobfit.options.values import period_of
from jobfit.output import files, views
from jobfit.report import forms
from jobfit.report.cluster import ClusterFacts
from jobfit.report.figures import gather
from jobfit.report.sources import open_source


def execute(context: Context, arguments: Namespace) -> int:
    since, until = period_of(arguments)
    # The metrics are for a node exporter to read. The rest name users' programs and projects.
    wanted = [
        (arguments.html, forms.as_html, 0o600),
        (arguments.csv, forms.as_csv, 0o600),
        (arguments.prometheus, forms.as_prometheus, 0o644),
    ]
    source = open_source(context, arguments.user, since, until, views.warn)
    cluster = ClusterFacts(context.site, Node(*arguments.node) if arguments.node else None, since, source.uid)
    report = gather(context.site, source, cluster, arguments.unit_memory, arguments.top)
    for path, form, mode in wanted:
        if path:
            files.write(path, form(report).encode("utf-8", "replace"), mode)
    if arguments.json:
        views.print_json(report)
    elif not any(files.is_stdout(path) for path, _, _ in wanted):
        print(forms.as_text(report))
    return 0

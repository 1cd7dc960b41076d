"""`jobfit report`: sums up everybody's runs or one user's, as text, JSON, a page, CSV, metrics or mail."""

from __future__ import annotations

from argparse import Namespace

from jobcore.cost import Node
from jobcore.errors import InputError
from jobfit.context import Context
from jobfit.options.values import period_of
from jobfit.output import files, views
from jobfit.report import forms, metrics
from jobfit.report.cluster import ClusterFacts
from jobfit.report.figures import gather
from jobfit.report.sources import open_source
from jobfit.report.tallied import open_tallies
from jobfit.report.totals import Scope


def execute(context: Context, arguments: Namespace) -> int:
    if arguments.mail:
        from jobfit.commands.report_mail import mail_digests  # the libraries for mail are slow to import

        return mail_digests(context, arguments)
    if arguments.dry_run or arguments.threshold is not None:
        raise InputError("--dry-run and --threshold are about the digests; add --mail")
    since, until = period_of(arguments)
    # The metrics are for a node exporter to read. The rest name users' programs and projects.
    wanted = [
        (arguments.html, forms.as_html, 0o600),
        (arguments.csv, forms.as_csv, 0o600),
        (arguments.prometheus, metrics.as_prometheus, 0o644),
    ]
    source = open_source(context, arguments.user, since, until, views.warn)
    cluster = ClusterFacts(context.site, Node(*arguments.node) if arguments.node else None, since, source.uid)
    with open_tallies(context.places, source, cluster) as tallied:
        scope = Scope(since, until, source.uid)
        report = gather(context.site, tallied, scope, cluster, arguments.unit_memory, arguments.top)
    for path, form, mode in wanted:
        if path:
            files.write(path, form(report).encode("utf-8", "replace"), mode)
    if arguments.json:
        views.print_json(report)
    elif not any(files.is_stdout(path) for path, _, _ in wanted):
        print(forms.as_text(report))
    return 0

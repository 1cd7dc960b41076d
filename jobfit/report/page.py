"""The report as one HTML page. Its charts are CSS and SVG, and it has no script and fetches nothing."""

from __future__ import annotations

import os

import jinja2

from jobcore.service.faults import describe
from jobfit import __version__
from jobfit.context import SHIPPED
from jobfit.output import views
from jobfit.output.money import money
from jobfit.report import forms
from jobfit.report.figures import Json


def as_html(report: Json) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(str(SHIPPED / "etc/report")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(amount=forms.amount, percent=forms.percent, size=views.size, when=views.when)
    environment.filters.update(
        share=forms.share, counted=views.counted, cpus=forms.cpus_cell, advice=forms.advice_cells
    )
    environment.filters.update(money=lambda value: money(value, report["currency"]))
    return environment.get_template("report.html.j2").render(
        report={"user": None, **report},
        caveats=list(forms.caveats(report)),
        amounts=forms.AMOUNTS,
        describe_fault=describe,
        version=__version__,
        host=os.uname().nodename,
    )

"""jobfit report: sums up the store's runs, as text, JSON, a page, CSV or metrics."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from pathlib import Path

from jobcache.errors import InputError, JobfitError
from jobcache.files import write_atomic
from jobcache.records import Fault
from jobcache.service.faults import dropped_faults
from jobcache.shared_fs import snapshot
from jobcache.store.reader import all_stories
from jobfit import period, views
from jobfit.context import Context
from jobfit.report import forms
from jobfit.report.figures import Figures
from jobfit.report.page import as_html


def execute(context: Context, arguments: Namespace) -> int:
    since, until = period.of(arguments)
    # The metrics are for a node exporter to read. The rest name users' programs and projects.
    wanted = [
        (arguments.html, as_html, 0o600),
        (arguments.csv, forms.as_csv, 0o600),
        (arguments.prometheus, forms.as_prometheus, 0o644),
    ]
    outputs = [output for output in wanted if output[0]]
    to_stdout = [path for path, _, _ in outputs if str(path) == "-"]
    if len(to_stdout) + arguments.json > 1:
        raise InputError("only one form can go to standard output; give the others a file")
    for path, _, _ in outputs:
        if path not in to_stdout and (path.is_dir() or not (path.exists() or os.access(path.parent, os.W_OK))):
            raise InputError(f"{path}: the report cannot be written there; choose another file")
    if not context.owns_state:
        raise JobfitError(
            "the report covers every user; make it as root or the jobfit account, on the collector's machine"
        )
    context.collect()
    figures = Figures(context.site, arguments.unit_memory, arguments.top)
    with views.progress(0, "job") as (advance, _):
        for story in all_stories(context.places, since, until):
            figures.add(story)
            advance(1)
    with context.places.as_account():
        unsent = [Fault(0, "", kind, count) for kind, count in dropped_faults(context.places).items()]
        report = figures.to_json([*snapshot.read_faults(context.places.snapshot), *unsent])
    for path, form, mode in outputs:
        _write(path, form(report).encode("utf-8", "replace"), mode)
    if arguments.json:
        views.print_json(report)
    elif not to_stdout:
        print(forms.as_text(report))
    return 0


def _write(path: Path, data: bytes, mode: int) -> None:
    if str(path) == "-":
        sys.stdout.buffer.write(data)
    elif path.is_symlink() or (path.exists() and not path.is_file()):
        path.write_bytes(data)
    else:
        write_atomic(path, data, path.stat().st_mode & 0o777 if path.exists() else mode)

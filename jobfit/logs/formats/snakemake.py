"""Reads Snakemake's benchmark files, plain or extended. Their sizes are MiB, and they have no dates."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from jobcore.records import Ending
from jobcore.site.model import Site
from jobfit.logs.formats.plain import neutral_request
from jobfit.logs.past_job import Entry, PastJob, Row, Skipped, by_name, by_rule, checked_mib, steady_profile, timing
from jobfit.logs.tables.table import Table

NAMES = {
    **{"elapsed": "s", "clock": "hms", "peak": "maxrss", "cpu_time": "cputime", "cpu_pct": "meanload"},
    **{"rule": "rulename", "wildcards": "wildcards", "cpus": "threads", "resources": "resources"},
}
_MEMORY = re.compile(r"""\bmem_(mi?b)['"]?: ['"]?(\d{1,12})""")  # its executors ask for mem_mb as so many MiB


def read_benchmark(table: Table, site: Site, path: Path) -> Iterator[Entry]:
    """A file that names no rule is known by its path, with the digits masked."""
    for line, cells in table:
        if isinstance(cells, str):
            yield Skipped(line, cells)
            continue
        try:
            yield _job(Row(cells, table.columns), table, site, path, line)
        except ValueError as error:
            yield Skipped(line, str(error))


def _job(row: Row, table: Table, site: Site, path: Path, line: int) -> PastJob:
    notation, rule = table.notation, row.read("rule", str)
    times = timing(None, None, None, row.measure("elapsed", notation.seconds, "s"))
    sizes = dict(_MEMORY.findall(row.text("resources")))
    request = neutral_request(site, row.read("cpus", notation.count) or 1, int(sizes.get("mb", sizes.get("mib", 0))))
    identity = by_rule(rule, "", row.text("wildcards")) if rule else by_name(path.name, str(path.absolute().parent))
    peak_mib = checked_mib(row.measure("peak", notation.mib, "mib"))
    return PastJob(
        *(f"line-{line}", "", request, identity, Ending.COMPLETED, peak_mib, *times),
        name=rule or str(path),
        cpu_profile=steady_profile(row.measure("cpu_time", notation.seconds, "s"), times[0]),
    )

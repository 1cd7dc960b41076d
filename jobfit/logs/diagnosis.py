"""Tells the user what is wrong with a log: a form that is not read, a missing column, or implausible figures."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterator
from typing import Optional

from jobcore.records import Ending
from jobcore.resources import number
from jobfit.logs.formats.bjobs import COMMAND_LINE as BJOBS
from jobfit.logs.formats.sacct import COMMAND as SACCT
from jobfit.logs.past_job import PastJob
from jobfit.logs.tables.lines import Lines
from jobfit.output import views

_LSB_ACCT = "give the file lsb.acct, from LSB_SHAREDIR/CLUSTER/logdir"
_PBS = "give the files in server_priv/accounting"
_SGE = "give the file SGE_ROOT/default/common/accounting as it is, or the output of `qacct -j`"
_OTHER_FORMS = (
    (r"Job ?<\d|Accounting information about jobs|SUMMARY: ", "the text of bacct, bhist or bjobs -l", _LSB_ACCT),
    (r"Summary of time in seconds", "the text of bhist", _LSB_ACCT),
    (r"Sender: LSF System|Resource usage summary:", "LSF's report on one job", _LSB_ACCT),
    (
        r"\d+(?:[_.+]\S*)?\W.*\b(?:COMPLETED|FAILED|CANCELLED|TIMEOUT|OUT_OF_ME|RUNNING|PENDING)",
        "sacct's output with no header, as from -n or --noheader",
        f"run: {SACCT}",
    ),
    (r"\d+\W.*\b(?:DONE|EXIT)\b", "the output of bjobs with no header, as from -noheader", f"run: {BJOBS}"),
    (r"Job ID: \d", "the text of seff", f"run: {SACCT}"),
    (r"JobId=\d", "the text of scontrol, or Slurm's log of completed jobs, which has no peaks", f"run: {SACCT}"),
    (r"(?:meta|jobs):\s*$|%YAML", "YAML", f"run: {SACCT}"),
    (r"JOBID +PARTITION +NAME", "the output of squeue, which has no finished jobs", f"run: {SACCT}"),
    (r"Cluster.* Utilization|Top \d+ Users", "the text of sreport, which has no single jobs", f"run: {SACCT}"),
    (r"\d\d/\d\d/\d{4} [\d:.]+;\w{4};", "a log of PBS's server, which has no requests", _PBS),
    (r"Job Id: \d|Job: \d|Job [Ii][Dd] +(?:Name|Username) ", "the text of qstat or tracejob", _PBS),
    (r"\d{10,}:(?:acct|new_job|job_log|host|queue)\w*:", "the reporting file of Grid Engine", _SGE),
    (r"Total System Usage|(?:[A-Z ]+ )?WALLCLOCK +UTIME", "a summary of qacct, which has no single jobs", _SGE),
    (r"# Version: .*\d", "the accounting of Grid Engine, with no record that can be read", _SGE),
    (r"(?i:<!doctype html|<html)", "a web page", "for Nextflow, run with -with-trace, and give the trace"),
)
_ENDED_WELL = (Ending.COMPLETED, Ending.UNKNOWN)
_TIB, _LONG_S = 1 << 20, 90 * 86400
_FAR = 300  # requests so many times their peaks suggest a wrong unit, which is a factor of 1,024
_AT_REQUEST, _SHARE_AT_REQUEST = 0.98, 0.05
_SIZE_UNIT = "check the unit: in a table, the column's name, and on LSF, lsf.unit in site.yaml"
_SUSPICIONS = {
    "huge request": f"ask for 1 TiB or more on a host, and use under a hundredth of it; {_SIZE_UNIT}",
    "huge peak": f"peak at 4 TiB or more on a host; {_SIZE_UNIT}",
    "tiny request": f"use over a hundred times their request; {_SIZE_UNIT}",
    "tiny peak": f"peak at under 64 KiB; {_SIZE_UNIT}",
    "long": "ran for over 90 days; check the unit of the run time",
}
PAGE_CACHE = "the peaks may include page cache, which jobs do not need, so jobfit would lower them further than shown"


def other_form(lines: Lines, header_line: Optional[int]) -> Optional[str]:
    """Return what the file is and what to give instead, if it is a known form that cannot be read."""
    for line in (text for at, text in lines.head[:8] if at <= (header_line or at)):
        for pattern, form, remedy in _OTHER_FORMS:
            if re.match(pattern, line[:2000].strip(' "')):
                return f"this is {form}; {remedy}"
    return None


def lack(kind: str, have: Collection[str], *, needs_peak: bool, needs_state: bool) -> Optional[str]:
    """Return what a table of this format lacks and how to get it, or None if it has all that is needed."""
    no_peak, no_time = needs_peak and "peak" not in have, not ("elapsed" in have or {"start", "end"} <= set(have))
    if kind == "sacct":
        needed = {
            "JobID": needs_peak and "job" not in have,
            "State": needs_peak and needs_state and "state" not in have,
        }
        lacking = [title for title, lacks in {**needed, "MaxRSS": no_peak, "Elapsed": no_time}.items() if lacks]
        return f"it has no column {' or '.join(lacking)}; run: {SACCT}" if lacking else None
    if kind == "bjobs" and (no_peak or no_time or (needs_peak and "status" not in have)):
        return f"the output of bjobs needs stat, max_mem and run_time; run: {BJOBS}"
    if not (no_peak or no_time):
        return None
    if kind == "nextflow":
        return "the trace needs peak_rss and realtime; add them to trace.fields, with memory"
    if kind == "snakemake":
        return "a benchmark of Snakemake needs its columns s and max_rss; give the file as Snakemake wrote it"
    what = "peak memory, such as peak_mib" if no_peak else "run time, such as elapsed_s, or start and end"
    return (
        f"it has no column of {what}. Give lsb.acct, the output of `sacct -P` or `bjobs -o`, the accounting of PBS or "
        "Grid Engine, a Nextflow trace, a Snakemake benchmark, SWF, or a CSV with a header"
    )


def lack_of_cpus(kind: str, have: Collection[str]) -> Optional[str]:
    """Return a warning if a table's jobs may have had several CPUs and it does not say how many."""
    column = {"sacct": "NCPUS", "bjobs": "slots"}.get(kind, "cpus")
    may_have_several = kind in ("sacct", "bjobs") or (kind != "snakemake" and {"cpu_time", "cpu_pct"} & set(have))
    if not may_have_several or {"cpus", "asked_cpus", "tres", *(["tasks"] if kind == "csv" else [])} & set(have):
        return None
    return f"it has no column {column}, so each job counts as one CPU, which can overstate the node-hours saved; add it"


class Plausibility:
    """Counts the jobs of one log whose figures are likelier to be misread or mismeasured than true."""

    def __init__(self) -> None:
        self._counts = collections.defaultdict[str, int](int)
        self._asked_mib_s = self._used_mib_s = 0.0

    def add(self, job: PastJob) -> None:
        if not job.peak_mib or job.ending not in _ENDED_WELL:
            return
        asked = job.request.resources
        peak, request, hosts = job.peak_mib, asked.memory_mib or 0, number(asked.hosts) or 1
        counts = self._counts
        counts["jobs"] += 1
        if request >= _TIB * hosts and request > 100 * peak:
            counts["huge request"] += 1
        if peak >= 4 * _TIB * hosts:
            counts["huge peak"] += 1
        if 0 < 100 * request < peak:
            counts["tiny request"] += 1
        if peak < 1 / 16:
            counts["tiny peak"] += 1
        if job.elapsed_s > _LONG_S:
            counts["long"] += 1
        if _AT_REQUEST * request <= peak <= request / _AT_REQUEST:
            counts["at request"] += 1
        if request:
            self._asked_mib_s += request * job.elapsed_s
            self._used_mib_s += peak * job.elapsed_s

    def warnings(self, *, may_count_cache: bool) -> Iterator[str]:
        """Yield the warnings. Set `may_count_cache` for a scheduler's log, whose peaks may be a cgroup's."""
        jobs = self._counts["jobs"]
        found = [key for key in _SUSPICIONS if self._counts[key] > jobs / 4]
        for key in found:
            yield f"{self._counts[key]:,} of {views.counted(jobs, 'job')} {_SUSPICIONS[key]}"
        if not found and self._asked_mib_s > _FAR * self._used_mib_s > 0:
            yield f"the requests are {self._asked_mib_s / self._used_mib_s:,.0f} times the peaks; {_SIZE_UNIT}"
        if may_count_cache and (count := self._counts["at request"]) > _SHARE_AT_REQUEST * jobs:
            yield f"{count:,} of {views.counted(jobs, 'job')} ended well with a peak at their request: {PAGE_CACHE}"

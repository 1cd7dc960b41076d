"""Names a file that is no log which jobfit reads, with the command that gives the right form."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Optional

from jobfit.logs.formats.bjobs import COMMAND_LINE as BJOBS
from jobfit.logs.formats.sacct_columns import COMMAND as SACCT
from jobfit.logs.tables.lines import Lines

_LSB_ACCT = "give the file lsb.acct, from LSB_SHAREDIR/CLUSTER/logdir"
_CSV = "give a CSV with the columns user, name, start, end, status, request_mib and peak_mib"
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
    (r"\d\d/\d\d/\d{4} [\d:]{8};[A-Z];", "the accounting log of PBS or Torque", _CSV),
    (r"qname +\S|# Version: .*\d", "the accounting of Grid Engine", _CSV),
    (r"(?i:<!doctype html|<html)", "a web page", "for Nextflow, run with -with-trace, and give the trace"),
)


def other_form(lines: Lines, header_line: Optional[int]) -> Optional[str]:
    """What the file is and what to give instead, if it is a known form that cannot be read."""
    for line in (text for number, text in lines.head[:8] if number <= (header_line or number)):
        for pattern, form, remedy in _OTHER_FORMS:
            if re.match(pattern, line[:2000].strip(' "')):
                return f"this is {form}; {remedy}"
    return None


def lack(kind: str, have: Collection[str], *, needs_peak: bool, needs_state: bool) -> Optional[str]:
    """What a table of this format lacks and how to get it, or None if it has all that is needed."""
    no_peak, no_time = needs_peak and "peak" not in have, not ("elapsed" in have or {"start", "end"} <= set(have))
    if kind == "sacct":
        needed = {"JobID": "job" not in have, "State": needs_state and "state" not in have}
        lacking = [title for title, lacks in {**needed, "MaxRSS": no_peak, "Elapsed": no_time}.items() if lacks]
        return f"it has no column {' or '.join(lacking)}; run: {SACCT}" if lacking else None
    if kind == "bjobs" and (no_peak or no_time or "status" not in have):
        return f"the output of bjobs needs stat, max_mem and run_time; run: {BJOBS}"
    if not (no_peak or no_time):
        return None
    if kind == "nextflow":
        return "the trace needs peak_rss and realtime; add them to trace.fields, with memory"
    if kind == "snakemake":
        return "a benchmark of Snakemake needs its columns s and max_rss; give the file as Snakemake wrote it"
    what = "peak memory, such as peak_mib" if no_peak else "run time, such as elapsed_s, or start and end"
    return (
        f"it has no column of {what}. Give lsb.acct, the output of `sacct -P` or `bjobs -o`, a Nextflow trace, "
        "a Snakemake benchmark, SWF, or a CSV with a header"
    )


def lack_of_cpus(kind: str, have: Collection[str]) -> Optional[str]:
    """A warning for a table whose jobs may have had several CPUs, and which does not say."""
    column = {"sacct": "NCPUS", "bjobs": "slots"}.get(kind, "cpus")
    may_have_several = kind in ("sacct", "bjobs") or (kind != "snakemake" and {"cpu_time", "cpu_pct"} & set(have))
    if not may_have_several or {"cpus", "asked_cpus", "tres"} & set(have):
        return None
    return f"it has no column {column}, so each job counts as one CPU, which can overstate the node-hours saved; add it"

"""Asking sacct for a period that slurmdbd will not give at once."""

import sys
from pathlib import Path

import pytest

from jobcore.errors import JobfitError
from jobcore.site.model import Site, SlurmSite
from jobfit.logs.asking.slurm import _Accounting

START, DAY_S = 1_740_787_200, 86400
ENDS = [START + offset for offset in (0, 21599, 21600, 43199, 43200, DAY_S - 1)]
SACCT = """#!{python} -S
import calendar, sys, time
options = dict(word.split("=", 1) for word in sys.argv[1:] if "=" in word)
start, end = (calendar.timegm(time.strptime(options[key], "%Y-%m-%dT%H:%M:%S")) for key in ("--starttime", "--endtime"))
print(start, end, file=open(__file__ + ".calls", "a"))
if end - start > {longest_s}:
    sys.exit("sacct: error: Too wide of a date range in query")
rows = [(n, "COMPLETED", at, 60, "1G") for n, at in enumerate({ends}) if start <= at <= end]
for row in [("JobID", "State", "End", "ElapsedRaw", "MaxRSS"), *rows]:
    print(*row, sep=options["--delimiter"])
"""


def accounting(directory, longest_s):
    (directory / "sacct").write_text(SACCT.format(python=sys.executable, longest_s=longest_s, ends=ENDS))
    (directory / "sacct").chmod(0o755)
    site = Site(slurm=SlurmSite(directory=str(directory)))
    return _Accounting(Path("sacct"), site, format="sacct", period=(START, START + DAY_S - 1))


def test_a_refused_day_is_asked_for_in_parts_and_each_job_comes_once(tmp_path):
    assert [job.ended for job in accounting(tmp_path, 8 * 3600)] == ENDS


def test_an_sacct_that_answers_nothing_is_given_up_at_once(tmp_path):
    with pytest.raises(JobfitError, match=r"sacct failed .*Too wide"):
        list(accounting(tmp_path, -1))
    assert len((tmp_path / "sacct.calls").read_text().splitlines()) == 2

"""Records of lsb.acct that are cut short, or are of jobs on several hosts."""

import io
from pathlib import Path

import pytest

from jobcore.site.model import Site
from jobfit.logs.formats.lsb_acct import read_lsb_acct
from jobfit.logs.past_job import Skipped
from jobfit.logs.tables.lines import Lines


def record(hosts='1 "n1"'):
    return (
        '"JOB_FINISH" "10.108" 1700000900 5 1501 0 2 1700000000 0 0 1700000300 "ann" "long" "rusage[mem=2000]" "" ""'
        f' "login" "/w" "" "" "" "f" 0 {hosts} 64 100.0 "" "./a" -1.0 0.1 3756 {"0 " * 16}"" "p" 0 1 "" "" 0 2048000 0'
    )


def entry_of(text):
    (entry,) = read_lsb_acct(Lines(Path("lsb.acct"), io.StringIO(text)), Site())
    return entry


def test_a_record_that_is_cut_anywhere_up_to_its_peak_is_called_so():
    assert entry_of(record()).peak_mib == 2000
    cut = {entry_of(record()[:end]) for end in range(len('"JOB_FINISH" "10.108" 1'), len(record()))}
    assert cut == {Skipped(1, "the record is cut short")}


def test_a_word_for_a_cpu_time_is_named():
    assert entry_of(record().replace("-1.0", "x")).cause == 'field 30 is "x", where a number belongs'


@pytest.mark.parametrize(("hosts", "is_weak"), [('2 "n1" "n2"', True), ('2 "n1" "n1"', False), ('1 "2*n1"', False)])
def test_the_peak_of_several_hosts_is_not_learned_from(hosts, is_weak):
    assert bool(entry_of(record(hosts)).doubt) == is_weak

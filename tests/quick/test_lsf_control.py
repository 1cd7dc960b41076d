"""What a worker asks of LSF, in the forms of IBM's manuals. tests/lsf has the same on a real cluster."""

import json
import os
import pwd
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from jobcore.resources import Resources
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobcore.tag import Tag
from jobstarter.allocation import Allocation
from jobstarter.schedulers.lsf.commands import Commands
from jobstarter.schedulers.lsf.control import LsfControl
from support import lsf_listings as listings
from support.rig import Rig, wait_for

ME = pwd.getpwuid(os.getuid())
TAG = Tag("0123456789abcdef", ME.pw_uid, "", Resources(4, 900), Resources(1, 100), own_cpus=4)
JOB = Allocation("a", "a", ME.pw_uid, "lsf", "7", 0.0, tag=TAG, decision_id=TAG.decision_id, reservation_mib=100)
BHOSTS = f"bhosts -w {os.uname().nodename}"
HOST = "HOST_NAME STATUS JL/U MAX NJOBS RUN SSUSP USUSP RSV\nslow ok - 1 1 1 {} 0 0\n"
LISTED = "JOBID USER STAT QUEUE FROM_HOST EXEC_HOST JOB_NAME\n7 {} {} q login {} sleep 9\n"
INDEX = "   slots jobfit_full\n Total 3 {}\n Reserved - 0\n\n   jobfit_full\n loadSched {}\n loadStop -\n"
ANSWERS = {
    "lsid": listings.IBM["lsid"],
    "lshosts -w": "HOST_NAME type model cpuf ncpus\nslow X Old 10.0 8\nfast X New 20.0 8\ndown UNKNOWN UNKNOWN - -\n",
    BHOSTS: HOST.format(0),
    "bhosts -l slow": INDEX.format("0.0", "0.5"),
    "bjobs -w 7": LISTED.format(ME.pw_name, "RUN", "2*slow:fast"),
    "bjobs -l 7": "Job <7>\n",
    "bqueues -l q": listings.queue(),
}


@pytest.fixture
def lsf(tmp_path, monkeypatch):
    """Return a function that sets up LSF with these answers. Each bmod is logged, and sets the job's limit."""
    places = Places.of(Site(), tmp_path / "state")
    places.prepare()

    def set_up(answers=(), conf="LSB_MOD_ALL_JOBS=y\nLSF_ROOT_USER=Y\n", administrator=ME.pw_name):
        top = tmp_path / "lsf"
        listings.install(top, monkeypatch, {**ANSWERS, **dict(answers)}, conf)
        (top / "lsf.cluster.one").write_text(f"Begin ClusterAdmins\nAdministrators={administrator}\nEnd ClusterAdmins")
        (top / "bjobs").rename(top / "bjobs.first")
        changed = f"[ $1 = -l ] && exec 2>&- && cat {top}/limit || exec {top}/bjobs.first $*"
        bmod = f"""echo "$JOBFIT_REHEARSAL $*" >>{top}/changes
            [ $3 = 7 ] || {{ echo "Job <$3>: No matching job found" >&2; exit 255; }}
            printf ' RUNLIMIT\\n %s min of slow\\n' ${{2%/*}} >{top}/limit"""
        for name, text in (("bjobs", changed), ("bmod", bmod)):
            (top / name).write_text(f"#!/bin/sh\n{text}\n")
            (top / name).chmod(0o755)
        return LsfControl(Site(), places, "what-the-job-said")

    set_up.places, set_up.top = places, tmp_path / "lsf"
    set_up.changes = lambda: [line for path in tmp_path.glob("lsf/changes") for line in path.read_text().splitlines()]
    return set_up


def test_a_machine_without_lsf_says_so_and_doctor_has_nothing_to_check(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("LSF_ENVDIR", str(tmp_path))
    control = LsfControl(Site(), Places.of(Site(), tmp_path), "")
    assert "jobfit install lsf" in control.ask().no_credit
    assert (control.add_time(JOB, 1), control.send_back(JOB, 0), control.close()) == (False, False, False)
    assert list(control.check()) == []


@pytest.mark.parametrize(
    ("conf", "remedy"), [("LSF_ROOT_USER=Y", "Add LSB_MOD_ALL_JOBS=Y"), ("LSB_MOD_ALL_JOBS=Y", "ClusterAdmins")]
)
def test_a_missing_right_is_told_with_its_remedy_and_nothing_is_changed(lsf, conf, remedy):
    control = lsf(conf=conf, administrator="lsfadmin")
    assert remedy in control.ask().no_credit
    assert [(each.level, remedy in each.remedy) for each in control.check()] == [("problem", True)]
    assert lsf.changes() == []


def test_an_lsf_that_is_down_gives_no_facts(lsf):
    assert lsf().ask().no_credit is None
    assert lsf({BHOSTS: ""}).ask() is None


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as another account")
def test_root_acts_as_the_jobfit_account_where_that_is_an_administrator(lsf):
    nobody = pwd.getpwnam("nobody")
    os.chown(lsf.places.state, nobody.pw_uid, nobody.pw_gid)
    lsf(conf="", administrator="lsfadmin nobody")
    commands = Commands.here(lsf.places)
    assert (commands.may_change_jobs, commands.run("id", "-un")) == (True, "nobody\n")


@pytest.mark.parametrize(
    ("own", "of_queue", "minutes"),
    [
        (" CPULIMIT   RUNLIMIT\n 3.0 min of slow   10.0 min of slow\n", "", 12),
        (" RUNLIMIT\n 10.0 min\n", "MAXIMUM LIMITS:\n RUNLIMIT\n 60.0 min", 12),
        (" RUNLIMIT\n 10.0 min of fast\n", "", 22),
        ("", "DEFAULT LIMITS:\n RUNLIMIT\n 5.0 min of Old\n\nMAXIMUM LIMITS:\n RUNLIMIT\n 60.0 min of Old", 7),
        ("", "DEFAULT LIMITS:\n RUNLIMIT\n 5.0 min\n\nMAXIMUM LIMITS:\n RUNLIMIT\n 60.0 min", 12),
        ("", "", None),
    ],
)
def test_time_is_added_in_this_hosts_minutes_and_past_the_esub(lsf, own, of_queue, minutes):
    control = lsf({"bjobs -l 7": f"Job <7>\n{own}", "bqueues -l q": listings.queue(of_queue)})
    assert control.add_time(JOB, 2)
    assert lsf.changes() == ([f"1 -W {minutes}/slow 7"] if minutes else [])


def test_a_limit_that_cannot_be_read_is_not_taken_for_none(lsf):
    assert not lsf({"bjobs -l 7": "Job <7>\n RUNLIMIT\n soon\n"}).add_time(JOB, 2)


@pytest.mark.parametrize(
    ("job", "listed"),
    [
        (replace(JOB, uid=ME.pw_uid + 1), ANSWERS["bjobs -w 7"]),
        (replace(JOB, job_id="0"), ANSWERS["bjobs -w 7"]),
        (JOB, LISTED.format(ME.pw_name, "RUN", "fast:slow")),
        (JOB, LISTED.format(ME.pw_name, "DONE", "slow")),
        (JOB, LISTED.format(ME.pw_name, "RUN", "slow") * 2),
    ],
    ids=["another user's", "all jobs", "on another host", "over", "a whole array"],
)
def test_only_a_users_own_job_that_runs_here_is_changed(lsf, job, listed):
    control = lsf({"bjobs -w 7": listed, "bjobs -l 7": " RUNLIMIT\n 10.0 min\n", "brequeue -H 7": "requeued"})
    assert (control.add_time(job, 1), control.send_back(job, 0), lsf.changes()) == (False, False, [])


HELD = (
    f"Job <7>, User <{ME.pw_name}>, Project <default>, Status <PSUSP>, Queue <q>, Command <sleep 9>\n"
    "Sat Jan  2 16:00:00: Submitted from host <login>, CWD </>, Requested Resources <span[hosts=1] rusage[mem=100]>;\n"
)


@pytest.mark.parametrize("refused", [False, True])
def test_a_job_that_is_sent_back_is_let_go_even_if_its_sidecar_has_died_or_its_change_is_refused(lsf, refused):
    lsf({"brequeue -H 7": "requeued", "bjobs -UF -a 7": HELD, "bparams -a": listings.IBM["bparams -a"]})
    logged = f'#!/bin/sh\necho "${{0##*/}} $*" >>{lsf.top}/changes\n'
    for name, text in (("bmod", f"{logged}exit {int(refused)}"), ("bresume", logged)):
        (lsf.top / name).write_text(text)
        (lsf.top / name).chmod(0o755)
    (lsf.top / "lsf.conf").write_text("LSF_UNIT_FOR_LIMITS=MB")
    order = {"job_id": "7", "decision_id": TAG.decision_id, "reservation_mib": 900, "cpus": 4, "run_limit": None}
    order.update(lsf={}, directories=[str(lsf.places.state), str(lsf.places.shared), str(lsf.places.run)])
    reading, writing = os.pipe()
    os.close(reading)
    subprocess.run([sys.executable, "-m", "esub.lsf.send_back", json.dumps(order)], stdout=writing, check=True)
    os.close(writing)
    assert lsf.changes() == ["bmod -n 4 -R span[hosts=1] rusage[mem=900] 7", "bresume 7"]
    assert (lsf.places.ledgers / "restored" / TAG.decision_id / "7").exists() != refused


@pytest.mark.parametrize("answers", [{BHOSTS: HOST.format(1)}, {"bhosts -l slow": INDEX.format("0.0", "-")}])
def test_a_host_is_not_closed_over_a_suspended_job_or_with_no_threshold(lsf, answers):
    assert lsf().close()
    assert (lsf(answers).close(), lsf.places.closed.exists()) == (False, False)


@pytest.mark.parametrize(
    ("shown", "found"),
    [(INDEX.format("*1.0", "0.5"), "is closed"), (INDEX.format("-", "0.5"), "no ELIM"), ("HOST slow", "no threshold")],
)
def test_doctor_tries_bmod_and_finds_what_closing_lacks(lsf, shown, found):
    bmod, closing = lsf({"bhosts -l slow": shown}).check()
    assert (bmod.level, found in closing.text) == ("ok", True)


def test_the_elim_reports_a_closing_until_it_lapses(tmp_path):
    rig = Rig(tmp_path).install()
    rig.places.closed.write_text(f"{int(time.time()) + 1000}\n")
    with subprocess.Popen(rig.hooks / "elim.jobfit", stdout=subprocess.PIPE, text=True) as elim:
        try:
            assert elim.stdout.readline() == "1 jobfit_full 1\n"
            rig.places.closed.write_text(f"{int(time.time())}\n")
            wait_for(lambda: elim.stdout.readline() == "1 jobfit_full 0\n")
        finally:
            elim.kill()

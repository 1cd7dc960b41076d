"""`report --mail`, through an SMTP server and a sendmail of the test's own."""

import email
import os
import pwd
from dataclasses import replace

import pytest

from jobcache.shared_fs import spool
from jobcore.site.model import MailSite, Site
from jobcore.site.paths import Places
from jobfit.output import mail
from jobfit.report.digest import sole_mailer
from support.jobs import hour_of
from support.smtp import MailServer

ME = pwd.getpwuid(os.getuid())
WASTEFUL = "sbatch -c 16 --mem=16G --wrap ./solve"


@pytest.fixture
def server():
    with MailServer() as server:
        yield server


@pytest.fixture
def places(jobfit):
    return Places.of(Site(), jobfit.directory / "state")


@pytest.fixture
def digests(jobfit, places, server):
    def mail_them(*options, jobs=(), more="", way=None, status=0):
        spool.write_batch(places.spool, [record for job in jobs for record in job])
        way = way or f"smtp: {server.address}"
        section = f"mail: {{domain: example.org, templates: {jobfit.directory}, {way}, {more}}}"
        site = ("--site", jobfit.file("site.yaml", section))
        return jobfit("report", "--mail", "--node", "16:64GiB", "--threshold", 0.5, *site, *options, status=status)

    return mail_them


def mine(*numbers):
    return [hour_of(number, WASTEFUL, uid=ME.pw_uid) for number in numbers]


def test_a_user_gets_one_digest_of_each_job(digests, server):
    assert digests(jobs=mine(1, 2, 3)).out == "Mailed 1 user.\n"
    assert "1 had no job since their last digest" in digests("--since", "20d").out
    digests(jobs=mine(4))
    (to, first), (_, second) = server.mails
    assert (to, first["Auto-Submitted"]) == ([f"{ME.pw_name}@example.org"], "auto-generated")
    for words in ("about 3 jobs", "used 6% of the CPUs", "left 2.81 of their 3 node-hours", "Next time: --mem=1400M"):
        assert words in first.get_content()
    assert "about 1 job of" in second.get_content()


def test_a_dry_run_shows_the_mail_and_leaves_it_due(digests, server):
    shown = digests("--dry-run", jobs=mine(1)).out
    assert (server.mails, shown.endswith("Would mail 1 user.\n")) == ([], True)
    digests()
    assert server.mails[0][1].get_content().replace("\r\n", "\n") in shown


def test_who_gets_none(digests, server):
    assert "1 left less unused than --threshold" in digests("--threshold", 1, jobs=mine(1)).out
    assert "1 opted out" in digests(more=f"no_digest: [{ME.pw_name}]").out
    stranger = hour_of(2, WASTEFUL, uid=4_000_123)
    assert "1 had no account" in digests("--user", 4_000_123, jobs=[stranger]).out
    assert server.mails == []


def test_idle_gpus_pass_the_threshold_although_node_hours_do_not_count_them(digests, server):
    digests(jobs=[hour_of(1, "sbatch --mem=1G --gpus=2 --wrap ./a", uid=ME.pw_uid, gpus=2, gpu_util_pct=3.0)])
    assert "1 (a): 3% busy over 1h" in server.mails[0][1].get_content()


def test_shadow_mode_mails_only_at_a_terminal(digests, server, monkeypatch):
    assert ("shadow mode" in digests("--policy", "observe", jobs=mine(1)).err, server.mails) == (True, [])
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    digests("--policy", "observe")
    assert len(server.mails) == 1


def test_a_mail_that_was_refused_is_due_again_and_one_that_was_taken_is_not(digests, server):
    server.refuses = True
    assert "no such user" in digests(jobs=mine(1), status=1).err
    server.refuses, server.farewell = False, "421 going down"
    digests()
    digests()
    assert len(server.mails) == 1


def test_sendmail_gets_the_mail_and_its_complaint_is_shown(digests, jobfit):
    program = jobfit.file("sendmail", "#!/bin/sh\necho queue is full >&2; exit 75")
    program.chmod(0o755)
    assert "queue is full" in digests(jobs=mine(1), way=f"sendmail: {program}", status=1).err
    program.write_text(f'#!/bin/sh\n[ "$*" = "-t -i" ] && cat >{jobfit.directory}/taken')
    digests(way=f"sendmail: {program}")
    assert email.message_from_string((jobfit.directory / "taken").read_text())["To"] == f"{ME.pw_name}@example.org"


@pytest.mark.parametrize(
    "label", ["a\r\nBcc: boss@example.org\n\n.\n", "=?utf-8?q?=0ABcc=3A_x?=", "{{ 7 * 7 }}\u2028é"]
)
def test_a_users_text_stays_text_in_the_sites_template(digests, server, jobfit, label):
    jobfit.file("digest.txt.j2", "\ufeffSubject: {{ advice[0].label }}\r\n\r\n{{ advice[0].label }}\r\nend")
    digests(jobs=[(run, replace(decision, label=label)) for run, decision in mine(1)])
    ((to, message),) = server.mails
    assert (len(to), message["Bcc"], message["Subject"].isprintable()) == (1, None, True)
    line, end = message.get_content().splitlines()
    assert (line[0], "49" in line, end) == (label[0], False, "end")


@pytest.mark.parametrize(
    ("template", "error"),
    [
        ("Hello", "begin it with a line such as"),
        ("Subject: x\n{% if %}", "digest.txt.j2:2"),
        ("Subject: {{ jbos }}", "'jbos' is undefined"),
        ("Subject: {{ user.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_bad_template_is_named_and_nothing_is_sent(digests, server, jobfit, template, error):
    jobfit.file("digest.txt.j2", template)
    assert (error in digests(jobs=mine(1), status=2).err, server.mails) == (True, [])


def test_what_could_repeat_a_mail_is_refused(digests, places, jobfit):
    digests(jobs=mine(1))
    with sole_mailer(places):
        assert "is running" in digests(status=1).err
    places.digests.write_text("[[0,")
    assert "is damaged" in digests(status=1).err
    assert "add --mail" in jobfit("report", "--dry-run", status=2).err


def test_with_no_domain_the_mail_system_completes_the_name(server, tmp_path):
    (tmp_path / "t").write_text("Subject: x")
    site = MailSite("HPC <hpc@example.org>", smtp=server.server_address, templates=str(tmp_path))
    mail.send(site, mail.compose(site, ME.pw_uid, "t"))
    assert (server.mails[0][0], server.mails[0][1]["From"]) == ([ME.pw_name], "HPC <hpc@example.org>")

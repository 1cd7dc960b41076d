"""The policy's `idle` action, with made-up reports on a clock that the test moves."""

import email
import email.policy
import os
import time
from dataclasses import replace

import pytest

from esub.pipeline import Pipeline
from esub.scheduler.queue import Queued, Stage
from esub.settings import load_compiled, save_compiled
from jobcache.shared_fs import live, spool
from jobcache.store import collector
from jobcore.errors import InputError
from jobfit.client.hook_emulation import read_submission, submit
from jobfit.client.service_client import plain_transport
from jobfit.steward.idle_jobs import IdleJobs
from jobfit.steward.observing import Observer
from support.deciding import ALICE, KEY
from support.live import job, report
from support.rig import ROOT
from support.stewarding import Cluster

HOUR_S = 3600


def rule(then, more=""):
    return (
        f"rules: [{{name: idle-gpus, match: {{gpus: {{min: 1}}}}, idle: {{of: gpus, after: 1h, then: {then}}}{more}}}]"
    )


class Site(Cluster):
    def __init__(self, directory, monkeypatch, policy):
        self.now, self.cancelled, self.busy_at, self.directory = time.time(), [], {}, directory
        monkeypatch.setattr(time, "time", lambda: self.now)
        self.sendmail = directory / "sendmail"
        self.sendmail.write_text(f"#!/bin/sh\ncat >{directory}/mail-$(date +%s%N)\n")
        self.sendmail.chmod(0o755)
        super().__init__(directory, policy, f"mail: {{sendmail: {self.sendmail}}}")
        self.queue.cancel = lambda found: self.cancelled.append(self.queue.jobs.pop(found.job_id).job_id)
        self.began, self.decisions = self.now, {}
        self.restart()

    def restart(self):
        self.idle_jobs = IdleJobs(Observer(self.places, self.queue, self.sources.load()))

    def start(self, job_id, *options):
        submission = read_submission(["bsub", *options, "./train"], self.settings.site, {}, str)
        transport = plain_transport(Pipeline(self.settings, KEY), replace(ALICE, uid=os.getuid()))
        decision = self.decisions[job_id] = submit(submission, transport, dry=False).decision
        spool.write_batch(self.places.spool, [decision])
        collector.collect(self.places)
        self.queue.jobs[job_id] = Queued(job_id, os.getuid(), decision.id, Stage.OTHER, "q", 1, "", running=True)
        self.busy_at[job_id] = self.now

    def wait(self, minutes, age_s=0, **fields):
        for _ in range(minutes // 5):
            self.now += 300
            jobs = [
                job(name, decision_id=self.decisions[name].id, gpus=1, elapsed_s=self.now - self.began)
                ._replace(gpu_idle_s=self.now - at)
                ._replace(**fields)
                for name, at in self.busy_at.items()
                if name not in self.cancelled
            ]
            report(self.places, "n1", jobs, age_s)
            self.idle_jobs.work()

    @property
    def mails(self):
        paths = sorted(self.directory.glob("mail-*"))
        return [email.message_from_bytes(path.read_bytes(), policy=email.policy.default) for path in paths]

    @property
    def subjects(self):
        return [mail["Subject"] for mail in self.mails]


@pytest.fixture
def site(tmp_path, monkeypatch):
    def make(policy):
        made = Site(tmp_path, monkeypatch, policy)
        made.start("1", "-gpu", "num=1")
        return made

    return make


def test_an_owner_gets_one_mail_for_their_idle_jobs_even_through_a_restart_and_nothing_is_cancelled(site):
    site = site(rule("mail"))
    site.start("2", "-gpu", "num=1")
    site.start("3")
    site.wait(55)
    assert site.subjects == []
    site.wait(15)
    site.restart()
    site.wait(180)
    assert (site.subjects, site.cancelled) == (["Idle: job 1 and 1 more"], [])
    assert "job 2 (train) on n1 has not used its GPUs for 1h5m" in site.mails[0].get_content()


def test_a_job_is_cancelled_once_it_has_stayed_idle_for_as_long_as_its_warning_said(site):
    site = site(rule("cancel"))
    site.wait(120)
    assert "another 1h, it will be cancelled" in site.mails[0].get_content()
    assert site.cancelled == []
    site.wait(15)
    assert (site.subjects, site.cancelled) == (["Idle: job 1", "Cancelled: job 1"], ["1"])


def test_a_job_that_works_after_its_warning_is_warned_anew(site):
    site = site(rule("cancel"))
    site.wait(70)
    site.busy_at["1"] = site.now
    site.wait(100)
    assert (site.subjects, site.cancelled) == (["Idle: job 1"] * 2, [])


def test_no_job_is_cancelled_whose_warning_was_not_taken(site):
    site = site(rule("cancel"))
    working = site.sendmail.read_text()
    site.sendmail.write_text("#!/bin/sh\nexit 75\n")
    site.wait(180)
    site.sendmail.write_text(working)
    site.wait(55)
    assert (site.subjects, site.cancelled) == (["Idle: job 1"], [])


@pytest.mark.parametrize(
    ("reported", "listed"),
    [
        pytest.param({"gpu_idle_s": None}, {}, id="no samples"),
        pytest.param({"age_s": 200}, {}, id="a silent node"),
        pytest.param({"expected_hosts": 2}, {}, id="a host that has not reported"),
        pytest.param({}, {"suspended": True}, id="suspended"),
        pytest.param({}, {"uid": 60001}, id="it names another user's job"),
        pytest.param({}, {"decision_id": "0" * 16}, id="it names another job"),
    ],
)
def test_a_job_is_left_alone_while_anything_is_in_doubt(site, reported, listed):
    site = site(rule("cancel"))
    site.queue.set("1", **listed)
    site.wait(180, **reported)
    assert (site.subjects, site.cancelled) == ([], [])


@pytest.mark.parametrize("policy", [f"mode: shadow\n{rule('cancel')}", rule("cancel", ", mode: shadow")])
def test_shadow_mode_only_notes_what_it_would_have_done(site, policy):
    site = site(policy)
    site.wait(180)
    assert (site.subjects, site.cancelled) == ([], [])
    assert [note.word for note in live.read_notes(site.places)] == ["would be cancelled"]


@pytest.mark.parametrize("later", ["rules: []", rule("mail"), f"mode: shadow\n{rule('cancel')}"])
def test_a_running_job_is_not_cancelled_once_the_policy_no_longer_says_so(site, later):
    site = site(rule("cancel"))
    site.wait(70)
    site.sources.policy.write_text(later)
    site.restart()
    site.wait(180)
    assert (site.subjects, site.cancelled) == (["Idle: job 1"], [])


def test_a_later_rule_turns_it_off_and_both_forms_survive_compiling(site, tmp_path):
    site = site(rule("cancel").replace("}]", "}, {name: spared, match: {queue: long}, idle: off}]"))
    site.start("2", "-gpu", "num=1", "-q", "long")
    site.wait(180)
    assert site.cancelled == ["1"]
    save_compiled(tmp_path / "compiled", site.settings)
    assert load_compiled(tmp_path / "compiled").policy == site.settings.policy


@pytest.mark.parametrize(
    ("idle", "said"),
    [("{after: 1h}", "`of` and `after`"), ("{of: gpus, after: 60}", "no unit"), ("{of: disk, after: 1h}", "gpus")],
)
def test_a_rule_that_is_not_clear_is_refused(site, idle, said):
    with pytest.raises(InputError, match=said):
        site(f"rules: [{{name: a, idle: {idle}}}]")


def test_no_shipped_policy_cancels():
    assert not [path for path in (ROOT / "policies").rglob("*.yaml") if "cancel" in path.read_text()]

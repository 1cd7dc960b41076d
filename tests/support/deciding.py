"""Decisions in this process, from a policy's text and made-up history."""

import functools
import os
import shlex
import tempfile
from pathlib import Path

from esub.pipeline import Pipeline
from esub.policy.loader import load_policy
from esub.request import Submitter
from esub.settings import VERSION, Settings
from jobcache.learning.r_predict import Estimate, Knowledge, estimate_from
from jobcache.learning.samples import need_mib, sample_of
from jobcore.records import Ending, Run, Usage
from jobcore.resources import Resources
from jobcore.site.model import Site
from jobfit.client.hook_emulation import read_submission, submit
from jobfit.client.service_client import plain_transport
from support.rig import ROOT

KEY = bytes(range(32))
ALICE = Submitter(1000, "alice", ("eda", "staff"))


@functools.cache
def policy_of(text):
    if text.isalpha():
        return load_policy(ROOT / "policies" / f"{text}.yaml")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "policy.yaml").write_text(text)
        return load_policy(Path(directory, "policy.yaml"))


def estimate(server_type, runs, anchor=None):
    return estimate_from(server_type, list(map(sample_of, runs)), need_mib(anchor) if anchor else 0)


def knowing(predict_mib, server_type="default", **more):
    return Knowledge("any", estimates=(Estimate(server_type, 5, predict_mib / 1.3, predict_mib, **more),))


def counter_for(policy, site=Site(), knowledge=None, submitter=ALICE):  # noqa: B008
    pipeline = Pipeline(Settings(VERSION, site, policy_of(policy)), KEY, lambda uid, signature: knowledge)
    return plain_transport(pipeline, submitter)


def decide(line, policy="default", site=Site(), knowledge=None, environment=None, stdin="", submitter=ALICE):  # noqa: B008
    words = shlex.split(line) if isinstance(line, str) else line
    submission = read_submission(words, site, environment or {}, lambda: stdin)
    return submit(submission, counter_for(policy, site, knowledge, submitter), dry=True)


def made_up_run(demand_mib, at, ending=Ending.COMPLETED, asked_mib=4000, granted_mib=None, **more):
    name = os.urandom(6).hex()
    fields = {
        **{"id": name, "part": name, "uid": 1000, "scheduler": "lsf", "job_id": str(at), "hosts": ("node1",)},
        **{"server_type": "default", "started": at, "ended": at + 0.5, "signature": "ab" * 8, "ending": ending},
        "usage": Usage(exit_code=int(ending is not Ending.COMPLETED), elapsed_s=0.5, demand_mib=demand_mib),
        "requested": Resources(reservation_mib=asked_mib),
        "granted": Resources(reservation_mib=granted_mib or asked_mib),
    }
    return Run(**{**fields, **more})

"""The toy scheduler through the real services, starter and sidecar. test_contract.py has its decisions."""

import os
import subprocess
import sys

from jobcore.service import wire
from support.rig import ROOT, Rig, wait_for

WITH_TOY = f"""
import sys
sys.path.append({str(ROOT / "tests")!r})
from jobcore.schedulers.traits import REGISTRY
from support.toy import TOY
REGISTRY[TOY.name] = TOY
from jobfit.cli import main
main()
"""
REGISTER = "import sys; from jobstarter.starter import main; main(*sys.argv[1:])"


class ToyRig(Rig):
    def command(self, *arguments):
        return [sys.executable, "-c", WITH_TOY, *self.options, *map(str, arguments)]

    def tsub(self):
        message = {"op": "toy", "cwd": "/", "command": "sleep 0.2", "option.mib": "4000"}
        return wire.call(self.socket("submit"), message, 20)

    def run_toy_job(self, job_id):
        starter = [sys.executable, "-c", REGISTER, self.socket("sidecar"), "60", self.places.faults, "start", "toy"]
        environment = {"PATH": os.defpath, "TOY_JOB_ID": str(job_id), **wire.prefixed(self.tsub(), "env.")}
        subprocess.run(["sh", "-c", '"$@" $$; sleep 0.2', "sh", *starter], env=environment, cwd=ROOT, check=True)
        return self.job_history(job_id).run


def test_its_jobs_are_measured_learned_from_and_lowered(tmp_path):
    with ToyRig(tmp_path) as rig:
        rig.start("submit", "sidecar", "collector")
        runs = [rig.run_toy_job(job_id) for job_id in (1, 2, 3)]
        assert [(run.scheduler, run.job_id) for run in runs] == [("toy", "1"), ("toy", "2"), ("toy", "3")]
        assert int(wait_for(lambda: rig.tsub().get("set.reservation_mib"))) < 200
        assert (
            rig.json("explain", "--json", "--", "tsub", "mib=512", "--", "solve")["granted"]["mem_reserve_mib"] == 512
        )

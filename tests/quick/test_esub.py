"""The installed esub and the submit service, and every way in which they can fail."""

import contextlib
import os
import pty
import signal
import socket
import subprocess
import sys

import pytest

from jobcache.shared_fs import spool
from jobcore.service import wire
from support import sabotage
from support.deciding import made_up_run
from support.faults import dropped_faults
from support.rig import ABORT, ROOT, Rig, wait_for

LARGE = ("-M", 16384, "solve")
CPUS = "LSB_SUB_NUM_PROCESSORS"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("served"), "teras") as rig:
        yield rig.install().start("submit")


@pytest.fixture
def alone(tmp_path):
    with Rig(tmp_path, "teras", {"deadlines": {"submit": "3s"}}) as rig:
        yield rig.install()


def assert_rewritten_quietly(done):
    assert (done.status, done.stdout, done.stderr, done.modify[CPUS]) == (0, b"", b"", "16")


def test_it_rewrites_tags_and_says_nothing(served):
    done = served.bsub(*LARGE)
    assert_rewritten_quietly(done)
    assert done.modify["LSB_SUB_JOB_DESCRIPTION"] == f"jobfit={done.environment['PVM_VMID']}"
    assert done.environment["JOBFIT_TAG"]
    assert "LSB_SUB_JOB_DESCRIPTION" not in served.bsub("-Jd", "the user's own", *LARGE).modify


def test_a_notice_goes_only_to_a_terminal(served):
    reader, terminal = pty.openpty()
    served.bsub(*LARGE, stderr=terminal)
    assert os.read(reader, 4096).startswith(b"jobfit: CPUs 1 -> 16")


def test_a_rejection_exits_with_the_abort_value_and_writes_nothing(served):
    done = served.bsub("-W", "360:00", *LARGE)
    assert (done.status, done.stdout, done.modify, done.environment) == (ABORT, b"", {}, {})
    assert b"above the maximum of 14d" in done.stderr


def test_bmod_brestart_and_lsrun_pass_through(served):
    for name in ("18-bmod-M", "19-bmod-Mn", "25-brestart"):
        done = served.esub((ROOT / f"tests/cases/lsf-captures/{name}.parm").read_text())
        assert (done.status, done.modify, done.environment, done.stderr) == (0, {}, {}, b"")
    lsrun = subprocess.run([served.hooks / "esub.jobfit"], env={}, capture_output=True)
    assert (lsrun.returncode, lsrun.stdout, lsrun.stderr) == (0, b"", b"")


def test_it_reads_the_users_script_for_the_service(served):
    def signature(text):
        (served.directory / "job.sh").write_text(f"#!/bin/sh\n{text}\n")
        return sabotage.peek(served.bsub("./job.sh").environment["JOBFIT_TAG"])["signature"]

    assert signature("align a.fq") == signature("align b.fq") != signature("sort a.fq")
    os.mkfifo(served.directory / "pipe")
    assert served.bsub("./pipe").environment["JOBFIT_TAG"]


@pytest.mark.parametrize("service", [True, False], ids=["served", "alone"])
def test_it_survives_the_users_environment_and_bytes(request, service, tmp_path):
    rig = request.getfixturevalue("served" if service else "alone")
    environment = sabotage.hostile_environment(tmp_path / "conda")
    cwd = tmp_path / "caf\udce9"
    cwd.mkdir()
    done = rig.bsub(
        "-J", "n\udcff", "-R", "select[a!='\udce9']", "-M", 16384, "caf\udce9", environment=environment, cwd=cwd
    )
    assert_rewritten_quietly(done)
    assert done.modify["LSB_SUB_RES_REQ"].startswith("select[a!='\udce9'] rusage")


def test_with_the_service_down_it_decides_alone_and_clears_an_inherited_tag(alone):
    done = alone.bsub(*LARGE, environment={"JOBFIT_TAG": "parents"})
    assert_rewritten_quietly(done)
    assert done.environment["JOBFIT_TAG"] == ""
    assert alone.bsub("-W", "360:00", "solve").status == ABORT
    assert dropped_faults(alone.places) == {"service-down": 2}


@pytest.mark.parametrize("reply", sabotage.GARBAGE, ids=repr)
def test_a_service_that_hangs_or_answers_garbage_costs_nothing(alone, reply):
    with sabotage.false_service(alone.socket("submit"), reply):
        assert_rewritten_quietly(alone.bsub(*LARGE))


def test_alone_it_follows_a_good_edit_and_outlives_a_bad_one(alone):
    alone.write_policy("rules: [")
    assert_rewritten_quietly(alone.bsub(*LARGE))
    alone.write_policy("mode: off")
    assert alone.bsub(*LARGE).modify == {}


@pytest.mark.parametrize("harm", ["no policy at all", "no interpreter", "a hung file", "a malformed file"])
def test_whatever_else_is_broken_the_job_goes_through_unchanged_and_is_counted(alone, harm):
    parm = "LSB_SUB_RLIMIT_RSS=16384\n"
    if harm == "no policy at all":
        alone.write_policy("rules: [")
        alone.places.compiled.write_text("{")
    elif harm == "no interpreter":
        hook = alone.hooks / "esub.jobfit"
        hook.write_text(hook.read_text().replace(sys.executable, "/gone/python"))
    elif harm == "a hung file":
        alone.policy_file.unlink()
        os.mkfifo(alone.policy_file)
    else:
        parm += "what is this\n"
    done = alone.esub(parm, {"JOBFIT_TAG": "parents"})
    assert (done.status, done.stdout, done.stderr, done.modify) == (0, b"", b"", {})
    assert done.environment == {"JOBFIT_TAG": ""}
    assert dropped_faults(alone.places)["not-understood" if "malformed" in harm else "hook-failed"] == 1


def test_the_service_reloads_and_keeps_the_last_good_policy(alone):
    alone.start("submit")
    alone.write_policy("rules: [{ratio: {memory_per_cpu: 4GiB}}]")
    wait_for(lambda: alone.bsub(*LARGE).modify[CPUS] == "4")
    alone.write_policy("rules: [{ratoi: 1}]")
    wait_for(lambda: 'policy.yaml:1: rule "policy.yaml:1": unknown key "ratoi"' in alone.log("submit"))
    assert alone.bsub(*LARGE).modify[CPUS] == "4"
    alone.stop("submit", signal.SIGKILL)
    assert alone.bsub(*LARGE).modify[CPUS] == "4"
    alone.start("submit")
    assert alone.bsub(*LARGE).environment["JOBFIT_TAG"]


def test_the_off_switch_needs_no_restart_and_reaches_other_machines(tmp_path):
    site = {"directories": {"shared": str(tmp_path / "shared")}}
    with Rig(tmp_path / "login", "teras", site) as login, Rig(tmp_path / "admin", "teras", site) as admin:
        login.install().start("submit")
        admin.jobfit("off")
        wait_for(lambda: login.bsub("-W", "360:00", *LARGE).status == 0)
        assert login.bsub(*LARGE).modify == {}
        admin.jobfit("on")
        wait_for(lambda: login.bsub(*LARGE).modify)


def test_learned_values_are_served_while_the_shared_filesystem_hangs(rig):
    rig.install().start("submit", "collector")
    submission = ("-R", "rusage[mem=4000]", "solve")
    signature = sabotage.peek(rig.bsub(*submission).environment["JOBFIT_TAG"])["signature"]
    spool.write_batch(
        rig.places.spool, [made_up_run(100, at, uid=os.getuid(), signature=signature) for at in (1, 2, 3)]
    )
    rig.wait_until_learned(signature, 3)
    rig.stop("collector")
    sabotage.hang(rig.places.shared / "key", rig.places.snapshot / "manifest.json")
    rig.stop("submit", signal.SIGKILL)
    rig.start("submit")
    assert rig.bsub(*submission).modify["LSB_SUB_RES_REQ"] == "rusage[mem=146]"


def test_no_client_can_hold_up_or_bring_down_the_service(served):
    with contextlib.ExitStack() as stack:
        for opening in [b"", b"0000", b"00099999op"] * 100:
            client = stack.enter_context(socket.socket(socket.AF_UNIX))
            with wire.address(served.socket("submit")) as address:
                client.connect(address)
            client.sendall(opening)
        for request in (
            b"99999999",
            b"GET / HTTP/1.1\r\n",
            wire.pack({"op": "slurm", "job.num_tasks": "x"}),
            wire.pack({}),
        ):
            client = stack.enter_context(socket.socket(socket.AF_UNIX))
            with wire.address(served.socket("submit")) as address:
                client.connect(address)
            client.sendall(request)
            assert wire.unpack(client.recv(4096)[wire.HEADER :])["status"] in ("error", "pass")
        assert served.bsub(*LARGE).environment["JOBFIT_TAG"]


def test_only_slurm_user_may_speak_for_another(served):
    reply = wire.call(served.socket("submit"), {"op": "slurm", "uid": str(os.getuid() + 1), "script": "x"}, 10)
    assert "only SlurmUser" in reply["error"]


def test_a_second_service_on_the_same_socket_is_refused(served):
    done = served.jobfit("serve", "submit")
    assert (done.returncode, "another service is listening" in done.stderr) == (1, True)
    assert wire.answers(served.socket("submit"))

"""The installed starter, with a real sidecar: the job cannot tell that it is there."""

import contextlib
import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from jobcore.service import wire
from jobcore.units import KIB
from jobstarter.measure.tracking import open_tracker
from support import sabotage
from support.faults import dropped_faults
from support.rig import ROOT, Rig, wait_for

HOLD = f"{sys.executable} -c 'import time; b = bytes([1]) * (80 << 20); time.sleep(0.3)'"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("node")) as rig:
        yield rig.install().start("submit", "sidecar", "collector")
        assert "Traceback" not in rig.log("sidecar")


def both_ways(rig, *argv, shell=(), **options):
    starter = [*shell, rig.hooks / "jobstarter", "--"]
    runs = [subprocess.run([*prefix, *argv], capture_output=True, **options) for prefix in ([], starter)]
    return [(done.returncode, done.stdout, done.stderr) for done in runs]


def test_arguments_stdin_streams_and_exit_status(node):
    script = 'printf "[%s]" "$@"; cat; echo error >&2; exit 42'
    direct, started = both_ways(node, "sh", "-c", script, "sh", "a b", "", "$HOME", "it's", "--", "\udcff", input=b"in")
    assert direct == started == (42, b"[a b][][$HOME][it's][--][\xff]in", b"error\n")


@pytest.mark.parametrize("shell", ["dash", "bash"])
@pytest.mark.parametrize("environment", ["empty", "odd", "hostile"])
def test_the_environment_is_exactly_the_jobs(node, shell, environment, tmp_path, needs):
    needs(shutil.which(shell), shell)
    (tmp_path / "sh").symlink_to(shutil.which(shell))  # /bin/sh is bash on RHEL
    odd = {"BASH_FUNC_module%%": "() {  eval 'a'\n}", "a.b": "it's", "IFS": ":", "PWD": "/x", "SHLVL": "4", "_": "/y"}
    variables = {"empty": {}, "odd": odd}.get(environment)
    if variables is None:
        variables = {**sabotage.hostile_environment(tmp_path / "conda"), "LC_ALL": "C.UTF-8"}
    direct, started = both_ways(node, "/usr/bin/env", "-0", shell=[tmp_path / "sh"], env=variables)
    assert (sorted(started[1].split(b"\0")), started[2]) == (sorted(direct[1].split(b"\0")), b"")
    assert not dropped_faults(node.places)


@pytest.mark.parametrize("ignored", [(), (signal.SIGPIPE, signal.SIGINT, signal.SIGALRM)])
def test_signal_dispositions_limits_and_descriptors(node, ignored):
    def prepare():
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_NOFILE, (77, 99))
        os.umask(0o027)

    for argv in (
        ["grep", "-E", "Sig(Ign|Blk)|Umask", "/proc/self/status"],
        ["cat", "/proc/self/limits"],
        ["ls", "/proc/self/fd"],
    ):
        direct, started = both_ways(node, *argv, preexec_fn=prepare)
        assert direct == started


def test_a_job_under_jobfit_run_ignores_no_signal_that_it_would_not_have(node):
    argv = ["grep", "-E", "Sig(Ign|Blk)", "/proc/self/status"]
    assert node.jobfit("run", "--", *argv).stdout == subprocess.run(argv, capture_output=True, text=True).stdout


def test_the_job_keeps_its_pid_its_terminal_and_its_death(node):
    reader, terminal = pty.openpty()
    command = [node.hooks / "jobstarter", "sh", "-c", "echo $$ $(tty); kill -USR1 $$"]
    job = subprocess.Popen(command, stdin=terminal, stdout=terminal)
    assert job.wait() == -signal.SIGUSR1
    assert os.read(reader, 100).decode().split() == [str(job.pid), os.ttyname(terminal)]


def test_a_script_with_no_shebang_runs_and_a_missing_command_exits_127(node, tmp_path):
    (tmp_path / "job").write_text('echo "ran $1"\n')
    (tmp_path / "job").chmod(0o755)
    for environment in (os.environ, {}):
        done = subprocess.run(
            [node.hooks / "jobstarter", "--", tmp_path / "job", "x"], capture_output=True, env=environment
        )
        assert (done.returncode, done.stdout) == (0, b"ran x\n")
        assert (
            subprocess.run([node.hooks / "jobstarter", "/no/such"], env=environment, capture_output=True).returncode
            == 127
        )


def test_the_job_starter_line_covers_a_compound_command_whole(node):
    job_file = f"{node.hooks}/jobstarter --attach $$; cd /tmp && A=1 true | cat; {HOLD}; exit 3"
    environment = {**node.bsub("compound").environment, "LSB_JOBID": "7", "LSB_JOBINDEX": "2"}
    assert subprocess.run(["sh", "-c", job_file], env=environment, start_new_session=True).returncode == 3
    run = node.job_history("7[2]").run
    assert 80 < run.usage.demand_mib < 100
    assert run.signature
    assert node.job_history("7").run == run


def test_the_thesis_check(node, workload, needs):
    tracker = open_tracker()
    tracker.close()
    needs(not tracker.limitation, "CAP_NET_ADMIN")
    usage = node.run(workload, "readers", 63, 5).usage
    assert usage.tasks == 378
    assert abs(usage.read_chars - 396_361_728) <= 8 * KIB


def test_a_process_cannot_register_a_stranger(node):
    with subprocess.Popen(
        ["sh", "-c", "sh -c 'echo $$; exec cat'; :"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as shell:
        stranger = str(int(shell.stdout.readline()))
        assert wire.call(node.socket("sidecar"), {"op": "start", "pid": stranger}, 10)["status"] == "error"


def test_it_launches_a_sidecar_where_none_runs(rig):
    job = rig.install().launch(HOLD)
    job.communicate()
    launched = [
        p
        for p in psutil.process_iter(["cmdline"])
        if {"sidecar", str(rig.places.state)} <= set(p.info["cmdline"] or ())
    ]
    try:
        assert len(launched) == 1
        assert os.getsid(launched[0].pid) != job.pid
        done = wait_for(lambda: rig.jobfit("why", "--json", job.job_id).stdout)
        assert json.loads(done)["usage"]["demand_mib"] > 80
    finally:
        for process in launched:
            process.terminate()


@pytest.mark.parametrize("harm", ["hung sidecar", "no interpreter"])
def test_a_fault_never_costs_the_job(tmp_path, harm):
    rig = Rig(tmp_path, site={"deadlines": {"start": "300ms"}}).install()
    starter = rig.hooks / "jobstarter"
    if harm == "no interpreter":
        starter.write_text(starter.read_text().replace(sys.executable, "/gone/python"))
    with sabotage.false_service(rig.socket("sidecar"), None):
        assert both_ways(rig, "echo", "fine") == [(0, b"fine\n", b"")] * 2
    assert sum(dropped_faults(rig.places).values()) == 1


def test_the_argv_that_a_real_lsf_gave_a_starter_is_run_as_given(node, tmp_path):
    captured = json.loads((ROOT / "tests/cases/lsf-captures/starter-argv.json").read_text())
    plain = [case["argv"] for case in captured if case["argv"][:2] in (["--", "echo"], ["--", "python3"])]
    assert len(plain) == 4
    for argv in plain:
        direct, started = both_ways(node, *(sys.executable if word == "python3" else word for word in argv[1:]))
        assert direct == started


def test_lost_events_make_the_run_incomplete(node, workload):
    with contextlib.closing(open_tracker()) as tracker:
        if tracker.limitation:
            pytest.skip("needs CAP_NET_ADMIN")
    job = node.launch(f"echo started; read go; {workload} threads 200000", stdin=subprocess.PIPE)
    job.stdout.readline()
    node.services["sidecar"].send_signal(signal.SIGSTOP)
    try:
        job.stdin.write("\n")
        job.stdin.flush()
        wait_for(
            lambda: _dropped(node.services["sidecar"].pid) or job.poll() is not None, "the socket to overflow", 100
        )
    finally:
        node.services["sidecar"].send_signal(signal.SIGCONT)
    os.killpg(job.pid, signal.SIGTERM)
    assert node.finish(job).incomplete == ("the kernel dropped process events",)


def _dropped(pid):
    sockets = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    rows = (line.split() for line in Path("/proc/net/netlink").read_text().splitlines()[1:])
    return any(int(row[8]) and f"socket:[{row[9]}]" in sockets for row in rows)

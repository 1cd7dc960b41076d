"""A busy submit service is waited for, a costly job costs only its user, and a sweep is decided like its jobs."""

import contextlib
import os
import re
import signal
import socket
import threading
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from esub.pipeline import Pipeline
from esub.request import Work
from esub.service.submit_service import BURST_WORDS, FREE_WORDS, ReadingBudget
from esub.settings import VERSION, Settings
from esub.signature.identify import COSTLY, identify
from esub.signature.recent import RecentIdentities
from esub.signature.shell import MAX_WORDS, Effort, TooCostly
from esub.submit import answer
from jobcache.learning.margin import Fit
from jobcore import hook_client
from jobcore.service import wire
from jobcore.service.server import MAX_CLIENTS_PER_USER, Server, Turns
from jobcore.site.model import Site
from jobcore.tag import Tag
from support import costly
from support.deciding import ALICE, KEY, decide, knowing, policy_of
from support.faults import dropped_faults
from support.rig import ABORT, Rig, wait_for

HEAVY = f'#!/bin/sh\nCMD="java -Xmx4g -jar gatk.jar {costly.OPTIONS}"\n' + "".join(f"$CMD s{n}\n" for n in range(1500))


@contextlib.contextmanager
def serving(path, handler):
    server, stop = Server(path, handler), threading.Event()

    def loop():
        while not stop.is_set():
            server.poll(0.02)

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield server
    finally:
        stop.set()
        thread.join()
        server.close()


def slowly(seconds, server):
    """A handler that takes so long, and shows progress meanwhile."""

    def handle(client, message):
        for _ in range(round(seconds / 0.02)):
            time.sleep(0.02)
            server[0].show_progress()
        return {"status": "ok"}

    return handle


def test_a_hook_outwaits_its_deadline_for_a_service_that_makes_progress(tmp_path):
    holder = []
    with serving(tmp_path / "s", slowly(2, holder)) as server:
        holder.append(server)
        assert hook_client.ask(str(tmp_path / "s"), {b"op": b"x"}, 0.7, 60) == {b"status": b"ok"}
        with pytest.raises(hook_client.Busy):
            hook_client.ask(str(tmp_path / "s"), {b"op": b"x"}, 0.7, 1)


def test_it_does_not_wait_for_one_that_is_stuck_in_a_request(tmp_path):
    released = threading.Event()
    with serving(tmp_path / "s", lambda client, message: {"status": str(released.wait())}):
        with pytest.raises(TimeoutError):
            hook_client.ask(str(tmp_path / "s"), {b"op": b"x"}, 0.1, 3600)
        released.set()


def test_a_hook_that_is_sent_away_for_its_users_crowd_comes_again(tmp_path):
    held, replies = [], []
    with serving(tmp_path / "s", lambda client, message: held.append(client)) as server:

        def ask():
            replies.append(hook_client.ask(str(tmp_path / "s"), {b"op": b"x"}, 2, 60))

        threads = [threading.Thread(target=ask) for _ in range(MAX_CLIENTS_PER_USER + 30)]
        for thread in threads:
            thread.start()
        wait_for(lambda: len(held) >= MAX_CLIENTS_PER_USER)

        def answer_all():
            while held:
                server.reply(held.pop(), {"status": "ok"})

        wait_for(lambda: server.call_soon(answer_all) or len(replies) == len(threads))
    assert replies == [{b"status": b"ok"}] * len(threads)


def test_a_hook_in_a_crowd_is_not_dropped_before_it_has_spoken(tmp_path):
    held, request = [], wire.pack({"waits": "1", "op": "x"})
    with serving(tmp_path / "s", lambda client, message: held.append(client)), contextlib.ExitStack() as stack:
        *early, late = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(MAX_CLIENTS_PER_USER + 1)]
        for connection in early:
            connection.connect(str(tmp_path / "s"))
            connection.sendall(request)
        wait_for(lambda: len(held) == len(early))
        late.connect(str(tmp_path / "s"))
        wait_for(lambda: any(client.connection.fileno() < 0 for client in held))
        late.sendall(request)
        wait_for(lambda: len(held) == len(early) + 1)


def test_the_user_who_has_taken_least_goes_first():
    turns = Turns()
    for uid in (1, 1, 1, 2):
        turns.add(uid, uid)
    turns.charge(turns.take(), 0.1)
    assert [turns.take() for _ in range(3)] == [2, 1, 1]


def test_a_costly_script_gets_the_policy_and_no_learned_value():
    policy = "rules: [{reservation: predicted, max: {walltime: 1d}, over_max: clamp}]"
    decision = decide("sbatch --mem=8000 -t 9-0", policy, knowledge=knowing(100), stdin=HEAVY).decision
    granted = decision.outcome.granted
    assert (decision.barrier, granted.reservation_mib, granted.walltime_s) == (COSTLY, 8000, 86400)


def test_a_user_who_sends_many_costly_scripts_spends_only_their_own_budget():
    budget = ReadingBudget()
    for _ in range(3 * BURST_WORDS // MAX_WORDS):
        effort = budget.effort_for(1)
        with pytest.raises(TooCostly):
            effort.spend(MAX_WORDS + 1)
        budget.charge(1, effort)
    assert (budget.effort_for(1).limit, budget.effort_for(2).limit) == (FREE_WORDS, MAX_WORDS)


def pipeline(policy, knowledge=None):
    return Pipeline(Settings(VERSION, Site(), policy_of(policy)), KEY, lambda uid, signature: knowledge)


def test_no_costly_script_gets_past_the_policy():
    strict = pipeline("rules: [{max: {memory: 1GiB}}]")
    statuses = {answer(strict, ALICE, costly.slurm(s), Effort(2000)).reply["status"] for s in costly.scripts([16_000])}
    assert statuses == {"reject"}


JOBS = st.tuples(
    st.sampled_from(["solve a.dat", "solve b.dat", "java -Xmx1g -jar x.jar a.dat", "bash"]),
    st.sampled_from(["rusage[mem=4000]", "select[mem>900] rusage[mem=900]", ""]),
    st.sampled_from(["", "short"]),
    st.sampled_from([0, 10, 90, 150, 900]),
)


@given(st.lists(JOBS, min_size=2, max_size=6), st.sampled_from([None, Fit(50, 2, 1)]))
def test_a_job_of_a_sweep_gets_what_it_would_get_alone(jobs, fit):
    policy = "rules: [{reservation: predicted}, {match: {queue: short}, ratio: {memory_per_cpu: 256MiB}}]"
    knowledge = knowing(300, input_mib=100.0, fit=fit, hot_mib=1.0, hot_runs=0)

    def outcome(decider, command, requirement, queue, input_mib):
        message = costly.lsf(command, RES_REQ=requirement, QUEUE=queue)
        result = answer(decider, ALICE, {**message, "sizes_files": "1", "input_bytes": str(input_mib << 20)})
        record, tag = result.result.record, Tag.open(result.result.environment["JOBFIT_TAG"], KEY, ALICE.uid)
        assert (tag.decision_id, tag.input_mib) == (record.id, input_mib if input_mib and command != "bash" else None)
        return {**vars(record), **vars(tag), "id": 0, "decision_id": 0, "time": 0}, result.reply["modify"].split("\n")[
            :-2
        ]

    shared = pipeline(policy, knowledge)
    assert [outcome(shared, *job) for job in jobs] == [outcome(pipeline(policy, knowledge), *job) for job in jobs]


@pytest.mark.parametrize(
    "command", ["solve --in=a.dat -o b.out", "./job.sh a.dat", "bash job.sh a.dat", "./stem.sh a", "solve <a.dat"]
)
def test_the_esubs_guess_makes_one_round_trip_and_changes_nothing(tmp_path, command):
    (tmp_path / "a.dat").write_bytes(bytes(3 << 20))
    (tmp_path / "job.sh").write_text("#!/bin/sh\nsolve $1\n")
    (tmp_path / "stem.sh").write_text("#!/bin/sh\nsolve ${1}.dat\n")
    request = wire.to_fields({**costly.lsf(command), "cwd": str(tmp_path), "reads_files": "1", "sizes_files": "1"})

    def converse(fields):
        answers = []

        def service(fields):
            answers.append(answer(pipeline("default"), ALICE, wire.from_fields(fields)))
            return wire.to_fields(answers[-1].reply)

        hook_client.converse(fields, service)
        return len(answers), answers[-1].result.record.signature, answers[-1].result.record.context.input_mib

    trips, signature, _ = converse(dict(request))
    guessed = hook_client.guess_needs(command.encode(), bytes(tmp_path))
    assert (trips > 1, converse({**request, **guessed})) == (True, (1, signature, 3))


def workers_of(service):
    tasks = Path(f"/proc/{service.pid}/task").glob("*/children")
    return [int(pid) for path in tasks for pid in path.read_text().split()]


def test_workers_share_the_socket_are_replaced_and_end_with_the_first(tmp_path):
    with Rig(tmp_path, "teras", {"submit_workers": 2}) as rig:
        first = rig.install().start("submit").services["submit"]
        (worker,) = wait_for(lambda: workers_of(first))
        os.kill(worker, signal.SIGKILL)
        (worker,) = wait_for(lambda: set(workers_of(first)) - {worker})
        first.send_signal(signal.SIGSTOP)
        assert wait_for(lambda: rig.bsub("-M", 4096, "solve").environment.get("JOBFIT_TAG"))
        rig.stop("submit", signal.SIGKILL)
        wait_for(lambda: not Path(f"/proc/{worker}/exe").exists(), "the worker to end")
        assert "decision" in "".join(path.read_text() for path in rig.places.outbox.glob("*.jsonl"))


def test_a_request_with_too_many_fields_is_refused(rig):
    rig.start("submit")
    reply = wire.call(rig.socket("submit"), {"op": "slurm", **{str(n): "" for n in range(wire.MAX_FIELDS + 1)}}, 20)
    assert "1000 fields" in reply["error"]


def test_a_user_cannot_make_up_faults_by_the_billion(rig):
    rig.places.prepare()
    (rig.places.faults / "made-up.1").write_text("...")
    with open(rig.places.faults / "hook-failed.1", "wb") as sparse:
        sparse.truncate(1 << 40)
    assert dropped_faults(rig.places) == {}


WORDS = "solve java ./a@.sh bash -Xmx@m --threads @ @ --seed @.@ s@ s@.fq d@/@.bam -o ; \n A=@ $A $@ cd # {@} -m @g"
NUMBERED = st.lists(st.sampled_from(WORDS.split(" ")), min_size=1, max_size=9).map(" ".join)


@settings(max_examples=500)
@given(NUMBERED, NUMBERED, st.data())
def test_a_job_that_is_not_read_gets_the_identity_that_reading_it_would_give(command, script, data):
    recent, count = RecentIdentities(), (command + script).count("@")
    choices = data.draw(st.lists(st.sampled_from(["x", "x", "y", "10"]), min_size=count, max_size=count))
    for x, y in data.draw(
        st.lists(st.tuples(*[st.sampled_from("10 11 12 13 00".split())] * 2), min_size=3, max_size=8)
    ):
        numbers = iter([{"x": x, "y": y}.get(choice, choice) for choice in choices])
        text, inner = (re.sub("@", lambda _, numbers=numbers: next(numbers), each) for each in (command, script))
        work, read = Work(text, cwd="/w"), lambda path, inner=inner: inner
        assert recent.identify(work, read, None, 1) == identify(work, read)


def test_the_third_job_of_a_sweep_is_not_read():
    recent, efforts = RecentIdentities(), [Effort() for _ in range(3)]
    for number, effort in enumerate(efforts, 101):
        identity = recent.identify(Work(f"./run.sh s{number}.fq", cwd="/w"), lambda path: "solve $1", effort, 1)
    assert ([effort.spent > 0 for effort in efforts], identity.inputs) == ([True, True, False], ("/w/s103.fq",))


def test_a_called_script_that_the_hook_cannot_send_whole_gets_no_learned_value(tmp_path):
    (tmp_path / "job.sh").write_text("./prepare\n" + "echo word >/dev/null\n" * 6000 + "./solve\n")
    assert decide(["bsub", "-M", "4000", f"{tmp_path}/job.sh"], knowledge=knowing(100)).decision.barrier == COSTLY


def test_a_command_of_megabytes_does_not_get_past_the_policy(tmp_path):
    with Rig(tmp_path, "teras") as rig:
        rig.install().start("submit")
        parm = f'LSB_SUB_COMMAND_LINE="solve {"a " * 900_000}"\nLSB_SUB_RLIMIT_RUN={15 * 86400}\n'
        assert rig.esub(parm).status == ABORT


def test_the_metrics_show_this_machines_faults_while_its_service_is_down(rig):
    rig.install().bsub("solve")
    assert 'jobfit_faults_total{kind="service-down"} 1\n' in rig.jobfit("report", "--prometheus", "-").stdout

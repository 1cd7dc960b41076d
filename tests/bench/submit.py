"""The esub and the submit service, with 1,000 rules and 1,000,000 cached signatures, and with things broken.

python -m bench.submit --beside PEER     compares the CPU time for a decision with that of a release's checkout
"""

import argparse
import contextlib
import itertools
import os
import pwd
import random
import signal
import socket
import subprocess
import tempfile
import time

from bench.measuring import BARE_PYTHON, cpu_seconds, finish, peak_mib, report, seconds_of, side_by_side
from esub.lsf.syntax.parm import format_parm
from jobcache.learning.r_predict import Estimate, Knowledge
from jobcache.store import publish
from jobcore import codec
from jobcore.files import make_directory
from jobcore.records import DecisionRecord
from jobcore.service import wire
from support import sabotage
from support.rig import ROOT, Rig, wait_for

RULES, SIGNATURES, KINDS, DECISIONS, USERS = 1000, 1_000_000, 10_000, 40_000, 1000
ROUNDS, A_ROUND, A_ROUND_OF_HOOKS = 6, 2000, 200  # beside a peer
LUA_DRIVER = """
slurm = {SUCCESS = 0, ERROR = -1, log_info = function() end, log_user = function() end}
dofile(arg[1])
os.exit(slurm_job_submit({user_id = tonumber(arg[2]), script = "#!/bin/sh\\nsolve", environment = {}}, {}, 0))
"""


class Release(Rig):
    """An installation of the checkout at `source`."""

    def __init__(self, directory, source, rules, **site):
        self._source = source
        super().__init__(directory, rules, {"slurm": {"user": pwd.getpwuid(os.getuid()).pw_name}, **site})

    def command(self, *arguments):
        return ["env", f"PYTHONPATH={self._source}", *super().command(*arguments)]


def policy():
    matches = ("user: user{}", "group: group{}", "queue: queue{}", "project: 'project{}-*'", "command: '*tool{}x*'")
    actions = ("max: {cpus: 256, walltime: 14d}", "defaults: {walltime: 2h}", "memory_limit: keep", "ceiling: 2x")
    rules = [f"  - {{name: r{n}, match: {{{matches[n % 5].format(n)}}}, {actions[n % 4]}}}" for n in range(RULES - 1)]
    return "\n".join(["rules:", "  - {name: learned, reservation: optimal}", *rules])


def routing_policy():
    """Rules that place and admit jobs. Each job is moved and warned, and meets a rule that waits for its size."""
    kinds = (
        "match: {{queue: queue{n}, memory: {{min: {n}MiB}}}}, set: {{queue: [queue{n}, spare], constraint: kind{n}}}",
        "match: {{gpus: {{min: {n}}}, gpu_type: 'model{n}*'}}, max: {{gpus: 4}}, ratio: {{cpus_per_gpu: 8}}",
        "match: {{cpus: {{min: {n}, max: 5000}}}}, unless: {{group: group{n}}}, reject: Too many.",
        "match: {{project: 'project{n}-*'}}, require: [project, memory], min: {{memory: 100MiB}}",
        "match: {{queue: queue{n}, granted: {{memory: {{max: 2GiB}}}}}}, set: {{queue: small}}",
        "match: {{workdir: '/data{n}/*', qos: absent}}, set: {{qos: qos{n}}}",
        "match: {{walltime: [absent, {{min: {n}h}}], user: user{n}}}, warn: Give a time.",
    )
    rules = [f"  - {{name: r{n}, {kinds[n % 7].format(n=n)}}}" for n in range(7, RULES + 4)]
    for_all = (
        "  - {name: learned, reservation: optimal}",
        "  - {name: hint, match: {walltime: absent}, warn: No time limit., set: {mail: '{user}@example.org'}}",
        "  - {name: sized, match: {granted: {memory: {max: 1GiB}}}, set: {queue: small}}",
    )
    return "\n".join(["rules:", *for_all, *rules])


def submission(kind, serial):
    """Half are LSF's and half Slurm's. No two have the same text, and few of one kind come close together."""
    tool = "".join(chr(97 + int(digit)) for digit in str(kind))
    command = f"python3 /project/{tool}.py --seed {serial} --input sample{serial}.dat -o /tmp/out.{serial}"
    queue, project, uid = f"queue{kind % 1000}", f"project{kind % 997}-a", str(20_000 + kind % USERS)
    if kind % 2:
        job = {"min_mem_per_node": "4000", "partition": queue, "account": project, "work_dir": "/project"}
        script = f"#!/bin/bash\n#SBATCH --mem=4000\nmodule load python\n{command}\n"
        fields = {f"job.{name}": value for name, value in job.items()}
        return {"op": "slurm", "sets_text": "1", "uid": uid, "script": script, **fields}
    parm = {"LSB_SUB_QUEUE": queue, "LSB_SUB_PROJECT_NAME": project, "LSB_SUB_RLIMIT_RSS": 4000}
    parm.update(LSB_SUB_RES_REQ="select[mem>4000] rusage[mem=4000] span[hosts=1]", LSB_SUB_COMMAND_LINE=command)
    return {"op": "lsf", "uid": uid, "cwd": "/project", "parm": format_parm(parm)}


def fill_cache(rig, messages, signatures=SIGNATURES):
    def key(message):
        reply = wire.call(rig.socket("submit"), {**message, "dry": "1", "wants_record": "1"}, 10)
        record = codec.loads(DecisionRecord, reply["record"])
        return record.uid, record.signature

    def body(signature):
        return codec.dumps(
            Knowledge(signature, "solve", (Estimate("default", 20, 500.0, int(signature[:3], 16) % 3000 + 600),))
        )

    keys, seeded = dict.fromkeys(map(key, messages)), random.Random(1)
    while len(keys) < signatures:
        keys[20_000 + len(keys) % USERS, seeded.randbytes(8).hex()] = None
    entries = ((uid, signature, body(signature)) for uid, signature in sorted(keys))
    publish.publish_learned(make_directory(rig.places.snapshot), entries, after=None)
    wait_for(lambda: b"RES_REQ" in wire.pack(wire.call(rig.socket("submit"), messages[0], 10)), "the snapshot", 300)


def ask_all(rig, requests):
    """Send the requests, eight clients at a time. Every job has to be lowered."""
    path, resized, waiting = str(rig.socket("submit")), 0, []
    for request in itertools.chain(requests, [None] * 8):
        if request:
            waiting.append(socket.socket(socket.AF_UNIX))
            waiting[-1].connect(path)
            waiting[-1].sendall(request)
        if len(waiting) > 8 or not request:
            with waiting.pop(0) as client:
                reply = client.recv(1 << 16)
                resized += b"RES_REQ" in reply or b"set.min_mem" in reply
    assert resized == len(requests)


def throughput(rig):
    seeded = random.Random(2)
    requests = [wire.pack(submission(seeded.randrange(KINDS), serial)) for serial in range(DECISIONS)]
    service, cores = rig.services["submit"].pid, sorted(os.sched_getaffinity(0))
    for thread in os.listdir(f"/proc/{service}/task"):
        os.sched_setaffinity(int(thread), cores[:1])
    os.sched_setaffinity(0, cores[1:] or cores)
    start, cpu = time.perf_counter(), cpu_seconds(service)
    ask_all(rig, requests)
    taken, cpu = time.perf_counter() - start, cpu_seconds(service) - cpu
    for thread in (0, *os.listdir(f"/proc/{service}/task")):
        os.sched_setaffinity(int(thread), cores)
    report("service: decisions a second, on one core", DECISIONS / taken, at_least=2000)
    report("service: CPU time for a decision", cpu / DECISIONS * 1e6, "us")
    report("service: peak memory", peak_mib(service), "MiB", at_most=150)


def own_submission(kind, serial, cwd):
    return {**submission(kind, serial), "uid": str(os.getuid()), "cwd": str(cwd)}


def through_esub(rig, messages):
    """Run the installed esub on each of these submissions. Every job has to be lowered."""
    files = {"PARM_FILE": "parm", "MODIFY_FILE": "modify", "MODIFY_ENVFILE": "environment"}
    environment = {"PATH": os.environ["PATH"], **{f"LSB_SUB_{k}": f"{rig.directory}/{v}" for k, v in files.items()}}
    for message in messages:
        (rig.directory / "parm").write_text(message["parm"])
        (rig.directory / "modify").write_text("")
        seconds_of([str(rig.hooks / "esub.jobfit")], environment)
        assert "LSB_SUB_RES_REQ" in (rig.directory / "modify").read_text()
    return environment


def compare(how, rigs, send, rounds):
    """Report the decisions for each CPU second of the second rig's service over the first's. They take turns."""
    before = [cpu_seconds(rig.services["submit"].pid) for rig in rigs]
    for jobs in rounds:
        for rig in rigs:
            send(rig, jobs)
    time.sleep(1.5)  # for the last records to be written
    peer, own = [cpu_seconds(rig.services["submit"].pid) - then for rig, then in zip(rigs, before)]
    count = sum(map(len, rounds)) / 1e6
    report(f"no two alike, {how} (us: {peer / count:.0f}, {own / count:.0f})", peer / own, "x", at_least=1)


def beside(peer):
    """The same jobs through both releases. The cache has only their own signatures, to save time."""
    seeded, serials = random.Random(2), itertools.count()
    packed = [
        [wire.pack(submission(seeded.randrange(KINDS), next(serials))) for _ in range(A_ROUND)] for _ in range(ROUNDS)
    ]
    hooked = [
        [own_submission(2 * next(serials), 0, os.getcwd()) for _ in range(A_ROUND_OF_HOOKS)] for _ in range(ROUNDS)
    ]
    known = [*itertools.chain(*hooked), *(submission(kind, 0) for kind in range(KINDS))]
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        rigs = [
            stack.enter_context(Release(f"{directory}/{name}", source, policy(), deadlines={"submit": "30s"}))
            for name, source in (("peer", peer), ("own", ROOT))
        ]
        for rig in rigs:
            fill_cache(rig.install().install("slurm").start("submit"), known, len(known))
        compare("back to back", rigs, ask_all, packed)
        compare("through the esub", rigs, through_esub, hooked)
    finish()


def faults(rig, environment):
    (rig.directory / "driver.lua").write_text(LUA_DRIVER)
    lua = ["/usr/bin/env", "lua5.1", rig.directory / "driver.lua", rig.hooks / "job_submit.lua", os.getuid()]

    def worst(name):
        for hook, command in (("esub", [rig.hooks / "esub.jobfit"]), ("job_submit", lua)):
            taken = max(seconds_of(list(map(str, command)), environment) for _ in range(10))
            report(f"{name}: slowest of 10 through {hook}", taken * 1000, "ms", at_most=500)

    rig.write_policy("rules: [")
    time.sleep(2)
    worst("policy broken")
    sabotage.hang(rig.places.shared / "key", rig.places.snapshot / "manifest.json")
    time.sleep(2)
    worst("shared filesystem hung")
    rig.services["submit"].send_signal(signal.SIGSTOP)
    worst("service hung")
    rig.stop("submit", signal.SIGKILL)
    worst("service stopped")
    with sabotage.false_service(rig.socket("submit"), b"\xff" * 50):
        worst("service answers garbage")
    sabotage.hang(rig.policy_file, rig.places.compiled)
    worst("service stopped and the policy's filesystem hung")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routing", action="store_true", help="with rules that route, refuse and warn")
    parser.add_argument("--beside", metavar="PEER", help="only compare with this checkout of a release")
    options = parser.parse_args()
    if options.beside:
        beside(os.path.abspath(options.beside))
    rules = routing_policy() if options.routing else policy()
    with tempfile.TemporaryDirectory() as directory, Release(directory, ROOT, rules, deadlines={}) as rig:
        rig.install().install("slurm").start("submit")
        own = own_submission(0, 0, os.getcwd())
        fill_cache(rig, [own, *(submission(kind, 0) for kind in range(KINDS))])
        subprocess.run(["sync"], check=True)
        environment = through_esub(rig, [own])
        environment["LSB_SUB_MODIFY_FILE"] = os.devnull  # what is in that file counts as another esub's work
        bare, esub = side_by_side([BARE_PYTHON, [rig.hooks / "esub.jobfit"]], environment, 300)
        assert "fault" not in rig.log("submit")
        report("python -I -S -c pass", bare * 1000, "ms")
        report("esub, over that", esub / bare, "x", at_most=1.35)
        throughput(rig)
        faults(rig, environment)
    finish()


if __name__ == "__main__":
    main()

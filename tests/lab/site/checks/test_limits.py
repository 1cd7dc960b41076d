"""Jobs near each kind of limit are accepted, refused or kept waiting exactly as without jobfit."""

import shlex
import time

import pytest

from support import site
from support.rig import wait_for

NODES = """
NodeName=node1 NodeAddr=127.0.0.1 Port=17001 CPUs=16 RealMemory=32000 Gres=gpu:4
NodeName=node2 NodeAddr=127.0.0.1 Port=17002 CPUs=4 RealMemory=2000
PartitionName=main Nodes=node1 Default=YES
PartitionName=both Nodes=node1,node2
PartitionName=little Nodes=node2
PartitionName=percpu Nodes=node1 MaxMemPerCPU=500
PartitionName=pernode Nodes=node1 MaxMemPerNode=1000 MaxCPUsPerNode=3
PartitionName=billed Nodes=node1 TRESBillingWeights=CPU=1,Mem=2G
PartitionName=owned Nodes=node1 QOS=most
"""
QOS = {
    "most": "MaxTRESPerJob=mem=600,cpu=2",
    "deny": "MaxTRESPerNode=mem=1G Flags=DenyOnLimit",
    "least": "MinTRESPerJob=mem=400,cpu=3 Flags=DenyOnLimit",
    "each": "MaxTRESPerUser=cpu=3",
    "minutes": "MaxTRESMinsPerJob=cpu=30",
    "bill": "MaxTRESPerJob=billing=5",
    "above": "MaxTRESPerJob=mem=2G,cpu=4 Flags=OverPartQOS",
}
RUNS, REFUSED = "runs", "refused"
# Options, what Slurm does with them, and the memory and CPUs under lean of a job that has learned 64 MiB and one CPU.
CASES = [
    ("-c 4 --mem=2G", RUNS, (64, 1)),
    ("--qos=most -c 2 --mem=600", RUNS, (64, 1)),
    ("--qos=most -c 2 --mem=601", "QOSMaxMemoryPerJob", None),
    ("--qos=most -c 3 --mem=600", "QOSMaxCpuPerJobLimit", None),
    ("--qos=deny --mem=1025", REFUSED, None),
    ("--qos=least -c 4 --mem=1G", RUNS, (400, 3)),
    ("--qos=least -c 4 --mem=399", REFUSED, None),
    ("--qos=each -c 4 --mem=500", "QOSMaxCpuPerUserLimit", None),
    ("--qos=minutes -c 4 --mem=500", "QOSMaxCpuMinutesPerJobLimit", None),
    ("--qos=bill -p billed -c 2 --mem=2G", "QOSMaxBillingPerJob", None),
    ("--qos=bill -p billed -c 2 --mem=1G", RUNS, (64, 1)),
    ("-p owned --mem=1G", "QOSMaxMemoryPerJob", None),
    ("-p owned --qos=above --mem=1G", RUNS, (64, 1)),
    ("-A capped --mem=701", "AssocMaxMemPerJob", None),
    ("-A capped --mem=700", RUNS, (64, 1)),
    ("-A team --mem=901", "AssocGrpMemLimit", None),
    ("-p pernode --mem=1001", "MaxMemPerLimit", None),
    ("-p pernode -c 4 --mem=500", None, None),
    ("-p little --mem=2001", REFUSED, None),
    ("-p both --mem=2001", RUNS, (2001, 1)),
    ("-p percpu --mem=2000", RUNS, (64, 4)),
    ("-p percpu --mem-per-cpu=2000", RUNS, (64, 4)),
]
UNSETTLED = ("None", "Priority", "Resources")


@pytest.fixture(scope="module")
def scripts():
    """For each policy, a script that has learned 64 MiB and one CPU, on a Slurm with every kind of limit."""
    commands = [f"add qos {name} {limits}" for name, limits in QOS.items()]
    commands += ["add account capped MaxTRESPerJob=mem=700", "add account group GrpTRES=mem=900"]
    commands += ["add account team Parent=group", "add user alice Account=capped,team"]
    commands += [f"modify user alice where Account=science set QOS+={','.join(QOS)}"]
    site.root("\n".join(f"sacctmgr -i {command}" for command in commands))
    lines = (site.ETC / "slurm.conf").read_text().splitlines(keepends=True)
    others = "".join(line for line in lines if not line.startswith(("NodeName", "PartitionName")))
    with site.slurm_files({"slurm.conf": others + NODES}):
        names = {policy: f"near-limits-{policy}" for policy in ("default", "lean")}
        for signature in site.teach(*[(name, "-c 4 --mem=2G -t 10", "sleep 12") for name in names.values()]):
            site.pin(signature, 64)
        yield {policy: site.script(site.HOME / name, "true", name) for policy, name in names.items()}
    site.root("sacctmgr -i delete user alice where Account=capped,team")


def submit_all(script):
    """What became of each case: refused, the reason for which it waits, or what it ran with."""
    jobs = {}
    for options, *_ in CASES:
        done = site.alice("sbatch", "--parsable", "-t", "10", "-o", "/dev/null", *shlex.split(options), script)
        jobs[options] = done.stdout.strip()

    def settled():
        rows = [line.split("|") for line in site.root("squeue --noheader --format='%i|%T|%r'").splitlines()]
        is_settled = all(state == "PENDING" and reason not in UNSETTLED for _, state, reason in rows)
        return is_settled and [{job: reason for job, _, reason in rows}]

    wait_for(settled, "the jobs to run or to wait for a limit", 300)
    time.sleep(3)  # a job that waits for another under a shared limit starts now
    (waiting,) = wait_for(settled, "the jobs to run or to wait for a limit", 300)
    fates = {options: waiting.get(job, RUNS) if job else REFUSED for options, job in jobs.items()}
    ran = {options: site.show(job) for options, job in jobs.items() if fates[options] == RUNS}
    assert {shown["JobState"] for shown in ran.values()} == {"COMPLETED"}
    site.root("scancel --user=alice")
    return fates, {options: allocated(shown) for options, shown in ran.items()}


def allocated(shown):
    amounts = dict(part.split("=") for part in shown["AllocTRES"].split(","))
    return round(float(amounts["mem"][:-1]) * (1024 if amounts["mem"].endswith("G") else 1)), int(amounts["cpu"])


@pytest.fixture(scope="module")
def without(scripts):
    with site.without_jobfit():
        return submit_all(scripts["default"])


def test_the_cases_meet_the_limits_that_they_are_named_for(without):
    fates, _ = without
    assert {options: fates[options] for options, fate, _ in CASES if fate} == {o: f for o, f, _ in CASES if f}
    assert fates["-p pernode -c 4 --mem=500"] != RUNS


@pytest.mark.long
def test_under_the_default_policy(scripts, without):
    fates, sizes = submit_all(scripts["default"])
    assert fates == without[0]
    assert sizes == {options: (lean[0], without[1][options][1]) for options, _, lean in CASES if lean}


def test_under_the_lean_policy(scripts, without):
    with site.shipped_policy("lean"):
        fates, sizes = submit_all(scripts["lean"])
    assert fates == without[0]
    assert sizes == {options: lean for options, _, lean in CASES if lean}


def test_nothing_is_lowered_while_slurm_hides_its_limits_and_doctor_says_why(scripts):
    hidden = (site.ETC / "slurm.conf").read_text() + "PrivateData=partitions\n"
    site.root("sacctmgr -i modify user jobfit set AdminLevel=None")
    try:
        with site.slurm_files({"slurm.conf": hidden}):
            job = site.sbatch("--hold --mem=2G", scripts["default"])
            said = site.root("jobfit doctor || true")
            assert site.show(job)["MinMemoryNode"] == "2G"
            site.root(f"scancel {job}")
    finally:
        site.root("sacctmgr -i modify user jobfit set AdminLevel=Administrator")
    assert "the submit service lowers no job, since PrivateData=partitions hides" in said

"""The lists of nodes that the schedulers print."""

import re

import pytest

from jobcore.errors import InputError
from jobfit.logs.node_lists import LSHOSTS, SINFO, Node, nodes_in
from support.rig import ROOT

PRINTED = dict(re.findall(r"(?ms)^\$ (.*?)\n(.*?)(?=^\$ |\Z)", (ROOT / "tests/cases/node-lists.txt").read_text()))
CLUSTER = [
    *(Node(f"bigmem-rack12-node{n}", 48, 1536000) for n in (1, 2)),
    *(Node(f"c0{n}", 32, 191000) for n in (1, 2, 3)),
    Node("g1", 32, 384000, 3),
]
WITH_GPUS = [
    *("cat /etc/slurm/slurm.conf", "scontrol show node", "scontrol -o show node", "sinfo -N -o %all"),
    *("sinfo -N -o '%N|%c|%m|%G'", "sinfo -N -o '%N %c %m %G %E'", "sinfo -e -o '%N %c %m %G'"),
    "sinfo -N -O NodeHost:30,CPUsState,Memory,AllocMem,Gres:50,GresUsed:50",
]
WITHOUT_GPUS = ["sinfo -o '%n;%c;%m'", "sinfo -N -o '%N %C %m %e'", "sinfo -N -o '%N %z %m'", "sinfo -e -o '%N,%c,%m'"]
DOUBTFUL = {
    "sinfo -Nl": "may have cut digits off the memory",
    "sinfo -o '%N %c %m'": "the smallest size stands for 6 nodes",
    "sinfo -e -o '%P %D %c %m'": "counts several times",
}
LSF = """HOST_NAME      type    model  cpuf ncpus maxmem maxswp server RESOURCES
n1           X86_64   Opteron  60.0    16  31.5G   3.9G    Yes (mg bigmem)
n2           X86_64   Opteron  60.0    64   1.5T      -    Dyn ()
down        UNKNOWN  UNKNOWN_   1.0     -      -      -    Yes ()
desk         X86_64   Opteron  60.0     -      -      -     No ()
"""


@pytest.mark.parametrize("command", WITH_GPUS + WITHOUT_GPUS)
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_each_form_that_slurm_prints_gives_every_node_once(command, ending):
    found = nodes_in(PRINTED[command].replace("\n", ending), command)
    expected = CLUSTER if command in WITH_GPUS else [node._replace(gpus=0) for node in CLUSTER]
    assert (sorted(found.nodes), found.warnings) == (expected, [])


def test_rows_that_only_count_their_nodes_give_that_many():
    found = nodes_in(PRINTED["sinfo -e -o '%D %c %m'"], "sinfo")
    assert sorted(node[1:3] for node in found.nodes) == sorted(node[1:3] for node in CLUSTER)


@pytest.mark.parametrize("command", DOUBTFUL)
def test_a_form_that_may_hide_a_size_says_so(command):
    (warning,) = nodes_in(PRINTED[command], "sinfo").warnings
    assert (DOUBTFUL[command] in warning, warning.endswith(SINFO)) == (True, True)


@pytest.mark.parametrize(
    "command", sorted(PRINTED.keys() - {*WITH_GPUS, *WITHOUT_GPUS, *DOUBTFUL, "sinfo -e -o '%D %c %m'"})
)
def test_any_other_form_is_refused_with_the_command_to_use(jobfit, command):
    jobs = jobfit.file("jobs.csv", "submit,elapsed_s,cpus,mem_gb\n0,60,1,1\n")
    assert SINFO in jobfit("simulate", "--jobs", jobs, "--nodes", jobfit.file("nodes", PRINTED[command]), status=2).err


def test_a_spreadsheets_row_of_sums_is_no_node():
    assert nodes_in("NODELIST;CPUS;MEMORY\na;4;9000\nTotal;4;9000\n", "sinfo").nodes == [Node("a", 4, 9000)]


def test_what_slurm_keeps_for_itself_is_not_for_jobs():
    text = "NodeName=a Sockets=2 CoresPerSocket=4 ThreadsPerCore=2 CoreSpecCount=1 RealMemory=9000 MemSpecLimit=1000"
    assert nodes_in(text, "cat").nodes == [Node("a", 14, 8000)]


def test_lshosts_gives_the_servers_that_are_up():
    found = nodes_in(LSF, LSHOSTS)
    assert found.nodes == [Node("n1", 16, 31.5 * 1024), Node("n2", 64, 1.5 * 1024**2)]
    assert found.warnings == ["lshosts -w: left out, since LSF gives no size: 1 host, such as down"]


def test_volclavas_short_listing_is_read_and_its_others_are_named():
    text = (ROOT / "tests/cases/lsf-captures/bhosts-lshosts-lsload.txt").read_text()
    bhosts, short, long, load = re.split(r"(?m)^(?=HOST_NAME)", text)
    assert nodes_in(short, LSHOSTS).nodes == [Node("node1", 2, 24102)]
    for other in (bhosts, long, load):
        with pytest.raises(InputError, match=f"list the nodes with: {LSHOSTS}$"):
            nodes_in(other, "a command")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("NodeName=a CPUs=4", "RealMemory"),
        ("NodeName=a CPUs=four RealMemory=9000", "not a whole number"),
        ("NODES CPUS MEMORY\n900000 4 9000", "over 100,000 nodes"),
        ("NODELIST|CPUS|MEMORY\nold rack|4|9000", "not a list of nodes"),
        ('{"nodes": []}', "JSON is not read"),
        ("name,mem_gb,cpus\nn,8,8", "no list of nodes"),
    ],
)
def test_a_list_that_cannot_be_used_names_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        nodes_in(text, "a command")


@pytest.mark.parametrize(
    ("settings", "cpus"),
    [
        ("CPUs=16 CpuSpecList=0-2,8 # CPUs=4", 12),
        ("Sockets=2 CoresPerSocket=4 ThreadsPerCore=2 CoreSpecCount=1", 14),
        ("CPUs=8 Sockets=2 CoresPerSocket=4 ThreadsPerCore=2 CoreSpecCount=1", 7),
        ("CPUTot=16 OS=Linux 5.14 #1 SMP CoreSpecCount=2 CPUSpecList=0-3", 12),
    ],
)
def test_cpus_that_slurm_keeps_for_itself_are_not_the_jobs(settings, cpus):
    assert nodes_in(f"NodeName=n1 RealMemory=9000 {settings}", SINFO).nodes == [Node("n1", cpus, 9000)]


def test_simulate_takes_a_list_and_the_sites_prices_for_its_names(jobfit, monkeypatch):
    monkeypatch.setattr("jobfit.plan.simulation.engine.compiled", lambda loop: loop)  # compiling takes half a minute
    site = jobfit.file("site.yaml", "server_types: {all: {hosts: ['*'], price_per_hour: 2}}")
    jobs = jobfit.file("jobs.csv", "submit,elapsed_s,cpus,mem_gb,gpus\n0,3600,1,1,3\n0,3600,48,1500,0\n")
    nodes = jobfit.file("nodes", PRINTED["scontrol show node"])
    assert "12.00 USD" in jobfit("--site", site, "simulate", "--jobs", jobs, "--nodes", nodes).out
    result = jobfit.json("simulate", "--jobs", jobs, "--nodes", nodes)
    assert (result["nodes"], result["completed"], result["max_wait_s"]) == (6, 2, 0)


def test_colour_that_grep_has_left_is_ignored():
    coloured = PRINTED["scontrol -o show node"].replace("NodeName", "\x1b[01;31m\x1b[KNodeName\x1b[m\x1b[K")
    assert sorted(nodes_in(coloured, "nodes").nodes) == CLUSTER

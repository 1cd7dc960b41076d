"""Slurm's own limits mean what they meant. The site guest's test_limits.py runs such jobs on a real one."""

import os
from dataclasses import replace

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from esub.checkup import check_limits
from esub.scheduler.cluster_watch import ClusterWatch, ask_and_apply
from esub.settings import VERSION, Settings, load_compiled, save_compiled
from esub.slurm import cluster
from jobcache.learning.cpus import CpuNeed
from jobcache.learning.r_predict import Estimate, Knowledge
from jobcore.records import SchedulerLimits
from jobcore.site.model import Site
from jobcore.site.paths import Places
from support.deciding import counter_for, decide, knowing, policy_of

CONFIG = {
    "SLURM_VERSION": "24.11.5",
    "ClusterName": "lab",
    "AccountingStorageType": "accounting_storage/slurmdbd",
    "AccountingStorageEnforce": "associations,limits,qos",
    "SelectTypeParameters": "CR_CORE_MEMORY",
    "TaskPlugin": "task/affinity",
    "MaxMemPerNode": "UNLIMITED",
    "PrivateData": "none",
}
PARTITIONS = """\
PartitionName=main Default=YES QoS=N/A DefaultTime=NONE MaxTime=UNLIMITED MaxMemPerNode=UNLIMITED
PartitionName=mixed QoS=N/A
PartitionName=threads QoS=N/A
PartitionName=percpu QoS=N/A MaxMemPerCPU=4096 DefMemPerCPU=4096
PartitionName=pernode QoS=N/A MaxMemPerNode=8192 MaxCPUsPerNode=6
PartitionName=billed QoS=N/A DefaultTime=00:10:00 TRESBillingWeights=CPU=1.0,Mem=0.25G,GRES/gpu=8
PartitionName=owned QoS=most
"""
NODES = """\
NodeName=big CPUTot=64 AvailableFeatures=fat Gres=gpu:4 RealMemory=1024000 Sockets=2 CoresPerSocket=32 Partitions={all}
NodeName=small CPUEfctv=16 CPUTot=20 AvailableFeatures=(null) Gres=(null) RealMemory=130000 MemSpecLimit=2000 \
Sockets=1 CoresPerSocket=20 Partitions=mixed Reason=RealMemory=1 was a typo
NodeName=smt CPUTot=64 RealMemory=1024000 Sockets=2 CoresPerSocket=16 ThreadsPerCore=2 Partitions=threads
""".format(all="main,mixed,percpu,pernode,billed,owned")
QOS = [
    {"Name": "normal"},
    {"Name": "most", "MaxTRESPerJob": "cpu=7,mem=8G"},
    {"Name": "least", "MinTRESPerJob": "cpu=4,mem=3000M"},
    {"Name": "user", "MaxTRESPerUser": "cpu=7"},
    {"Name": "node", "MaxTRESPerNode": "mem=8G"},
    {"Name": "minutes", "MaxTRESMinsPerJob": "cpu=80"},
    {"Name": "gpus", "MaxTRESMinsPerJob": "gres/gpu=80"},
    {"Name": "bill", "MaxTRESPerJob": "billing=10"},
    {"Name": "over", "MaxTRESPerJob": "cpu=16,mem=16G", "Flags": "DenyOnLimit,OverPartQOS"},
    {"Name": "double", "LimitFactor": "2.000000"},
    {"Name": "share", "MaxTRESPerJob": "cpu=50", "Flags": "Relative"},
]
ASSOCIATIONS = [
    {"Account": "root"},
    {"Account": "group", "ParentName": "root", "GrpTRES": "mem=10G"},
    *({"Account": name, "ParentName": "root"} for name in ("free", "capped", "strict")),
    {"Account": "team", "ParentName": "group"},
    *({"Account": name, "User": "alice", "QOS": "normal,most"} for name in ("free", "team")),
    {"Account": "free", "User": "alice", "Partition": "threads", "MaxTRESPerJob": "cpu=7"},
    {"Account": "capped", "User": "alice", "MaxTRESPerJob": "mem=6G"},
    {"Account": "strict", "User": "alice", "QOS": "normal,most", "DefaultQOS": "most"},
]


class Slurm:
    """Stands in for scontrol and sacctmgr. An answer of None is a command that fails."""

    def __init__(self, directory):
        self.directory = directory
        self.site = Site(slurm=replace(Site().slurm, directory=str(directory)))
        script = f'#!/bin/sh\nwhile [ "$1" != show ]; do shift; done\nexec /bin/cat {directory}/$2.txt\n'
        for program in ("scontrol", "sacctmgr", "squeue"):
            (directory / program).write_text(script)
            (directory / program).chmod(0o755)
        self.configure()
        self.answer(partitions=PARTITIONS, nodes=NODES, federation="")
        self.answer(qos=table(QOS, cluster.qos_columns((24, 11))))
        self.answer(assoc=table(ASSOCIATIONS, cluster.ASSOCIATION_COLUMNS))

    def configure(self, **changes):
        self.answer(config="".join(f"{name:24}  = {value}\n" for name, value in {**CONFIG, **changes}.items()))

    def answer(self, **texts):
        for name, text in texts.items():
            (self.directory / f"{name}.txt").unlink(missing_ok=True)
            if text is not None:
                (self.directory / f"{name}.txt").write_text(text)

    def settings(self):
        return Settings(VERSION, self.site, policy_of("default"))

    def told(self):
        return ask_and_apply(self.settings()).site


def table(rows, columns):
    return "".join("|".join(row.get(column, "") for column in columns) + "\n" for row in rows)


@pytest.fixture
def slurm(tmp_path):
    return Slurm(tmp_path)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return Slurm(tmp_path_factory.mktemp("slurm")).told()


def idle_job(mib=1000, **more):
    """What is known of a job that needs this much memory, and one CPU."""
    return knowing(mib, elapsed_s=10, cpu_need=CpuNeed(5, steady_extras=()), **more)


LEARNING = "rules: [{name: lean, reservation: optimal, cpus: predicted, min_runs: 1, never_below: 2%}]"


def sized(options, site, policy=LEARNING, known=None):
    account = "" if "-A" in options else "-A free"
    result = decide(f"sbatch -t 10 {account} {options} --wrap ./solve", policy, site, known or idle_job())
    granted = result.decision.outcome.granted
    return granted.cpus, granted.memory_mib


@pytest.mark.parametrize(
    ("within", "beyond"),
    [
        ("--qos most -c 7 --mem 8192", "--qos most -c 7 --mem 8193"),
        ("--qos most -c 7 --mem 8192", "--qos MOST -c 8 --mem 8192"),
        ("--qos user -c 7 --mem 8192", "--qos normal,user -c 8 --mem 8192"),
        ("--qos node -c 2 --mem 8192", "--qos node -c 2 --mem 8193"),
        ("--qos bill -p billed -c 8 --mem 8192", "--qos bill -p billed -c 8 --mem 12288"),
        ("--qos bill -p billed -c 2 --mem 2048 -G 1", "--qos bill -p billed -c 3 --mem 2048 -G 1"),
        ("-p owned --qos over -c 8 --mem 8192", "-p owned -c 8 --mem 8192"),
        ("-p main -c 8 --mem 8192", "-p main,owned -c 8 --mem 8192"),
        ("-A capped -c 2 --mem 6144", "-A capped -c 2 --mem 6145"),
        ("-A capped --qos most -c 2 --mem 8192", "-A capped --qos user -c 2 --mem 8192"),
        ("-A capped --qos double -c 2 --mem 12288", "-A capped --qos double -c 2 --mem 12289"),
        ("-A team -c 2 --mem 10240", "-A team -c 2 --mem 10241"),
        ("-A strict --qos normal -c 8 --mem 8192", "-A strict -c 8 --mem 8192"),
        ("-p threads -c 6 --mem 8192", "-p threads -c 7 --mem 8192"),
        ("-p pernode -c 6 --mem 8192", "-p pernode -c 6 --mem 8193"),
        ("-p pernode -c 6 --mem 8192", "-p pernode -c 7 --mem 8192"),
        ("-c 64 --mem 8192", "-c 65 --mem 8192"),
        ("--qos normal -c 2 --mem 8192", "--qos share -c 2 --mem 8192"),
        ("--qos normal -c 2 --mem 8192", "--qos brand-new -c 2 --mem 8192"),
        ("-p main -c 2 --mem 8192", "-p brand-new -c 2 --mem 8192"),
        ("-A free -c 2 --mem 8192", "-A brand-new -c 2 --mem 8192"),
    ],
)
def test_a_job_is_lowered_only_if_its_request_is_known_to_be_within_every_limit(site, within, beyond):
    assert sized(within, site) == (1, 1000)
    words = beyond.split()
    assert sized(beyond, site) == (int(words[words.index("-c") + 1]), int(words[words.index("--mem") + 1]))


def test_a_job_under_a_limit_on_its_minutes_is_lowered_only_where_that_limit_ends_no_running_job(slurm):
    jobs = ("--qos minutes -c 8 --mem 8192", "--qos gpus -c 8 --mem 8192", "--qos minutes -c 9 --mem 8192")
    assert [sized(job, slurm.told()) for job in jobs] == [(8, 8192), (8, 8192), (9, 8192)]
    slurm.configure(AccountingStorageEnforce="associations,limits,qos,safe")
    assert [sized(job, slurm.told()) for job in jobs] == [(1, 1000), (1, 1000), (9, 8192)]


@pytest.mark.parametrize(
    ("options", "granted"),
    [
        ("--qos least -c 8 --mem 8192", (4, 3000)),
        ("--qos least -c 8 --mem-per-cpu 1024", (4, 3000)),
        ("--qos least -c 8 --mem 2999", (8, 2999)),
        ("-p mixed -c 2 --mem 128000", (1, 2560)),  # lean's `never_below`
        ("-p mixed -c 2 --mem 128001", (1, 128001)),
        ("-p mixed -c 2 --mem 500000", (1, 128001)),
        ("-p mixed -c 2 --mem 500000 -C fat", (1, 10000)),
        ("-p mixed -c 2 --mem 500000 -G 1", (1, 10000)),
        ("-p mixed -c 17 --mem 8192", (17, 1000)),
        ("-p mixed -c 32 --mem 8192", (17, 1000)),
        ("-p mixed -N 2 --mem 500000", (2, 256002)),
        ("-p mixed -n 4 --mem 500000", (4, 128001)),
        # As asked a small node takes 7 tasks, and it must not take 8.
        ("-p mixed -n 10 --mem-per-cpu 17000", (10, 160010)),
        ("-p mixed -N 2 --ntasks-per-node 5 --mem-per-cpu 17000", (10, 3400)),
    ],
)
def test_a_lowered_job_stays_above_the_minima_and_off_nodes_that_are_too_small(site, options, granted):
    assert sized(options, site) == granted


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ("--mem 64G", {"cpus_per_task": "16", "min_mem_per_node": "1000"}),
        ("--mem-per-cpu 16G", {"cpus_per_task": "4", "min_mem_per_cpu": "250"}),
        ("-N 1 -n 3 --mem 64G", {"cpus_per_task": "6", "min_cpus": "18", "min_mem_per_node": "1000"}),
    ],
)
@pytest.mark.parametrize("policy", ["default", "rules: [{name: both, reservation: optimal, cpus: predicted}]"])
def test_a_job_keeps_the_cpus_that_max_mem_per_cpu_gives_it(site, policy, options, fields):
    result = decide(f"sbatch -t 10 -A free -p percpu {options} --wrap ./solve", policy, site, idle_job())
    assert fields.items() <= result.edits.items()
    assert result.decision.outcome.ceiling_mib in (None, result.decision.requested.memory_mib)


def test_those_cpus_are_left_to_slurm_in_shadow_mode(site):
    policy = "{mode: shadow, rules: [{name: learned, reservation: optimal}]}"
    result = decide("sbatch -A free -p percpu --mem 64G --wrap ./solve", policy, site, idle_job())
    assert list(result.edits) == ["admin_comment"]


def test_cpus_are_not_cut_so_far_that_slurm_would_add_some_again(site):
    assert sized("-p percpu -c 8", site, known=idle_job(9000)) == (3, 9000)


def test_a_rule_raises_no_job_beyond_a_limit_that_it_met(site):
    ratio = "rules: [{name: ratio, ratio: {memory_per_cpu: 2GiB}}]"
    assert sized("--qos most -c 6 --mem 1000", site, ratio) == (6, 8192)


@seed(25)
@settings(max_examples=200, deadline=None, database=None)
@given(st.integers(1, 9), st.integers(1, 2000), st.sampled_from(["--mem", "--mem-per-cpu"]), st.integers(1, 9000))
def test_a_job_is_within_a_qos_after_sizing_just_if_it_was_before(site, cpus, each, option, learned):
    asked = each * cpus if option == "--mem-per-cpu" else each * 5
    options = f"-c {cpus} {option} {each if option == '--mem-per-cpu' else asked}"
    for qos, allows in (("most", lambda c, m: c <= 7 and m <= 8192), ("least", lambda c, m: c >= 4 and m >= 3000)):
        assert allows(*sized(f"--qos {qos} {options}", site, known=idle_job(learned))) == allows(cpus, asked)


@pytest.mark.parametrize(
    ("settings", "answers", "reason"),
    [
        ({}, {"config": None}, "slurmctld does not answer"),
        ({"PrivateData": "jobs,partitions"}, {"partitions": None}, "PrivateData=partitions hides"),
        ({"PrivateData": "nodes"}, {"nodes": None}, "PrivateData=nodes hides"),
        ({"PrivateData": "users"}, {"assoc": ""}, "PrivateData=users hides"),
        ({}, {"qos": None}, "sacctmgr does not tell"),
        ({}, {"assoc": None}, "sacctmgr does not tell"),
        ({}, {"federation": "Federation: north\nSelf:       lab:10.0.0.1:6817 ID:1\n"}, "in a federation"),
    ],
)
def test_where_the_limits_cannot_be_read_nothing_is_lowered_and_doctor_says_why(slurm, settings, answers, reason):
    slurm.configure(**settings)
    slurm.answer(**answers)
    assert sized("-c 2 --mem 8192", slurm.told()) == (2, 8192)
    (finding,) = check_limits(slurm.site)
    assert (finding.level, reason in finding.text, bool(finding.remedy)) == ("problem", True, True)


@pytest.mark.parametrize(
    "settings", [{"AccountingStorageType": "(null)"}, {"AccountingStorageEnforce": "associations"}]
)
def test_a_slurm_that_enforces_no_limits_has_its_jobs_lowered(slurm, settings):
    slurm.configure(**settings)
    slurm.answer(qos=None, assoc=None)
    assert sized("--qos most -c 8 --mem 8192", slurm.told()) == (1, 1000)


def test_doctor_says_which_limits_count_the_lowered_request(slurm):
    texts = [finding.text for finding in check_limits(slurm.site)]
    assert texts[1:] == [
        "no job is lowered under a QOS whose limits are relative: share",
        "GrpTRES, MaxTRESPerUser count what a job is granted, so more lowered jobs run at once under them",
    ]


def places_in(directory):
    places = Places.of(Site(), directory / "state")
    places.prepare()
    return places


def test_a_service_lowers_nothing_until_it_has_asked_and_knows_the_limits_at_once_after_a_restart(slurm):
    places = places_in(slurm.directory)
    watch = ClusterWatch(places, slurm.site)
    other_worker = ClusterWatch(places, slurm.site)
    assert sized("--mem 8192", watch.apply(slurm.settings()).site) == (1, 8192)
    watch.poll(slurm.site)
    watch.save()
    other_worker.follow()
    for each in (watch, other_worker, ClusterWatch(places, slurm.site)):
        assert each.apply(slurm.settings()).site == slurm.told()


def test_one_missed_answer_changes_nothing_and_a_second_stops_lowering(slurm, monkeypatch):
    monkeypatch.setattr("esub.scheduler.cluster_watch._PAUSE_FACTOR", 0)
    for name in ("POLL_S", "_RETRY_S"):
        monkeypatch.setattr(f"esub.scheduler.cluster_watch.{name}", 0)
    watch, granted = ClusterWatch(places_in(slurm.directory), slurm.site), []
    for partitions in (PARTITIONS, None, None, PARTITIONS):
        slurm.answer(partitions=partitions)
        watch.poll(slurm.site)
        granted.append(sized("--mem 8192", watch.apply(slurm.settings()).site)[1])
    assert granted == [1000, 1000, 8192, 1000]


def test_what_slurm_may_hide_is_in_no_file_that_users_can_read(slurm):
    places = places_in(slurm.directory)
    watch = ClusterWatch(places, slurm.site)
    watch.poll(slurm.site)
    watch.save()
    save_compiled(places.compiled, watch.apply(slurm.settings()))
    assert load_compiled(places.compiled).site == slurm.site
    assert os.stat(places.cluster("slurm")).st_mode & 0o077 == 0


@pytest.mark.parametrize(("seen", "granted"), [(SchedulerLimits.CHANGEABLE, 1000), (SchedulerLimits.FIXED, 8192)])
def test_limits_that_the_nodes_show_count_whatever_the_controller_says(slurm, seen, granted):
    slurm.configure(TaskPlugin="task/cgroup", ConstrainRAMSpace="no")
    known = Knowledge("any", estimates=(Estimate("default", 5, 770, 1000, scheduler_limits=seen),))
    assert sized("--mem 8192", slurm.told(), "default", known) == (1, granted)


def test_a_service_that_finds_no_scontrol_lowers_no_job_of_a_running_slurmctld():
    message = {"op": "slurm", "script": "#!/bin/sh\nsolve", "job.min_mem_per_node": "4000"}
    ask = counter_for("default", knowledge=knowing(500))
    assert ask(message)["set.min_mem_per_node"] == "500"
    assert "set.min_mem_per_node" not in ask({**message, "from_controller": "1"})

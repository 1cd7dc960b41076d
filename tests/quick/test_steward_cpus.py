"""The steward and `off --restore` on CPUs, through the real queues' commands to a made-up scheduler."""

import os
import re
import shlex
import subprocess
import time
from dataclasses import replace

import pytest

from esub.lsf import queue as lsf_queue
from esub.pipeline import Pipeline
from esub.scheduler.queue import Queued, Stage
from esub.settings import Sources
from esub.slurm.queue import Authority, SlurmQueue, parse_line
from jobcache.shared_fs import ledger, spool
from jobcache.shared_fs.mirror import Mirror
from jobcache.store import collector
from jobcore.records import Ending, NodeState, Usage
from jobcore.resources import Resources
from jobcore.site.model import Site, SlurmSite
from jobcore.site.paths import Places
from jobcore.tag import Controls, OwnMemory, Tag
from jobfit.client.hook_emulation import read_submission, submit
from jobfit.client.service_client import plain_transport
from jobfit.steward.planners.restoring import Result
from jobfit.steward.restoring import restore
from jobfit.steward.service import Steward
from jobstarter.job import Job
from jobstarter.schedulers import registry
from jobstarter.sidecar.run_record import to_run
from support.deciding import ALICE, KEY, made_up_run

LEAN = "rules: [{name: lean, reservation: predicted, cpus: predicted, min_runs: 1}]"
SBATCH, BSUB = "sbatch -c 4 --mem=4000 --wrap ./a", "bsub -n 4 -M {0} -R 'span[hosts=1] rusage[mem={0}]' ./a"
PER_CPU = "sbatch -c 4 --mem-per-cpu=1000 --wrap ./a"
PER_TASK = "lsf: {reserve_per: task, limit_per: task}"


class OneJob:
    job, commands = None, ()

    def waiting(self):
        return [self.job] if self.job.stage is Stage.WAITING else []

    def look(self, job_id):
        return [self.job]

    def set(self, **changes):
        self.job = replace(self.job, **changes)

    def requeue_held(self, job):
        self.set(stage=Stage.WAITING, held=True)

    def release(self, job):
        self.set(held=False)


class Slurm(OneJob, SlurmQueue):
    def _authority(self):
        return Authority(0, False, frozenset(), frozenset())

    def _squeue(self, layout, *options):
        return f"cpu={self.job.cpus_per_task}\n"

    def _scontrol(self, *words):
        self.commands += (" ".join(words[2:]),)
        for name, _, value in (word.partition("=") for word in words[2:]):
            field = {"NumCPUs": "cpus", "CPUsPerTask": "cpus_per_task"}.get(name)
            self.set(**{field: int(value)} if field else {"memory": value} if "Memory" in name else {})

    def accept(self, record):
        granted, form = record.outcome.granted, record.notation
        memory = str(form.reservation.each(granted.reservation_mib, granted))
        self.job = Queued("7", 1000, record.id, Stage.WAITING, "q", granted.cpus, memory)
        self.set(cpus_per_task=granted.cpus // form.cpu_step)


class Lsf(OneJob, lsf_queue.LsfQueue):
    def bmod(self, words, **_):
        self.commands += (shlex.join(words[1:-1]),)
        for option, value in zip(words[1:-1:2], words[2::2]):
            field = {"-n": "cpus", "-R": "memory", "-M": "limit_mib"}[option]
            self.set(**{field: value if option == "-R" else int(value)})

    def accept(self, record):
        granted, form = record.outcome.granted, record.notation
        memory = f"span[hosts=1] rusage[mem={form.reservation.each(granted.reservation_mib, granted)}]"
        limit = form.limit.each(granted.limit_mib, granted)
        self.job = Queued("7", 1000, record.id, Stage.WAITING, "q", granted.cpus, memory, limit, rerunnable=True)


class Cluster:
    def __init__(self, directory, monkeypatch, line, policy=LEAN, site="{}"):
        (directory / "policy.yaml").write_text(policy)
        (directory / "site.yaml").write_text(site)
        self.sources = Sources(directory / "site.yaml", directory / "policy.yaml")
        self.settings, self.line = self.sources.load(), line
        self.places = Places.of(self.settings.site, directory)
        self.places.prepare()
        self.queue = (Lsf if line.startswith("bsub") else Slurm)(self.settings.site)
        monkeypatch.setattr(lsf_queue, "call", getattr(self.queue, "bmod", None))
        self.submit()

    def submit(self):
        """The one job in the queue is now a new one, which is decided on from the runs so far."""
        collector.collect(self.places)
        mirror = Mirror(self.places)
        mirror.refresh()
        submission = read_submission(shlex.split(self.line), self.settings.site, {}, str)
        transport = plain_transport(Pipeline(self.settings, KEY, mirror.lookup), ALICE)
        self.decision = submit(submission, transport, dry=False).decision
        mirror.close()
        spool.write_batch(self.places.spool, [self.decision])
        self.queue.accept(self.decision)
        return self.queue.job.cpus

    def finish(self, level, had=None, demand_mib=100, ending=Ending.COMPLETED, **more):
        asked = self.decision.requested
        run = replace(
            made_up_run(demand_mib, time.time() - 1, ending, signature=self.decision.signature, **more),
            scheduler=self.queue.name,
            usage=Usage(exit_code=int(ending is not Ending.COMPLETED), elapsed_s=100, demand_mib=demand_mib),
            requested=asked,
            granted=replace(asked, cpus=had or asked.cpus),
            own_cpus=asked.cpus,
            cpu_profile=((level, 100),),
        )
        spool.write_batch(self.places.spool, [run])

    def round(self):
        collector.collect(self.places)
        Steward(self.sources, self.settings, self.places, self.queue).round()
        return self.queue.job.cpus

    def restore(self):
        collector.collect(self.places)
        return [each.result for each in restore(self.settings, self.places, self.queue)]

    @property
    def each_mib(self):
        return int(re.findall(r"\d+", self.queue.job.memory)[-1])

    @property
    def last_amendment(self):
        return str(ledger.read(self.places, self.decision.id).amendments[-1])


@pytest.fixture
def cluster_of(tmp_path, monkeypatch):
    return lambda *arguments, **options: Cluster(tmp_path, monkeypatch, *arguments, **options)


both = pytest.mark.parametrize("line", [SBATCH, BSUB.format(4000)], ids=["slurm", "lsf"])
per_cpu = pytest.mark.parametrize(
    ("line", "site"), [(PER_CPU, "{}"), (BSUB.format(1000), PER_TASK)], ids=["slurm", "lsf"]
)


@both
@pytest.mark.parametrize("mishap", [{"level": 4}, {"level": 1, "ending": Ending.NODE_FULL}], ids=["busier", "killed"])
def test_a_waiting_job_follows_its_scout_down_and_back_up(cluster_of, line, mishap):
    cluster = cluster_of(line)
    assert cluster.round() == 4
    cluster.finish(1)
    assert (cluster.round(), cluster.round(), len(cluster.queue.commands)) == (1, 1, 1)
    assert re.search(r"and its CPUs to 1 \(.*mean use", cluster.last_amendment)
    cluster.finish(had=1, **mishap)
    assert cluster.round() == 4
    assert "and its CPUs to 4" in cluster.last_amendment


@both
def test_a_waiting_job_gets_its_request_back_once_a_node_cannot_protect_it(cluster_of, line):
    cluster = cluster_of(line)
    cluster.finish(1)
    assert cluster.round() == 1
    spool.write_batch(cluster.places.spool, [NodeState(time.time(), "node2", "default", no_lending="it may not mount")])
    assert (cluster.round(), cluster.each_mib) == (4, 4000)
    assert "node2: it may not mount" in cluster.last_amendment


def test_the_ledger_says_why_a_job_gets_its_cpus_back(cluster_of):
    cluster = cluster_of(SBATCH)
    cluster.finish(1)
    cluster.round()
    cluster.finish(1, had=1, ending=Ending.NODE_FULL)
    assert cluster.round() == 4
    assert "its CPUs are kept: " in cluster.last_amendment


def test_slurm_gets_one_update_that_keeps_the_tasks(cluster_of):
    cluster = cluster_of("sbatch -N 1 -n 2 -c 4 --mem=4000 --wrap ./a")
    cluster.finish(3.9, demand_mib=3990)
    cluster.round()
    assert cluster.queue.commands == ("CPUsPerTask=2 MinCPUsNode=2 NumCPUs=4 TresPerTask=cpu=2",)


@both
def test_an_owner_who_takes_the_cpus_back_keeps_them(cluster_of, line):
    cluster = cluster_of(line)
    cluster.finish(1)
    cluster.round()
    cluster.queue.set(cpus=4, cpus_per_task=cluster.queue.job.cpus_per_task and 4)
    assert cluster.round() == 4


def test_a_job_whose_owner_has_turned_its_cpus_into_tasks_keeps_them(cluster_of):
    cluster = cluster_of(SBATCH)
    cluster.queue.set(cpus_per_task=1)
    cluster.finish(1)
    assert cluster.round() == 4


@per_cpu
def test_memory_for_each_cpu_is_resized_at_the_cpus_that_the_job_has(cluster_of, line, site):
    cluster = cluster_of(line, site=site)
    cluster.finish(1)
    assert cluster.round() == 4
    assert 100 < 4 * cluster.each_mib < 400


@per_cpu
def test_a_job_with_memory_for_each_cpu_gets_its_cpus_back_with_the_same_totals(cluster_of, line, site):
    cluster = cluster_of(line, site=site)
    cluster.finish(1)
    assert (cluster.submit(), cluster.queue.job.limit_mib in (None, 4000)) == (1, True)
    cluster.finish(4, had=1)
    assert (cluster.round(), cluster.queue.job.limit_mib in (None, 1000)) == (4, True)
    assert 100 < 4 * cluster.each_mib < 400
    assert cluster.restore() == [Result.RESTORED]
    assert (cluster.queue.job.cpus, cluster.each_mib) == (4, 1000)


@both
@pytest.mark.parametrize("taken_by", [Cluster.submit, Cluster.round], ids=["submission", "steward"])
@pytest.mark.parametrize("demand_mib", [100, 3990], ids=["with-memory", "alone"])
def test_restore_gives_back_the_cpus(cluster_of, line, taken_by, demand_mib):
    cluster = cluster_of(line)
    cluster.finish(1, demand_mib=demand_mib)
    assert taken_by(cluster) == 1
    assert (cluster.restore(), cluster.restore()) == ([Result.RESTORED], [])
    assert (cluster.queue.job.cpus, cluster.each_mib) == (4, 4000)
    assert re.search(r"CPUs (were set back )?to 4", cluster.last_amendment)


@per_cpu
def test_restore_writes_memory_for_each_cpu_as_its_user_did(cluster_of, line, site):
    cluster = cluster_of(line, site=site)
    cluster.finish(1, demand_mib=3990)
    assert (cluster.submit(), cluster.each_mib) == (1, 4000)
    assert (cluster.restore(), cluster.restore()) == ([Result.RESTORED], [])
    assert (cluster.queue.job.cpus, cluster.each_mib, cluster.queue.job.limit_mib in (None, 1000)) == (4, 1000, True)


def test_restore_leaves_what_a_cap_took_and_what_an_owner_chose(cluster_of):
    cluster = cluster_of(SBATCH, LEAN.replace("}]", ", max: {cpus: 3}, over_max: clamp}]"))
    assert (cluster.restore(), cluster.queue.job.cpus) == ([], 3)
    cluster.finish(1, demand_mib=3990)
    assert (cluster.submit(), cluster.restore(), cluster.queue.job.cpus) == (1, [Result.RESTORED], 3)
    cluster.submit()
    cluster.queue.set(cpus=2, cpus_per_task=2)
    assert (cluster.restore(), cluster.queue.job.cpus) == ([Result.CHANGED_BY_OWNER], 2)


@pytest.mark.parametrize(
    ("site", "each_mib", "taken_by"), [("{}", 4000, Cluster.round), (PER_TASK, 1000, Cluster.submit)]
)
def test_a_requeue_gives_back_the_cpus(cluster_of, site, each_mib, taken_by):
    cluster = cluster_of(BSUB.format(each_mib), site=site)
    cluster.finish(1)
    assert taken_by(cluster) == 1
    cluster.queue.set(stage=Stage.REQUEUEABLE)
    cluster.finish(1, had=1, ending=Ending.NODE_FULL, job_id="7", decision_id=cluster.decision.id)
    assert (cluster.round(), cluster.each_mib, cluster.queue.job.limit_mib) == (4, each_mib, each_mib)
    assert not cluster.queue.job.held


def test_the_queues_show_cpus_as_the_decision_counts_them():
    slurm = parse_line(f"12|1000|PENDING|a|8 1 4|500M N/A|1:00|1 0|1|None|jobfit={'a' * 16}|")
    lsf = lsf_queue.parse_entry(
        f"Job <7>, User <root>, Status <PEND>, Queue <q>, Job Description <jobfit={'a' * 16}>\n"
        "Submitted from host <h>, 2 Task(s), Requested Resources <affinity[core(4)]>;\n"
    )
    assert (slurm.cpus, slurm.cpus_per_task, lsf.cpus) == (8, 4, 8)


def started(scheduler, granted, environment, **more):
    tag = Tag("a" * 16, 0, "ab", Resources(4, 4000), granted, amendable=True, own_cpus=4, **more)
    site = Site(slurm=SlurmSite(constrain_ram=True))
    allocation = registry.issue(scheduler, 0, os.getpid(), environment, tag, site)
    return allocation, to_run(Job(allocation), site, None)


@pytest.mark.parametrize(
    ("scheduler", "environment"),
    [
        ("lsf", {"LSB_JOBID": "7", "LSB_MCPU_HOSTS": "a 2 "}),
        ("slurm", {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "2"}),
    ],
)
def test_a_run_has_the_cpus_that_the_scheduler_gave(scheduler, environment):
    assert started(scheduler, Resources(4, 4000), environment)[1].granted.cpus == 2


@pytest.mark.parametrize("cpus", [1, 4])
def test_a_ceiling_for_each_cpu_is_the_users_total_before_and_after_the_cpus_come_back(cpus):
    environment = {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": str(cpus), "SLURM_MEM_PER_CPU": "101"}
    controls = Controls(own_memory=OwnMemory(4000, "cpus"))
    assert started("slurm", Resources(1, 101), environment, controls=controls, memory_per="cpus")[0].own_mib == 4000


@pytest.mark.parametrize(
    ("job", "shown"),
    [
        # As submitted, lowered by the steward, and with only its CPUs lowered.
        ("ASKED=900 CPUS=4:4 IS=NODE NODE=900 PER_TASK=4", ""),
        ("ASKED=900 CPUS=4:4 IS=NODE NODE=101 PER_TASK=1", "TRES=cpu=1 RESIZED=900:101:1 NODE=900"),
        ("ASKED=900 CPUS=4:4 IS=NODE NODE=900 PER_TASK=2", "TRES=cpu=2 RESIZED=900:900:2"),
        # Lowered at submission, and given its CPUs back.
        ("ASKED=900 CPUS=4:1 IS=NODE NODE=100 PER_TASK=4 RESIZED=900:100:1", "RESIZED=900:100:0 NODE=900"),
        ("ASKED=1200 CPUS=4:1 IS=CPU CPU=27 PER_TASK=4 RESIZED=1200:100:1", "RESIZED=300:27:0 CPU=300"),
        ("ASKED=1200 CPUS=4:1 IS=CPU CPU=300 PER_TASK=4 RESIZED=1200:100:1", "RESIZED=300:300:0"),
        # The script as Slurm 26.05 numbers it, and a step.
        ("ASKED=900 CPUS=4:4 IS=NODE NODE=101 PER_TASK=1 STEP_ID=-5", "TRES=cpu=1 RESIZED=900:101:1 NODE=900"),
        ("ASKED=900 CPUS=4:4 IS=NODE NODE=101 PER_TASK=1 STEP_ID=0", ""),
        ("ASKED=900 CPUS=4:x IS=NODE NODE=900 PER_TASK=2", ""),
        ("ASKED=900 CPUS=0:1 IS=CPU CPU=900 PER_TASK=2", ""),
    ],
)
def test_task_prolog_tells_srun_and_the_job_of_cpus_that_changed_while_it_waited(rig, job, shown):
    names = {"IS": "JOBFIT_MEMORY_IS", "PER_TASK": "SLURM_CPUS_PER_TASK", "TRES": "SLURM_TRES_PER_TASK"}
    names.update(NODE="SLURM_MEM_PER_NODE", CPU="SLURM_MEM_PER_CPU", STEP_ID="SLURM_STEP_ID")

    def variables(text):
        pairs = (word.partition("=")[::2] for word in text.split())
        return {names.get(name, f"JOBFIT_{name}"): value for name, value in pairs}

    rig.install("slurm").start("sidecar")
    environment = variables(f"{job} TRES=cpu=4")
    done = subprocess.run(rig.hooks / "jobfit-task-prolog", env=environment, capture_output=True, text=True, check=True)
    exported = dict(line.removeprefix("export ").partition("=")[::2] for line in done.stdout.splitlines())
    assert (exported, done.stderr) == (variables(shown), "")


def test_a_job_from_before_the_policy_sized_cpus_counts_as_given_less_once_the_steward_took_some(rig):
    rig.install().start("submit", "sidecar", "collector")
    submitted = rig.bsub("-n", 4, "-R", "span[hosts=1] rusage[mem=900]", "sleep", 1)
    decision = rig.job_history("last").decision
    amendment = ledger.Amendment(time.time(), ledger.RESIZED, 100, "learned", cpus=1)
    ledger.write(rig.places, decision.id, ledger.Ledger(ledger.VERSION, (100,), amendments=(amendment,)))
    run = rig.finish(rig.dispatch(submitted, {"LSB_MCPU_HOSTS": "a 1 "}))
    assert (run.granted.cpus, run.granted.reservation_mib, run.own_cpus) == (1, 100, 4)

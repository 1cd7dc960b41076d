"""A node that cannot protect a lowered job gets none: from its report in the spool to the decision and `doctor`."""

import itertools
import shlex
import time
from dataclasses import replace

import pytest

from esub.decision import recorded, running
from esub.decision.decide import decide
from esub.decision.inputs import DecisionInputs
from esub.pipeline import Pipeline
from esub.policy.matching import MergedRules
from esub.policy.model import Actions
from esub.settings import VERSION, Settings
from jobcache.learning.cpus import CpuNeed
from jobcache.learning.r_predict import ANY_SERVER_TYPE
from jobcache.shared_fs import spool
from jobcache.shared_fs.mirror import Mirror
from jobcache.store import collector
from jobcache.store.checkup import check_reports
from jobcore.records import Kept, NodeState, SchedulerLimits, TypeReport
from jobcore.site.bounds import Bound
from jobcore.site.cluster import Cluster, KnownQueue, SlurmConfig
from jobcore.site.model import ServerType, Site, SlurmSite
from jobcore.site.paths import Places
from jobfit.client.hook_emulation import read_submission, submit
from jobfit.client.service_client import plain_transport
from support.deciding import ALICE, KEY, knowing, policy_of

SBATCH, BSUB = "sbatch -c 8 --mem=8000 {} --wrap solve", "bsub -n 8 -R span[hosts=1] -R rusage[mem=8000] {} solve"
LOWERED, AS_ASKED = (1, 901), (8, 8000)


class Nodes:
    """The real spool, store, snapshot and mirror, with a kind of job that needs one CPU and 1000 MiB."""

    def __init__(self, directory):
        self.places, self.site, self.policy = Places.of(Site(), directory), Site(), "lean"
        self.places.prepare()
        self.mirror, self._clock = Mirror(self.places), itertools.count(int(time.time()) - 100)
        self.knowledge = knowing(1000, cpu_need=CpuNeed(5, steady_extras=()))
        self.unknown = None  # the one signature that has no such runs

    def report(self, host, server_type="default", **obstacles):
        spool.write_batch(self.places.spool, [NodeState(next(self._clock), host, server_type, **obstacles)])
        collector.collect(self.places)
        self.mirror.refresh()

    def _lookup(self, uid, signature):
        return None if signature == self.unknown else self.knowledge

    def submit(self, line):
        settings = Settings(VERSION, self.site, policy_of(self.policy))
        pipeline = Pipeline(settings, KEY, self._lookup, self.mirror.reports)
        submission = read_submission(shlex.split(line), self.site, {}, str)
        return submit(submission, plain_transport(pipeline, ALICE), dry=True).decision

    def granted(self, line):
        granted = self.submit(line).outcome.granted
        return granted.cpus, granted.reservation_mib


@pytest.fixture
def nodes(tmp_path):
    return Nodes(tmp_path / "state")


@pytest.mark.parametrize("line", [SBATCH.format(""), BSUB.format("")])
def test_one_node_that_cannot_protect_a_job_keeps_it_whole_until_that_is_mended(nodes, line):
    nodes.report("node1")
    assert nodes.granted(line) == LOWERED
    nodes.report("node2", no_lending="it may not mount")
    outcome = nodes.submit(line).outcome
    assert (nodes.granted(line), outcome.kept) == (AS_ASKED, Kept.NO_SIDECAR)
    assert [note.endswith("on node2: it may not mount") for note in outcome.notes] == [True, True]
    nodes.report("node2")
    assert nodes.granted(line) == LOWERED


def test_a_job_that_cannot_land_on_that_server_type_is_lowered(nodes):
    types = (ServerType("default", ("a*",), queues=("a",)), ServerType("old", ("b*",), queues=("b",)))
    nodes.site, (estimate,) = Site(server_types=types), nodes.knowledge.estimates
    nodes.knowledge = replace(nodes.knowledge, estimates=(estimate, replace(estimate, server_type="old")))
    nodes.report("b1", "old", no_lending="it may not mount")
    assert [nodes.granted(SBATCH.format(f"-p {queues}")) for queues in ("a", "b", "a,b")] == [LOWERED, *[AS_ASKED] * 2]


@pytest.mark.parametrize(
    ("options", "queue", "granted"),
    [
        ("", {}, LOWERED),
        ("-t UNLIMITED", {"default_walltime_s": 600}, LOWERED),
        ("-t 10", {}, AS_ASKED),
        ("", {"default_walltime_s": 600}, AS_ASKED),
        ("", {"bounds": (Bound("MaxTime", "walltime_s", most=600),)}, AS_ASKED),
    ],
)
def test_where_no_time_can_be_added_only_a_job_with_no_time_limit_is_lowered(nodes, options, queue, granted):
    nodes.site = Site(clusters=(Cluster("slurm", (KnownQueue("main", **queue),)),))
    nodes.report("node1", no_credit="it is no operator")
    assert nodes.granted(SBATCH.format(f"-p main {options}")) == granted


def test_a_job_whose_limit_is_tied_to_its_reservation_needs_no_protection_for_its_memory(nodes):
    nodes.policy = "rules: [{reservation: predicted, cpus: predicted, memory_limit: reservation}]"
    nodes.report("node1", no_lending="it may not mount")
    assert nodes.granted(SBATCH.format("")) == (8, 1000)


def test_slurms_limits_that_the_sidecar_cannot_change_keep_the_cpus_too(nodes):
    nodes.knowledge = knowing(1000, cpu_need=CpuNeed(5, steady_extras=()), scheduler_limits=SchedulerLimits.FIXED)
    assert nodes.granted(SBATCH.format("")) == AS_ASKED


@pytest.mark.parametrize(("constrains", "mib"), [(False, 1000), (True, 8000)])
def test_imported_runs_lower_a_slurm_job_only_where_a_sidecar_is_known_to_be(nodes, constrains, mib):
    nodes.site = Site(slurm=SlurmSite(config=SlurmConfig(constrains=constrains)))
    nodes.knowledge = knowing(1000, ANY_SERVER_TYPE, imported=True)
    nodes.policy, nodes.unknown = "default", nodes.submit(SBATCH.format("")).signature
    record = nodes.submit(SBATCH.format(""))
    assert (record.outcome.granted.reservation_mib, record.outcome.kept) == (8000, Kept.NO_SIDECAR)
    nodes.report("node1")
    assert nodes.granted(SBATCH.format("")) == (8, mib)


@pytest.mark.parametrize(
    ("report", "least_mib"),
    [
        (TypeReport("default"), 0),
        (TypeReport("default", no_lending="node1: it may not mount"), 8000),
        (TypeReport("default", no_credit="node1: it is no operator"), 8000),
    ],
)
def test_a_running_job_on_stock_slurm_is_lowered_only_where_it_is_protected(nodes, report, least_mib):
    site, rules = Site(slurm=SlurmSite(config=SlurmConfig())), MergedRules(Actions(), {}, {}, ())
    request, _ = recorded.restore(nodes.submit(SBATCH.format("-t 10")), site)
    own = decide(request, rules, site, DecisionInputs()).outcome
    inputs = DecisionInputs(nodes.knowledge, (report,))
    bounds = running.bounds_of(request, rules.actions, site, inputs, own, "default", both_ways=False)
    assert (bounds.least_mib, "node1" in bounds.least_reason) == (least_mib, bool(least_mib))


def test_doctor_names_the_nodes_and_their_reasons(nodes):
    nodes.report("node1")
    assert not list(check_reports(nodes.places))
    nodes.report("node2", no_lending="it may not mount")
    nodes.report("node3", no_credit="it is no operator" + "!" * 5000)
    lending, credit = (finding.text for finding in check_reports(nodes.places))
    assert lending == "no job is lowered on server type default, because of node2: it may not mount"
    assert credit.startswith("no job with a time limit is lowered on server type default, because of node3: it is no")

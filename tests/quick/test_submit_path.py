"""A submission is routed once, and again only if the scheduler's defaults change its request."""

import pytest

from esub.routing.router import Router
from jobcore.site.cluster import Cluster, DefaultMemory, KnownQueue, SlurmConfig
from jobcore.site.model import Site, SlurmSite
from support.deciding import decide

CONFIG = SlurmConfig(default_memory=(DefaultMemory("main", per_cpu=4000),), default_partition="main")
SITE = Site(
    slurm=SlurmSite(config=CONFIG),
    clusters=(
        Cluster("slurm", (KnownQueue("main", default=True),), slurm_config=CONFIG),
        Cluster("lsf", (KnownQueue("main", default=True, requirement="rusage[mem=4000]"),)),
    ),
)


@pytest.mark.parametrize(
    ("line", "routed_mib"),
    [
        ("sbatch --mem=8000 --wrap solve", [8000]),
        ("sbatch --wrap solve", [None, 4000]),
        ("bsub -R rusage[mem=8000] solve", [8000]),
        ("bsub solve", [None, 4000]),
    ],
)
def test_a_job_is_routed_again_only_with_the_default_memory(line, routed_mib, monkeypatch):
    seen, route = [], Router.route

    def note(router, request, *arguments):
        seen.append(request.resources.memory_mib)
        return route(router, request, *arguments)

    monkeypatch.setattr(Router, "route", note)
    decide(line, site=SITE)
    assert seen == routed_mib


@pytest.mark.parametrize("line", ["bsub -J {0} {0}", "sbatch -J {0} --wrap {0}"])
def test_a_request_that_was_read_before_gets_its_own_command_and_site(line):
    first, second = Site(default_queue="first"), Site(default_queue="second")
    jobs = [("solve", first), ("align", first), ("align", second)]
    records = [decide(line.format(program), site=site).decision for program, site in jobs]
    assert [(each.label, each.queue) for each in records] == [(name, site.default_queue) for name, site in jobs]


def test_a_request_that_was_read_before_gets_its_own_default_queue():
    queues = [decide("bsub solve", environment={"LSB_DEFAULTQUEUE": name}).decision.queue for name in "ab"]
    assert queues == ["a", "b"]

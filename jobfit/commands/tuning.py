"""The commands that run jobs to measure them, `jobfit tune` and `profile`, and the node that they run on."""

from __future__ import annotations

import contextlib
import os
import shlex
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Optional

from esub.scheduler import registry
from esub.scheduler.client import Host
from jobcache.shared_fs import keys
from jobcore.errors import InputError, JobfitError
from jobcore.site.model import Site
from jobcore.units import MIB, format_mib
from jobfit.client.service_client import service_transport
from jobfit.context import Context
from jobfit.local import runner
from jobfit.local.tuning import tune
from jobfit.local.tuning.backends import Ask, Backend, Cluster, Local
from jobfit.local.tuning.cost import Node
from jobfit.local.tuning.jobset import JobSet, read_jobs
from jobfit.local.tuning.profiling import as_text, plot, read_saved
from jobfit.local.tuning.session import Method
from jobfit.output import views
from jobstarter.control.attach import partition
from jobstarter.kernel import procfs

_MAX_RUNS = 10_000


def tune_jobs(context: Context, arguments: Namespace) -> int:
    """Run a set of jobs, and search for their R_opt with the first of them."""
    jobs = read_jobs(arguments.jobs)
    if arguments.strategy != "sweep" and (arguments.repeats or arguments.lowest):
        raise InputError("--repeats and --lowest belong to the sweep; add --strategy sweep")
    if arguments.stagger and arguments.on != "local":
        raise InputError("a scheduler decides itself when and where jobs start; leave out --stagger")
    home = Path(os.path.abspath(arguments.workdir or f"{arguments.jobs}.tune"))
    method = Method(
        *(arguments.strategy, arguments.scheme == "cap", arguments.repeats or 1),
        *(arguments.lowest, arguments.reservation, arguments.retune, arguments.stagger),
    )
    with tune.only_tune_of(home), open_backend(context, arguments, arguments.node) as backend:
        jobset = JobSet(jobs, home, arguments.on, restart=arguments.restart)
        try:
            summary = tune.run(jobset, backend, method)
        except (KeyboardInterrupt, JobfitError):
            views.warn("stopped. Jobs that have started will finish; run the same command again to carry on")
            raise
    if arguments.json:
        views.print_json(summary)
    else:
        print(tune.as_text(summary))
    return 1 if summary["failed"] else 0


def profile_command(context: Context, arguments: Namespace) -> int:
    """Run a command under several resident caps, and show how much each slows it."""
    _check_profile(arguments)
    profiles = [profile for path in arguments.compare or () for profile in read_saved(path)]
    if profiles:  # the same limits make the profiles comparable
        arguments.limits = arguments.limits or [point.limit_mib for point in profiles[0].points if point.limit_mib]
    for host in (arguments.node or [None]) if arguments.words else []:
        with open_backend(context, arguments, host) as backend:
            profiles.append(tune.profile(backend, arguments))
        arguments.limits = arguments.limits or [point.limit_mib for point in profiles[-1].points[1:]]
    if arguments.json:
        views.print_json({"profiles": [{**asdict(p), "swapping_starts_mib": p.swapping_starts_mib} for p in profiles]})
    else:
        print(as_text(profiles))
    if arguments.plot:
        plot(profiles, arguments.plot)
    return 0


def _check_profile(arguments: Namespace) -> None:
    if not arguments.words and not arguments.compare:
        raise InputError("profile takes a command, such as: jobfit profile -- ./solve input.dat")
    if arguments.repeats * (len(arguments.limits or tune.SHARES) + 1) > _MAX_RUNS:
        raise InputError(f"that is more than {_MAX_RUNS} runs; lower --repeats, or give fewer --limits")


@contextlib.contextmanager
def open_backend(context: Context, arguments: Namespace, host_name: Optional[str]) -> Iterator[Backend]:
    """Yield the backend that --on names. The local one has its own sidecar for as long as it is open."""
    if arguments.on != "local":
        try:
            options = shlex.split(arguments.submit_options or "")
        except ValueError as error:
            raise InputError(f"--submit-options: {error}; mend its quotes") from None
        client = registry.get(arguments.on).client(context.site, options)
        yield Cluster(
            context, client, *_size(context.site, arguments, client.host(host_name)), service_transport(context)
        )
        return
    if host_name or arguments.submit_options:
        raise InputError("--node and --submit-options are for a scheduler; add --on lsf or --on slurm")
    if not context.owns_state:
        raise JobfitError(f"{context.places.state} is another user's; add --state DIR, or use --on lsf or --on slurm")
    machine = procfs.meminfo()
    here = Host(os.uname().nodename, machine["MemAvailable"] // MIB, len(os.sched_getaffinity(0)))
    node, ask = _size(context.site, arguments, here)
    if node.memory_mib > machine["MemTotal"] // MIB:
        raise InputError(f"this machine has only {format_mib(machine['MemTotal'] // MIB)}; lower --node-memory")
    context.places.prepare()
    keys.shared_key(context.places)
    limit_mib = None if node.memory_mib == here.memory_mib else node.memory_mib
    try:
        with (
            partition(context.site, limit_mib) as cgroup,
            runner.own_sidecar(context, cgroup, reports=True) as socket,
        ):
            yield Local(context, node, ask, socket)
    finally:
        with contextlib.suppress(OSError, JobfitError):  # the runs wait in the spool, and the next command says why
            context.collect()


def _size(site: Site, arguments: Namespace, host: Host) -> tuple[Node, Ask]:
    """Return the node's size and a job's request: from the options, or else site.yaml, or else the node itself."""
    kind = site.server_type(site.server_type_of(host.name))
    memory_mib, slots = (
        arguments.node_memory or kind.memory_mib or host.memory_mib,
        arguments.slots or kind.slots or host.cpus,
    )
    if arguments.cpus > slots:
        raise InputError(f"a job of {arguments.cpus} CPUs does not fit {slots} slots; lower --cpus")
    if (arguments.memory or 0) > memory_mib:
        raise InputError(
            f"a job of {format_mib(arguments.memory)} does not fit {format_mib(memory_mib)}; lower --memory"
        )
    cores = max(host.cpus // arguments.cpus, 1)
    node = Node(host.name, kind.name, memory_mib, slots // arguments.cpus, cores, kind.price_per_hour, kind.swap_iops)
    return node, Ask(arguments.cpus, arguments.memory or memory_mib)

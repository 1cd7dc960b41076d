"""Finds the node for `tune` and `profile`, and opens its backend."""

from __future__ import annotations

import contextlib
import os
import shlex
from argparse import Namespace
from collections.abc import Iterator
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
from jobfit.local.tuning.backends import Ask, Backend, Cluster, Local
from jobfit.local.tuning.cost import Node
from jobstarter.control.partition import partition
from jobstarter.kernel import procfs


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

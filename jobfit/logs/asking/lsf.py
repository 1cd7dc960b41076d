"""Finds lsb.acct from LSF's own configuration, and asks lshosts."""

from __future__ import annotations

import collections
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Optional

from esub.lsf.cluster import ask_cluster
from jobcore.commands import output_of
from jobcore.cost import Node
from jobcore.errors import JobfitError
from jobcore.schedulers import lsf_configuration
from jobcore.site.model import Site
from jobfit.logs import node_lists
from jobfit.logs.asking.cluster import Cluster, Nodes, main_kind, short_name
from jobfit.logs.diagnosis import PAGE_CACHE
from jobfit.logs.formats.lsb_acct import read_lsb_acct
from jobfit.logs.log import Log
from jobfit.logs.past_job import PastJob
from jobfit.logs.tables.lines import open_lines

_ELSEWHERE = "run this on the management host as LSF's administrator, or give a copy of lsb.acct as a FILE"


def ask(site: Site, since: float, until: float) -> Cluster:
    """Return LSF's settings, its nodes and its logs for the period. Raises JobfitError, with the remedy."""
    site, conf = _configured(site)
    name, nodes = _cluster_name(), ask_nodes(site)
    if limits := ask_cluster():
        site = replace(site, clusters=(limits,))
    counts_cache = lsf_configuration.is_enabled(conf, "LSB_CGROUP_MEM_INCLUDE_CACHE")
    return Cluster(
        name=name,
        site=site,
        logs=[
            Log(file, site, format="lsb.acct", period=(since, until)) for file in _accounting_files(conf, name, since)
        ],
        node=nodes.usual,
        notes=[f"LSF has LSB_CGROUP_MEM_INCLUDE_CACHE=Y: {PAGE_CACHE}"] if counts_cache else [],
    )


def ask_nodes(site: Site) -> Nodes:
    """Ask lshosts for the sizes of the hosts. Raises JobfitError, with the remedy."""
    hosts = output_of(*node_lists.LSHOSTS.split())
    if not hosts:
        raise JobfitError("lshosts does not answer; try again once it works here")
    listed = node_lists.nodes_in(hosts, node_lists.LSHOSTS).nodes
    gpus = _gpus(output_of("lshosts", "-gpu", "-w", with_stderr=False) or "")
    sizes = {node.name: Node(node.cpus, round(node.memory_mib), gpus[short_name(node.name)]) for node in listed}
    return Nodes(main_kind(sizes.values()), sizes={short_name(name): size for name, size in sizes.items()})


def _gpus(listing: str) -> collections.Counter[str]:
    """Count each host's GPUs in what IBM's `lshosts -gpu` prints: a row for each, with the host's name in its first."""
    header, *rows = listing.splitlines() or [""]
    counts, host = collections.Counter[str](), ""
    for row in filter(str.strip, rows if "gpu_id" in header.lower() else ()):
        words = row.split()
        if not row[0].isspace():
            host = short_name(words.pop(0))
        counts[host] += bool(words) and words[0].isdecimal()
    return counts


def accounted_jobs(site: Site, since: float, uid: Optional[int]) -> Iterator[PastJob]:
    """Yield the jobs of one user, or of all, from the logs that reach into the period. Raises JobfitError.

    Records that are bad, or are of no job that ran, are passed over without a word.
    """
    site, conf = _configured(site)
    for file in _accounting_files(conf, _cluster_name(), since):
        with open_lines(file) as lines:
            yield from (entry for entry in read_lsb_acct(lines, site, uid) if isinstance(entry, PastJob))


def _configured(site: Site) -> tuple[Site, Mapping[str, str]]:
    """Return the site with LSF's own settings in it, and the contents of lsf.conf."""
    path = lsf_configuration.conf_path()
    if not (shutil.which("lshosts") and path.is_file()):
        raise JobfitError(f"LSF's commands or {path} are missing. {lsf_configuration.NO_PROFILE}")
    try:
        conf, config = lsf_configuration.read_conf(), lsf_configuration.read_config()
    except OSError as error:
        raise JobfitError(f"LSF's settings cannot be read: {error}; {_ELSEWHERE}") from None
    return lsf_configuration.with_config(site, config), {"LSB_SHAREDIR": str(path.parent), **conf}


def _cluster_name() -> str:
    named = re.search(r"cluster name is (\S+)", output_of("lsid") or "")
    return named[1] if named else ""


def _accounting_files(conf: Mapping[str, str], cluster: str, since: float) -> list[Path]:
    """Return lsb.acct and its archives, as far as they were written to in the period."""
    shared = Path(conf["LSB_SHAREDIR"])
    # Volclava has no directory for the cluster.
    directory = shared / "logdir" if os.path.isdir(shared / "logdir") else shared / cluster / "logdir"
    names = os.listdir(directory) if os.access(directory, os.R_OK) else []
    found = [directory / name for name in sorted(names) if re.fullmatch(r"lsb\.acct(\.\d+)?(\.gz)?", name)]
    if not found:
        raise JobfitError(f"{directory} shows no lsb.acct; {_ELSEWHERE}")
    recent = [file for file in found if file.stat().st_size and file.stat().st_mtime >= since]
    if closed := next((file for file in recent if not os.access(file, os.R_OK)), None):
        raise JobfitError(f"{closed} cannot be read; {_ELSEWHERE}")
    return recent

"""Asks the running Slurm for its settings and its limits, so that site.yaml need not say."""

from __future__ import annotations

import math
import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Optional

from esub.scheduler.queue import NO_FOLLOWING
from esub.slurm import accounts
from esub.slurm.memory_limits import ADVISED_PCT, allowance_pct
from esub.slurm.partitions import parse_partitions, parse_rows
from jobcore.findings import Finding, note
from jobcore.schedulers import slurm_commands
from jobcore.schedulers.traits import SLURM
from jobcore.site.bounds import Unread
from jobcore.site.cluster import Cluster, DefaultMemory, SlurmConfig
from jobcore.site.model import Site

_FEDERATED = Unread(
    "this cluster is in a federation, whose other clusters may have no sidecar to keep a job's limit",
    "jobfit can only measure there",
)
NO_TASK_PROLOG = "Slurm has no TaskProlog, from which a job's limits are raised"
_LAST_WITH_SUMMED_SWAP, _FIRST_TO_LOWER_RUNNING_JOBS = (23, 2), (26, 5)


def parse_settings(shown: str) -> dict[str, str]:
    """Parse `scontrol show config`. A list, such as `Epilog[0]` and `Epilog[1]`, becomes one value of several lines."""
    settings: dict[str, str] = {}
    for name, value in re.findall(r"^(\w+)(?:\[\d+\])?[ \t]+=[ \t]*(.*)", shown, re.M):
        value = "" if value.strip() == "(null)" else value.strip()
        settings[name] = f"{settings[name]}\n{value}" if name in settings else value
    return settings


def parse_config(shown: str, partitions: str = "") -> SlurmConfig:
    """Parse the output of `scontrol show config` and of `scontrol --oneliner show partitions`."""
    settings = parse_settings(shown)
    uses_cgroups = "cgroup" in settings.get("TaskPlugin", "cgroup")
    ram, swap = (uses_cgroups and settings.get(f"Constrain{kind}Space") == "yes" for kind in ("RAM", "Swap"))
    ram_pct, swap_pct = _number(settings.get("AllowedRAMSpace")) or 100, _number(settings.get("AllowedSwapSpace")) or 0
    rows = parse_rows(partitions, "PartitionName")
    return SlurmConfig(
        constrains=ram or swap,
        # With only ConstrainSwapSpace, Slurm makes the sum of the two the limit on memory.
        limit_pct=ram_pct if ram else 100 + swap_pct,
        swap_pct=(swap_pct if ram else 0) if swap else None,
        swap_includes_limit=_version(settings) <= _LAST_WITH_SUMMED_SWAP,
        forbids_lowering=_forbidding_setting(settings, constrains=ram or swap),
        kill_wait_s=_number(settings.get("KillWait")),
        default_memory=tuple(_default_memory(row, settings) for row in rows),
        default_partition=next((row["PartitionName"] for row in rows if row.get("Default") == "YES"), None),
        appends=settings.get("JobFileAppend", "0").lower() not in ("0", "no"),
        nodes_may_constrain=uses_cgroups,
    )


def _version(settings: Mapping[str, str]) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", settings.get("SLURM_VERSION", ""))[:2]))


def following_obstacle(site: Site, shown: str) -> Optional[Finding]:
    """Return why no running job can safely be lowered, or None if one can. `shown` is `scontrol show config`."""
    settings, config, cannot = parse_settings(shown), parse_config(shown), "running jobs cannot be followed"
    if _version(settings) < _FIRST_TO_LOWER_RUNNING_JOBS:
        text = f"{cannot}: Slurm {settings.get('SLURM_VERSION', '')} cannot change their memory, which takes 26.05"
        return note(text, NO_FOLLOWING)
    if "contain" not in settings.get("PrologFlags", "").lower():
        return note(
            f"{cannot}: Slurm changes only a job that has an extern step", "Add PrologFlags=Contain to slurm.conf"
        )
    if config.forbids_lowering:
        return note(f"{cannot}: {config.forbids_lowering}", "Change that in slurm.conf")
    if config.constrains and config.limit_pct <= allowance_pct(site, config):
        return note(
            f"{cannot}: with AllowedRAMSpace={config.limit_pct}, a change would cut a job's limit before any hook runs",
            f"Once every node runs the sidecar, set AllowedRAMSpace={ADVISED_PCT} in cgroup.conf",
        )
    return None


def _number(text: Optional[str]) -> Optional[int]:
    found = re.match(r"\d{1,12}(\.\d+)?", text or "", re.A)
    return math.ceil(float(found[0])) if found else None


def _forbidding_setting(settings: Mapping[str, str], *, constrains: bool) -> Optional[str]:
    if "overmemorykill" in settings.get("JobAcctGatherParams", "").lower():
        return "JobAcctGatherParams=OverMemoryKill kills a job that passes its reservation"
    if _number(settings.get("VSizeFactor")):
        return "VSizeFactor limits a job's address space by its reservation"
    if constrains and settings.get("TaskProlog") == "":
        return NO_TASK_PROLOG
    return None


def _default_memory(partition: Mapping[str, str], settings: Mapping[str, str]) -> DefaultMemory:
    """Return the partition's own default memory, or else the cluster's."""
    stated = (source for source in (partition, settings) if any(map(_number, _memory_settings(source))))
    per_cpu, per_host = map(_number, _memory_settings(next(stated, {})))
    for_gpus = re.search(r"DefMemPerGPU=(\d+)", f"{partition.get('JobDefaults')} {settings.get('JobDefaults')}")
    return DefaultMemory(partition["PartitionName"], per_cpu, per_host, int(for_gpus[1]) if for_gpus else None)


def _memory_settings(source: Mapping[str, str]) -> tuple[Optional[str], Optional[str]]:
    return source.get("DefMemPerCPU"), source.get("DefMemPerNode")


def ask_cluster(site: Site) -> Optional[Cluster]:
    """Ask Slurm for its settings and for every limit on one job. None on a machine with no scontrol."""
    if not slurm_commands.find(site, "scontrol"):
        return None
    cluster = Cluster(SLURM.name, is_private=True)
    shown = slurm_commands.query(site, "scontrol", "show", "config")
    if not shown:
        return replace(cluster, unread=Unread("slurmctld does not answer", "Run: scontrol ping"))
    settings = parse_settings(shown)
    partitions = slurm_commands.query(site, "scontrol", "--all", "--oneliner", "show", "partitions")
    config = parse_config(shown, partitions or "")
    cluster = replace(cluster, slurm_config=config, sizes_jobs_here=_is_controller(settings))
    if not partitions:
        return replace(cluster, unread=_hidden("partitions", settings, "scontrol show partitions"))
    nodes = slurm_commands.query(site, "scontrol", "--all", "--oneliner", "show", "nodes")
    cluster = replace(cluster, queues=parse_partitions(settings, partitions, nodes or ""))
    if not nodes:
        return replace(cluster, unread=_hidden("nodes", settings, "scontrol show nodes"))
    if "slurmdbd" not in settings.get("AccountingStorageType", ""):
        return cluster
    return _with_accounting(cluster, site, settings)


def _is_controller(settings: Mapping[str, str]) -> bool:
    """Return whether this machine is one of the SlurmctldHosts, or may be."""
    names = {re.split(r"[.(]", host)[0] for host in settings.get("SlurmctldHost", "").split()}
    return not names or not names.isdisjoint({"localhost", socket.gethostname().partition(".")[0]})


def _with_accounting(cluster: Cluster, site: Site, settings: Mapping[str, str]) -> Cluster:
    """Return the cluster with what only a Slurm that has slurmdbd can have: a federation, QOSs and associations."""
    federation = slurm_commands.query(site, "scontrol", "show", "federation")
    if federation is None:
        return replace(cluster, unread=_hidden("federation", settings, "scontrol show federation"))
    if federation.startswith("Federation:"):
        return replace(cluster, unread=_FEDERATED)
    if not enforces_limits(settings):
        return cluster
    version = _version(settings)
    qos = _sacctmgr(site, "qos", columns=accounts.qos_columns(version))
    where = f"cluster={settings.get('ClusterName', '')}"
    associations = qos and _sacctmgr(site, "assoc", where, columns=accounts.ASSOCIATION_COLUMNS)
    if not qos or associations is None:
        remedy = "Check that slurmdbd runs, and that the account of the submit service can run: sacctmgr show qos"
        return replace(cluster, unread=Unread("sacctmgr does not tell the limits of QOSs and associations", remedy))
    told = accounts.parse_accounts(version, qos, associations)
    if not any(each.account == "root" and not each.user for each in told.associations):
        return replace(cluster, unread=_hidden("users", settings, "sacctmgr show assoc"))
    return replace(cluster, accounts=told)


def enforces_limits(settings: Mapping[str, str]) -> bool:
    """Return whether the limits of QOSs and associations are in force."""
    return bool(re.search(r"\b(limits|safe|all)\b", settings.get("AccountingStorageEnforce", "")))


def _hidden(what: str, settings: Mapping[str, str], command: str) -> Unread:
    if what in settings.get("PrivateData", ""):
        remedy = (
            "Make the account of the submit service an operator: sacctmgr modify user jobfit set adminlevel=operator"
        )
        return Unread(f"PrivateData={what} hides Slurm's limits from jobfit", remedy)
    return Unread(f"Slurm does not tell its {what}", f"As the account of the submit service, try: {command}")


def _sacctmgr(site: Site, *what: str, columns: Sequence[str]) -> Optional[str]:
    options = ("--noheader", "--parsable2")
    return slurm_commands.query(site, "sacctmgr", *options, "show", *what, f"format={','.join(columns)}")


def ask_qos_names(site: Site) -> Optional[tuple[str, ...]]:
    """Ask for the names of the QOSs. None where there is no Slurm, or no accounting."""
    shown = _sacctmgr(site, "qos", columns=["name"])
    return tuple(shown.split()) if shown else None

"""Asks the running Slurm for its settings, and for the limits that partitions, QOSs and associations put on a job."""

from __future__ import annotations

import functools
import math
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Optional

from esub.scheduler.queue import NO_FOLLOWING
from jobcore.findings import Finding, note
from jobcore.schedulers import slurm_commands, slurm_time_min
from jobcore.schedulers.slurm_gres import gpus_in
from jobcore.schedulers.traits import SLURM
from jobcore.site.accounts import Accounts, Association, Limit, Qos
from jobcore.site.bounds import BILLING, Billing, Bound, HostKind, Per, Unread
from jobcore.site.cluster import Cluster, DefaultMemory, KnownQueue, SlurmConfig
from jobcore.site.model import Site
from jobcore.units import MIB, clock_seconds, unit_bytes

_FEDERATED = Unread(
    "this cluster is in a federation, whose other clusters may have no sidecar to keep a job's limit",
    "jobfit can only measure there",
)
NO_TASK_PROLOG = "Slurm has no TaskProlog, from which the sidecar learns of a job"
_LAST_WITH_SUMMED_SWAP, _FIRST_TO_LOWER_RUNNING_JOBS = (23, 2), (26, 5)

Row = Mapping[str, str]
_WEIGHT = re.compile(r"([^=,]+)=(\d+\.?\d*|\.\d+)([KMGTP]?)", re.I)

# A limit on a user, an account or a group is also one on each job: a job above it can never start.
_SHARED_SETTINGS = {
    "MaxTRESPerJob": Per.JOB,
    "MaxTRESPerNode": Per.HOST,
    "MaxTRESMinsPerJob": Per.MINUTES,
    "GrpTRES": Per.JOB,
    "GrpTRESMins": Per.MINUTES,
    "GrpTRESRunMins": Per.MINUTES,
}
_QOS_SETTINGS = {**_SHARED_SETTINGS, "MinTRESPerJob": Per.JOB, "MaxTRESPerUser": Per.JOB, "MaxTRESPerAccount": Per.JOB}
_NEWER_QOS_SETTINGS = {"MaxTRESRunMinsPerUser": Per.MINUTES, "MaxTRESRunMinsPerAccount": Per.MINUTES}
_FIRST_WITH_NEWER_SETTINGS = (24, 5)
_PER = {**_QOS_SETTINGS, **_NEWER_QOS_SETTINGS}
_TIME_SETTINGS = ("MaxWall", "GrpWall")
_TRES_FIELDS = {"cpu": "cpus", "mem": "reservation_mib", "billing": BILLING}
_AMOUNT = re.compile(r"(?:^|,)(cpu|mem|billing)=(\d+(?:\.\d+)?)([KMGTP]?)(?=,|$)")

_MEMBERSHIP_COLUMNS = ("Account", "User", "Partition", "ParentName", "QOS", "DefaultQOS")
ASSOCIATION_COLUMNS = (*_MEMBERSHIP_COLUMNS, *_SHARED_SETTINGS, *_TIME_SETTINGS)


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
        forbids_lowering=_forbidding_setting(settings),
        kill_wait_s=_number(settings.get("KillWait")),
        default_memory=tuple(_default_memory(row, settings) for row in rows),
        default_partition=next((row["PartitionName"] for row in rows if row.get("Default") == "YES"), None),
        appends=settings.get("JobFileAppend", "0").lower() not in ("0", "no"),
    )


def _version(settings: Row) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", settings.get("SLURM_VERSION", ""))[:2]))


def following_obstacle(shown: str) -> Optional[Finding]:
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
    return None


def _number(text: Optional[str]) -> Optional[int]:
    found = re.match(r"\d{1,12}(\.\d+)?", text or "", re.A)
    return math.ceil(float(found[0])) if found else None


def _forbidding_setting(settings: Row) -> Optional[str]:
    if "overmemorykill" in settings.get("JobAcctGatherParams", "").lower():
        return "JobAcctGatherParams=OverMemoryKill kills a job that passes its reservation"
    if _number(settings.get("VSizeFactor")):
        return "VSizeFactor limits a job's address space by its reservation"
    if settings.get("TaskProlog") == "":
        return NO_TASK_PROLOG
    return None


def _default_memory(partition: Row, settings: Row) -> DefaultMemory:
    """Return the partition's own default memory, or else the cluster's."""
    stated = (source for source in (partition, settings) if any(map(_number, _memory_settings(source))))
    per_cpu, per_host = map(_number, _memory_settings(next(stated, {})))
    for_gpus = re.search(r"DefMemPerGPU=(\d+)", f"{partition.get('JobDefaults')} {settings.get('JobDefaults')}")
    return DefaultMemory(partition["PartitionName"], per_cpu, per_host, int(for_gpus[1]) if for_gpus else None)


def _memory_settings(source: Row) -> tuple[Optional[str], Optional[str]]:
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
    cluster = replace(cluster, no_time_estimate=_why_no_time_estimate(site, shown, settings))
    if not partitions:
        return replace(cluster, unread=_hidden("partitions", settings, "scontrol show partitions"))
    nodes = slurm_commands.query(site, "scontrol", "--all", "--oneliner", "show", "nodes")
    cluster = replace(cluster, queues=parse_partitions(settings, partitions, nodes or ""))
    if not nodes:
        return replace(cluster, unread=_hidden("nodes", settings, "scontrol show nodes"))
    if "slurmdbd" not in settings.get("AccountingStorageType", ""):
        return cluster
    return _with_accounting(cluster, site, settings)


def _why_no_time_estimate(site: Site, shown: str, settings: Row) -> Optional[str]:
    if "reservations" in settings.get("PrivateData", ""):
        return "PrivateData=reservations may hide one that the job could run into"
    return slurm_time_min.why_not_soft(site, shown)


def _is_controller(settings: Row) -> bool:
    """Return whether this machine is one of the SlurmctldHosts, or may be."""
    names = {re.split(r"[.(]", host)[0] for host in settings.get("SlurmctldHost", "").split()}
    return not names or not names.isdisjoint({"localhost", socket.gethostname().partition(".")[0]})


def _with_accounting(cluster: Cluster, site: Site, settings: Row) -> Cluster:
    """Return the cluster with what only a Slurm that has slurmdbd can have: a federation, QOSs and associations."""
    federation = slurm_commands.query(site, "scontrol", "show", "federation")
    if federation is None:
        return replace(cluster, unread=_hidden("federation", settings, "scontrol show federation"))
    if federation.startswith("Federation:"):
        return replace(cluster, unread=_FEDERATED)
    if not enforces_limits(settings):
        return cluster
    version = _version(settings)
    qos = _sacctmgr(site, "qos", columns=qos_columns(version))
    where = f"cluster={settings.get('ClusterName', '')}"
    associations = qos and _sacctmgr(site, "assoc", where, columns=ASSOCIATION_COLUMNS)
    if not qos or associations is None:
        remedy = "Check that slurmdbd runs, and that the account of the submit service can run: sacctmgr show qos"
        return replace(cluster, unread=Unread("sacctmgr does not tell the limits of QOSs and associations", remedy))
    told = parse_accounts(version, qos, associations)
    if not any(each.account == "root" and not each.user for each in told.associations):
        return replace(cluster, unread=_hidden("users", settings, "sacctmgr show assoc"))
    is_safe = bool(re.search(r"\b(safe|all)\b", settings.get("AccountingStorageEnforce", "")))
    return replace(cluster, accounts=replace(told, is_safe=is_safe))


def enforces_limits(settings: Row) -> bool:
    """Return whether the limits of QOSs and associations are in force."""
    return bool(re.search(r"\b(limits|safe|all)\b", settings.get("AccountingStorageEnforce", "")))


def _hidden(what: str, settings: Row, command: str) -> Unread:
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


def parse_rows(shown: str, first_key: str) -> list[dict[str, str]]:
    """Parse `scontrol --oneliner show`. Free text such as a node's Reason cannot replace an earlier key."""
    rows = (dict(word.partition("=")[::2] for word in reversed(line.split())) for line in shown.splitlines())
    return [row for row in rows if first_key in row]


def parse_partitions(settings: Row, partitions: str, nodes: str) -> tuple[KnownQueue, ...]:
    """Parse `scontrol --oneliner show` of partitions and of nodes. `settings` are those of `show config`."""
    members: dict[str, list[Row]] = {}
    for node in parse_rows(nodes, "NodeName"):
        for name in node.get("Partitions", "").split(","):
            members.setdefault(name, []).append(node)
    rows = parse_rows(partitions, "PartitionName")
    return tuple(_partition(row, members.get(row["PartitionName"], []), settings) for row in rows)


def _partition(row: Row, nodes: list[Row], settings: Row) -> KnownQueue:
    qos = row.get("QoS", "N/A")
    return KnownQueue(
        name=row["PartitionName"],
        default=row.get("Default") == "YES",
        bounds=tuple(_bounds(row, settings)),
        hosts=tuple(dict.fromkeys(_host(node, row, settings) for node in nodes)),
        default_walltime_s=_seconds(row.get("DefaultTime")),
        qos=None if qos == "N/A" else qos,
        billing=_billing(row.get("TRESBillingWeights", ""), settings),
    )


def _bounds(row: Row, settings: Row) -> Iterator[Bound]:
    whose = f"partition {row['PartitionName']}"
    if seconds := _seconds(row.get("MaxTime")):
        yield Bound(f"MaxTime of {whose}", "walltime_s", most=seconds)
    # Slurm keeps both memory settings in one field, so either of a partition's replaces either of the cluster's.
    for source, owner in ((row, whose), (settings, "the cluster")):
        for key, per in (("MaxMemPerCPU", Per.CPU), ("MaxMemPerNode", Per.HOST)):
            if mib := _count(source.get(key)):
                yield Bound(f"{key} of {owner}", "reservation_mib", per, most=mib)
                return


def _host(node: Row, partition: Row, settings: Row) -> HostKind:
    memory_mib = (_count(node.get("RealMemory")) or 0) - (_count(node.get("MemSpecLimit")) or 0)
    cpus = [_count(node.get("CPUEfctv")) or _count(node.get("CPUTot")), _count(partition.get("MaxCPUsPerNode"))]
    if per_socket := _count(partition.get("MaxCPUsPerSocket")):
        cpus.append(per_socket * (_count(node.get("Sockets")) or 1))
    features = node.get("AvailableFeatures", "(null)")
    host = HostKind(
        memory_mib=memory_mib if memory_mib > 1 else None,  # 1 stands for no RealMemory
        cpus=min(filter(None, cpus), default=None),
        features=() if features == "(null)" else tuple(sorted(features.split(","))),
        has_gpus="gpu" in node.get("Gres", ""),
        gpus=gpus_in(node.get("Gres", "")),
    )
    cores = (_count(node.get("Sockets")) or 1) * (_count(node.get("CoresPerSocket")) or 1)
    counts_threads = (_count(node.get("CPUTot")) or 0) > cores
    if counts_threads and "cr_cpu" not in settings.get("SelectTypeParameters", "").lower():
        return replace(host, threads_per_core=_count(node.get("ThreadsPerCore")) or 1)
    return host


def _billing(text: str, settings: Row) -> Billing:
    weights = {}
    for name, value, unit in _WEIGHT.findall(text):
        weights[name.lower()] = float(value) * MIB / unit_bytes(unit) if unit else float(value)
    if not weights:
        return Billing()

    def starting(prefix: str) -> tuple[tuple[str, float], ...]:
        return tuple((name.removeprefix(prefix), each) for name, each in weights.items() if name.startswith(prefix))

    return Billing(
        cpu=weights.get("cpu", 0.0),
        mib=weights.get("mem", 0.0),
        host=weights.get("node", 0.0),
        gpu=weights.get("gres/gpu", 0.0),
        gpu_types=starting("gres/gpu:"),
        licences=starting("license/"),
        takes_largest="MAX_TRES" in settings.get("PriorityFlags", "").upper(),
    )


def _count(text: Optional[str]) -> Optional[int]:
    """Return the number, or None for 0 and for a word such as UNLIMITED."""
    return int(text) if text and text.isdecimal() and int(text) else None


def _seconds(text: Optional[str]) -> Optional[int]:
    return round(clock_seconds(text or "") or 0) or None


def qos_columns(version: tuple[int, ...]) -> tuple[str, ...]:
    """Return the columns to ask of `sacctmgr show qos` on this version of Slurm."""
    newer = _NEWER_QOS_SETTINGS if version >= _FIRST_WITH_NEWER_SETTINGS else {}
    return ("Name", "Flags", "LimitFactor", *_QOS_SETTINGS, *newer, *_TIME_SETTINGS)


def parse_accounts(version: tuple[int, ...], qos: str, associations: str) -> Accounts:
    """Parse `sacctmgr --noheader --parsable2 show` of qos and of assoc, in the columns that this module names."""
    return Accounts(
        tuple(map(_qos, _sacctmgr_rows(qos, qos_columns(version)))),
        tuple(map(_association, _sacctmgr_rows(associations, ASSOCIATION_COLUMNS))),
    )


def _sacctmgr_rows(shown: str, columns: tuple[str, ...]) -> Iterator[dict[str, str]]:
    for line in shown.splitlines():
        cells = line.split("|")
        if len(cells) == len(columns):
            yield dict(zip(columns, cells))


def _qos(row: Row) -> Qos:
    name, flags = row["Name"].lower(), row["Flags"].lower().split(",")
    factor = re.fullmatch(r"\d+(\.\d+)?", row["LimitFactor"])
    return Qos(
        name,
        _limits_in(row, f"QOS {name}"),
        overrides_partition="overpartqos" in flags,
        is_relative="relative" in flags,
        limit_factor=float(factor[0]) if factor else None,
    )


def _association(row: Row) -> Association:
    only_qos = "" if "," in row["QOS"] else row["QOS"]
    account = row["Account"].lower()
    return Association(
        account=account,
        user=row["User"].lower(),
        partition=row["Partition"].lower(),
        parent=row["ParentName"].lower(),
        default_qos=row["DefaultQOS"] or only_qos,
        limits=_limits_in(row, "its association" if row["User"] else f"account {account}"),
    )


def _limits_in(row: Row, whose: str) -> tuple[Limit, ...]:
    cells = tuple((setting, text) for setting, text in row.items() if text and setting in (*_PER, *_TIME_SETTINGS))
    return _limits_of(cells, whose)


@functools.lru_cache(maxsize=1024)
def _limits_of(cells: tuple[tuple[str, str], ...], whose: str) -> tuple[Limit, ...]:
    """Parse the limits in a row's cells. This is cached, since thousands of users inherit the same limits."""
    limits = []
    for setting, text in cells:
        name = f"{setting} of {whose}"
        if setting in _TIME_SETTINGS:
            if (seconds := clock_seconds(text)) is not None:
                limits.append(Limit(setting, Bound(name, "walltime_s", most=round(seconds))))
            continue
        if setting == "MaxTRESMinsPerJob":  # of any kind, also GPUs and nodes: `acct_policy_job_time_out`
            limits.append(Limit(setting, Bound(name, "walltime_s", cuts_short=True)))
        for kind, value, unit in _AMOUNT.findall(text):
            amount = _amount(kind, float(value), unit)
            least, most = (amount, None) if setting.startswith("Min") else (None, amount)
            limits.append(Limit(setting, Bound(name, _TRES_FIELDS[kind], _PER[setting], least, most)))
    return tuple(limits)


def _amount(kind: str, value: float, unit: str) -> int:
    """Return MiB for memory, and a plain count for anything else."""
    if not unit:
        return round(value)
    return round(value * unit_bytes(unit) / (MIB if kind == "mem" else 1))

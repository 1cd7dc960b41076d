"""Parses Slurm's partitions and nodes, with the limits that they put on one job."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Optional

from jobcore.site.bounds import Billing, Bound, HostKind, Per
from jobcore.site.cluster import KnownQueue
from jobcore.units import MIB, clock_seconds, unit_bytes

Row = Mapping[str, str]
_WEIGHT = re.compile(r"([^=,]+)=(\d+\.?\d*|\.\d+)([KMGTP]?)", re.I)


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

"""Reads site.yaml."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Optional

from jobcache import units
from jobcache.errors import InputError
from jobcache.site import Directories, LsfSite, NodeSite, Queue, ServerType, Site, SlurmSite, StewardSite, strict_yaml
from jobcache.site.hostlist import expand_hosts
from jobcache.site.strict_yaml import Node, Section

_SHORTEST_RETENTION_S = 2 * 86400


def load_site(path: Optional[Path]) -> Site:
    """Read and check site.yaml, or return the defaults if there is no path. Raises InputError."""
    if path is None:
        return Site()
    top = strict_yaml.load(path).section(
        "lsf",
        "slurm",
        "node",
        "directories",
        "server_types",
        "queues",
        "default_queue",
        "deadlines",
        "steward",
        "retention",
        "submit_workers",
    )
    directories = top.section("directories", "state", "shared", "run")
    deadlines = top.section("deadlines", "submit", "start")
    return Site(
        lsf=_lsf(top.section("lsf", "unit", "reserve_per", "limit_per", "parses_scripts", "job_description")),
        slurm=_slurm(top.section("slurm", "user", "constrain_ram", "directory", "allowance")),
        node=_node(top.section("node", "cgroup", "ceilings", "guard", "system_cpus")),
        directories=Directories(**{key: _absolute(node) for key, node in directories.nodes.items()}),
        server_types=tuple(_server_type(*entry) for entry in top.entries("server_types").items()),
        queues=tuple(_queue(*entry) for entry in top.entries("queues").items()),
        default_queue=top.optional("default_queue", Node.text),
        submit_deadline_s=deadlines.get("submit", _deadline, Site.submit_deadline_s),
        start_deadline_s=deadlines.get("start", _deadline, Site.start_deadline_s),
        steward=_steward(top.section("steward", "interval", "updates_per_minute")),
        retention_s=top.optional("retention", _retention),
        submit_workers=top.optional("submit_workers", _workers),
    )


def _workers(node: Node) -> int:
    if not 1 <= node.count() <= 64:
        raise node.error("write a number of processes from 1 to 64, or leave it out")
    return node.count()


def _retention(node: Node) -> int:
    if node.seconds() < _SHORTEST_RETENTION_S:
        raise node.error("runs would go before they are learned from; write 2d or more, or leave it out to keep all")
    return node.seconds()


def _steward(section: Section) -> StewardSite:
    return StewardSite(
        section.get("interval", Node.seconds, StewardSite.interval_s),
        section.get("updates_per_minute", Node.count, StewardSite.updates_per_minute),
    )


def _lsf(section: Section) -> LsfSite:
    return LsfSite(
        unit=section.choice("unit", "MB", "KB", "GB", "TB"),
        reserve_per=section.choice("reserve_per", "job", "task", "host"),
        limit_per=section.choice("limit_per", "job", "task", "host"),
        parses_scripts=section.optional("parses_scripts", Node.boolean),
        job_description=section.get("job_description", Node.boolean, True),
    )


def _slurm(section: Section) -> SlurmSite:
    constrain_ram = section.optional("constrain_ram", Node.boolean)
    return SlurmSite(
        user=section.get("user", Node.text, SlurmSite.user),
        constrain_ram=bool(constrain_ram),
        ceilings_asked=constrain_ram is False,
        directory=section.optional("directory", _absolute),
        allowance_pct=section.optional("allowance", _allowance),
    )


def _allowance(node: Node) -> int:
    percent = re.fullmatch(r"([1-9]\d{2,4}) ?%", node.text(), re.A)
    if percent is None:
        raise node.error(f'"{node.text()}" is not a share of the request; write 100% or more, in whole percent')
    return int(percent[1])


def _node(section: Section) -> NodeSite:
    return NodeSite(
        cgroup=section.get("cgroup", _cgroup, NodeSite.cgroup),
        ceilings=section.get("ceilings", Node.boolean, True),
        guard=section.get("guard", Node.boolean, True),
        system_cpus=section.get("system_cpus", _cpus, ()),
        ceilings_asked=section.get("ceilings", Node.boolean, False),
    )


def _cgroup(node: Node) -> str:
    path = node.text()
    if not path.startswith("/"):
        try:
            return node.choice("auto", "off")
        except InputError:
            raise node.error(f'"{path}" is not allowed here; write auto, off, or a path such as /jobfit') from None
    if ".." in path.split("/") or path.startswith("/sys/") or not path.strip("/"):
        raise node.error("give a cgroup below the root, as /proc/self/cgroup would show it, such as /jobfit")
    return path.rstrip("/")


def _cpus(node: Node) -> tuple[int, ...]:
    try:
        return tuple(sorted(units.parse_cpu_list(",".join(node.texts()))))
    except ValueError as error:
        raise node.error(str(error)) from None


def _absolute(node: Node) -> str:
    if not node.text().startswith("/"):
        raise node.error(f'"{node.text()}" is relative, and hooks run in the user\'s directory; start it with /')
    return node.text()


def _deadline(node: Node) -> float:
    seconds = node.parse(units.parse_seconds)
    if not 0.05 <= seconds <= 120:
        raise node.error("a deadline must lie between 50ms and 120s")
    return seconds


def _server_type(name: str, node: Node) -> ServerType:
    section = node.section("hosts", "queues", "features", "memory", "slots", "price_per_hour", "swap_iops")
    try:
        hosts = tuple(host for text in section.texts("hosts") for host in expand_hosts(text))
    except ValueError as error:
        raise section.nodes["hosts"].error(str(error)) from None
    return ServerType(
        name,
        hosts,
        section.texts("queues"),
        section.texts("features"),
        memory_mib=section.optional("memory", Node.mib),
        slots=section.optional("slots", Node.count),
        price_per_hour=section.optional("price_per_hour", _price),
        swap_iops=section.optional("swap_iops", Node.count),
    )


def _price(node: Node) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d{1,9})?", node.text(), re.A):
        raise node.error(f'"{node.text()}" is not a price; write it like 5.44, with no currency and no comma')
    return float(node.text())


def _queue(name: str, node: Node) -> Queue:
    section = node.section("min_reservation", "max_reservation")
    low, high = section.optional("min_reservation", Node.mib), section.optional("max_reservation", Node.mib)
    if low and high and low > high:
        raise node.error("min_reservation is above max_reservation; swap them")
    return Queue(name, low, high)

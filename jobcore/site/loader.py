"""Reads site.yaml."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Optional

from jobcore import units
from jobcore.errors import InputError
from jobcore.site import strict_yaml
from jobcore.site.hostlist import MAX_HOSTS, MAX_NODES, expand_hosts, most_hosts
from jobcore.site.model import Directories, LsfSite, MailSite, NodeSite, Queue, ServerType, Site, SlurmSite, StewardSite
from jobcore.site.shapes import (
    BOOLEAN,
    COUNT,
    DURATION,
    SHARE,
    SIZE,
    TEXT,
    TEXTS,
    Key,
    Shape,
    choice,
    either,
    mapping,
    named,
    record,
    text_like,
    then,
    words,
)
from jobcore.site.strict_yaml import Node

_SHORTEST_RETENTION_S = 2 * 86400
_CURRENCY = r"[^\s\d]{1,12}"
_HOST = r"[\w-]{1,63}(?:\.[\w-]{1,63}){0,8}"
_SENDER = rf"[\w.+-]{{1,64}}@{_HOST}|[^<>@,;:]{{1,100}}<[\w.+-]{{1,64}}@{_HOST}>"
_GROUP = r"[^\x00-\x1f:,]{1,256}"


def load_site(path: Optional[Path]) -> Site:
    """Read and check site.yaml, or return the defaults if there is no path. Raises InputError."""
    if path is None:
        return Site()
    root = strict_yaml.load(path)
    _check_hosts(root)
    return SITE.read(root)


def _check_hosts(root: Node) -> None:
    """Refuse too many hosts before any range is expanded."""
    count = 0
    for kind in root.entries().get("server_types", replace(root, value=None)).entries().values():
        if listed := kind.entries().get("hosts"):
            count += sum(min(most_hosts(text), MAX_HOSTS) for text in listed.texts())  # a longer one is refused later
            if count > MAX_NODES:
                raise listed.error(f"at most {MAX_NODES:,} hosts can be listed in all; use a pattern such as node*")


def _workers(node: Node) -> int:
    if not 1 <= node.count() <= 64:
        raise node.error("write a number of processes from 1 to 64, or leave it out")
    return node.count()


def _retention(node: Node) -> int:
    if node.seconds() < _SHORTEST_RETENTION_S:
        raise node.error("runs would go before they are learned from; write 2d or more, or leave it out to keep all")
    return node.seconds()


def _slurm(**fields: Any) -> SlurmSite:
    return SlurmSite(**fields, ceilings_asked=fields.get("constrain_ram") is False)


def _allowance(node: Node) -> int:
    percent = re.fullmatch(r"([1-9]\d{2,4}) ?%", node.text(), re.A)
    if percent is None:
        raise node.error(f'"{node.text()}" is not a share of the request; write 100% or more, in whole percent')
    return int(percent[1])


def _node(**fields: Any) -> NodeSite:
    return NodeSite(**fields, ceilings_asked=fields.get("ceilings", False))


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


def _hosts(texts: tuple[str, ...], node: Node) -> tuple[str, ...]:
    try:
        return tuple(host for text in texts for host in expand_hosts(text))
    except ValueError as error:
        raise node.error(str(error)) from None


def _price(node: Node) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d{1,9})?", node.text(), re.A):
        raise node.error(f'"{node.text()}" is not a price; write it like 5.44, with no currency and no comma')
    return float(node.text())


def _currency(node: Node) -> str:
    if not (re.fullmatch(_CURRENCY, node.text()) and node.text().isprintable()):
        raise node.error(f'"{node.text()}" is not a currency; write a code or a sign, such as EUR or €')
    return node.text()


def _group(node: Node) -> str:
    if not re.fullmatch(_GROUP, node.text()):
        raise node.error(f'"{node.text()}" is not one group; write its name as `getent group` shows it, or its gid')
    return node.text()


def _sender(node: Node) -> str:
    if not (re.fullmatch(_SENDER, node.text()) and node.text().isprintable()):
        raise node.error(f'"{node.text()}" is not one address; write it like HPC support <hpc@example.org>')
    return node.text()


def _domain(node: Node) -> str:
    if not re.fullmatch(_HOST, node.text(), re.A):
        raise node.error(f'"{node.text()}" is not a domain; write what follows the @, such as example.org')
    return node.text()


def _smtp(node: Node) -> tuple[str, int]:
    parts = re.fullmatch(rf"({_HOST})(?::(\d{{1,5}}))?", node.text(), re.A)
    if parts is None or not 0 < int(parts[2] or 25) < 65536:
        raise node.error(f'"{node.text()}" is not a server; write it like localhost, or mail.example.org:25')
    return parts[1], int(parts[2] or 25)


def _queue(name: str, fields: dict[str, int], node: Node) -> Queue:
    queue = Queue(name, **fields)
    low, high = queue.min_reservation_mib, queue.max_reservation_mib
    if low and high and low > high:
        raise node.error("min_reservation is above max_reservation; swap them")
    return queue


_PATH = Shape(_absolute, text_like("^/"))
_DEADLINE = Shape(_deadline, DURATION.schema)
_PER = choice("job", "task", "host")
_LSF = {
    "unit": Key("unit", choice("MB", "KB", "GB", "TB"), "LSF_UNIT_FOR_LIMITS"),
    "reserve_per": Key("reserve_per", _PER, "What rusage[mem] is multiplied by"),
    "limit_per": Key("limit_per", _PER, "What -M is multiplied by"),
    "parses_scripts": Key("parses_scripts", BOOLEAN, "LSB_BSUB_PARSE_SCRIPT"),
    "job_description": Key("job_description", BOOLEAN, "Whether the decision id goes into -Jd"),
    "ibm": Key("ibm", BOOLEAN, "false for Volclava, whose esub has another name for -Ep"),
}
_SLURM = {
    "user": Key("user", TEXT, "SlurmUser"),
    "constrain_ram": Key("constrain_ram", BOOLEAN, "Whether Slurm limits memory, for a machine that cannot ask it"),
    "directory": Key("directory", _PATH, "Of scontrol and squeue"),
    "allowance": Key("allowance_pct", Shape(_allowance, SHARE.schema), "The share of its request that a job may use"),
}
_NODE = {
    "cgroup": Key(
        "cgroup", Shape(_cgroup, either(words("auto", "off"), _PATH.schema)), "The parent of jobfit's cgroups"
    ),
    "ceilings": Key("ceilings", BOOLEAN, "Whether the sidecar ends a job at its ceiling"),
    "guard": Key("guard", BOOLEAN, "Whether the sidecar guards the node"),
    "longest_wait": Key("longest_wait_s", DURATION, "After which a held job is requeued, or its wait is reported"),
    "report_interval": Key("report_interval_s", DURATION, "Between a node's reports of its running jobs"),
    "system_cpus": Key("system_cpus", Shape(_cpus, TEXTS.schema), "CPUs that no job gets, such as 0-1"),
}
_DIRECTORIES = {
    "state": Key("state", _PATH, "On each machine's own disk"),
    "shared": Key("shared", _PATH, "On the shared filesystem"),
    "run": Key("run", _PATH, "For sockets"),
}
_SERVER_TYPE = {
    "hosts": Key("hosts", then(TEXTS, _hosts), "Names, patterns or ranges such as node[001-120]"),
    "queues": Key("queues", TEXTS, "The queues that hold such nodes"),
    "features": Key("features", TEXTS, "What a constraint or select calls them"),
    "memory": Key("memory_mib", SIZE, "Of one node, for jobs"),
    "slots": Key("slots", COUNT, "Of one node"),
    "gpus": Key("gpus", COUNT, "Of one node"),
    "price_per_hour": Key("price_per_hour", Shape(_price, {"type": ["number", "string"]}), "Of one node"),
    "swap_iops": Key("swap_iops", COUNT, "Of its swap device"),
}
_QUEUE = {
    "min_reservation": Key("min_reservation_mib", SIZE, "The least that the queue accepts"),
    "max_reservation": Key("max_reservation_mib", SIZE, "The most that the queue accepts"),
}
_DEADLINES = {
    "submit": Key("submit_deadline_s", _DEADLINE, "After which a submit hook lets the job go"),
    "start": Key("start_deadline_s", _DEADLINE, "After which the starter lets the job go"),
}
_STEWARD = {
    "interval": Key("interval_s", DURATION, "Between two looks at the queue"),
    "updates_per_minute": Key("updates_per_minute", COUNT, "The most changes to jobs"),
}
_MAIL = {
    "from": Key("sender", Shape(_sender, text_like(f"^({_SENDER})$", "hpc@example.org")), "The sender"),
    "domain": Key("domain", Shape(_domain, text_like(f"^{_HOST}$", "example.org")), "Of users' addresses"),
    "smtp": Key("smtp", Shape(_smtp, text_like(rf"^{_HOST}(:\d+)?$", "localhost:25")), "In place of sendmail"),
    "sendmail": Key("sendmail", _PATH, "The program that takes a mail"),
    "templates": Key("templates", _PATH, "The directory of the site's own templates"),
    "no_digest": Key("no_digest", TEXTS, "The users who want no mail from report --mail"),
}
SITE = record(
    Site,
    {
        "lsf": Key("lsf", record(LsfSite, _LSF), "How the site's LSF reads a request"),
        "slurm": Key("slurm", record(_slurm, _SLURM), "What jobfit cannot ask Slurm"),
        "node": Key("node", record(_node, _NODE), "What the sidecar may do on a worker"),
        "directories": Key("directories", record(Directories, _DIRECTORIES), "Where jobfit keeps its files"),
        "server_types": Key(
            "server_types",
            named(mapping(_SERVER_TYPE), lambda name, fields, node: ServerType(name, **fields)),
            "Nodes that behave alike, by name",
        ),
        "queues": Key("queues", named(mapping(_QUEUE), _queue), "The reservations that each queue accepts"),
        "default_queue": Key("default_queue", TEXT, "Where a job that names no queue lands"),
        "deadlines": Key(None, mapping(_DEADLINES), "For the hooks"),
        "steward": Key("steward", record(StewardSite, _STEWARD), "The steward's pace"),
        "mail": Key("mail", record(MailSite, _MAIL), "How a mail reaches a user"),
        "retention": Key("retention_s", Shape(_retention, DURATION.schema), "How long a run is kept"),
        "submit_workers": Key("submit_workers", Shape(_workers, COUNT.schema), "Processes of the submit service"),
        "currency": Key("currency", Shape(_currency, text_like(f"^{_CURRENCY}$", "EUR")), "Of the nodes' prices"),
        "helpdesk_group": Key("helpdesk_group", Shape(_group, TEXT.schema), "Who may run why and report for others"),
    },
)

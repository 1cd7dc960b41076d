"""Reads the lists of nodes that the schedulers print: `sinfo`, `scontrol show nodes`, slurm.conf and `lshosts`."""

from __future__ import annotations

import contextlib
import csv
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Optional

from jobcore.errors import InputError
from jobcore.schedulers.slurm_gres import gpus_in
from jobcore.site.hostlist import MAX_NODES, expand_hosts
from jobcore.units import parse_cpu_list
from jobfit.logs.tables.lines import Line, Lines
from jobfit.logs.tables.values import CellFormat
from jobfit.output import views

SINFO, LSHOSTS = 'sinfo -N -o "%N|%c|%m|%G"', "lshosts -w"
_MOST_MENTIONS = 20 * MAX_NODES  # sinfo lists a node once for each of its partitions
_MOST_CPUS, _MOST_MIB, _LEAST_MIB_PER_CPU = 10**6, 10**10, 32
_TITLE_LINES = 30
_SETTING = re.compile(r'\s*"?(nodename|clustername|slurmctldhost|controlmachine)\s*=', re.I)
_PAIR = re.compile(r'(?<!\S)(\w+)\s*=("[^"]*"|\S*)')
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")  # as grep leaves it
_FREE_TEXT = re.compile(r"(?<!\S)(Reason|Comment|Extra)=(?!\").*")
_LONG_LSF = re.compile(r"HOST_NAME:\s+\S+\s*$|HOST\s+\S+\s*$")
_SINFO_NAMES, _SINFO_COUNTS = ("nodelist", "hostnames", "nodeaddr"), ("nodes", "nodesaiot", "nodesai")
_FREE_COLUMNS = ("reason", "comment", "extra", "os", "resources")


class Node(NamedTuple):
    """What the scheduler can give to jobs on one node."""

    name: str
    cpus: int
    memory_mib: float
    gpus: int = 0


@dataclass
class NodeList:
    """The nodes of a file, each once, and what the user should be told of them."""

    nodes: list[Node] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read(lines: Lines) -> Optional[NodeList]:
    """Return the nodes that a scheduler lists, up or down. Return None, with no line used up, for any other file.

    Raises InputError, with the command that gives the right form, for a scheduler's list that lacks their sizes.
    """
    if any(_SETTING.match(_COLOUR.sub("", line)) for _, line in lines.head):
        return _checked(_from_settings(lines), lines, SINFO)
    if lines.head[0][1].lstrip().startswith("{"):
        raise _refusal(lines.path, "JSON is not read", f"{SINFO} or {LSHOSTS}")
    for number, line in lines.head[:_TITLE_LINES]:
        table = _Table(lines, number, line)
        if table.is_from_lsf:
            return _checked(_from_lshosts(table), lines, LSHOSTS)
        if table.is_from_sinfo:
            return _checked(_from_sinfo(table), lines, SINFO)
    if _LONG_LSF.match(lines.head[0][1]):
        raise _refusal(lines.path, "this is a long listing of LSF's hosts", LSHOSTS)
    return None


def nodes_in(text: str, command: str) -> NodeList:
    """Return the nodes in what `command`, such as SINFO or LSHOSTS, has printed. Raises InputError."""
    found = read(Lines(Path(command), io.StringIO(text, newline=None)))
    if found is None:
        raise _refusal(command, "this is no list of nodes with a header", f"{SINFO} or {LSHOSTS}")
    return found


def is_total(name: str) -> bool:
    """Return whether this is the name of a spreadsheet's row of sums."""
    return name.lower().rstrip(": ") in ("total", "totals", "sum", "subtotal", "grand total")


def _refusal(where: object, cause: object, command: str) -> InputError:
    return InputError(f"{where}: {cause}; list the nodes with: {command}")


@contextlib.contextmanager
def _reading(lines: Lines, number: int, command: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, csv.Error) as error:
        raise _refusal(f"{lines.path}:{number}", error, command) from None


def _checked(found: NodeList, lines: Lines, command: str) -> NodeList:
    if not found.nodes:
        raise _refusal(lines.path, "it gives the size of no node", command)
    if small := [node for node in found.nodes if node.memory_mib < _LEAST_MIB_PER_CPU * node.cpus]:
        found.warnings.append(
            f"{small[0].name[:60]} has only {small[0].memory_mib:g} MB for {small[0].cpus} CPUs; check the unit"
        )
    return NodeList(found.nodes, [f"{lines.path}: {warning}" for warning in found.warnings])


def _node(name: str, cpus: int, memory_mib: float, gpus: int = 0) -> Node:
    if memory_mib <= 1:  # Slurm's default
        raise ValueError(f"{name[:60]} has no memory, so the scheduler may not have been told of it (RealMemory)")
    if not 0 < cpus <= _MOST_CPUS or gpus > _MOST_CPUS or memory_mib > _MOST_MIB:
        raise ValueError(f"no node has {cpus} CPUs, {memory_mib:g} MB and {gpus} GPUs")
    return Node(name, cpus, memory_mib, gpus)


def _check_room(nodes: int, mentions: int = 0) -> None:
    if mentions > _MOST_MENTIONS:
        raise ValueError(f"it names nodes over {_MOST_MENTIONS:,} times, so choose a part of the cluster")
    if nodes > MAX_NODES:
        raise ValueError(f"that makes over {MAX_NODES:,} nodes, so choose a part of the cluster")


def _gpus(gres: str) -> int:
    if re.search(r"\(|:\s*(?:,|$)", re.sub(r"\([^()]*\)", "", gres)):
        raise ValueError(f'"{gres[:60]}" is cut short')
    return gpus_in(gres)


def _before_comment(line: str) -> str:
    """Return a line of slurm.conf without its comment. scontrol writes none, but has a # in the name of the OS."""
    return re.split(r"(?<!\\)#", line, maxsplit=1)[0]


def _records(lines: Lines) -> Iterator[Line]:
    """Yield each NodeName or Include with its settings, which go on after a backslash or on indented lines."""
    start, parts, goes_on = 0, list[str](), False
    for number, coloured in lines:
        line = _COLOUR.sub("", coloured)
        text = _FREE_TEXT.sub("", line if "cputot=" in line.lower() else _before_comment(line)).rstrip(" \t,;")
        text = text.strip('"').replace('""', '"') if text.startswith('"') else text
        opens = re.match(r"\s*(nodename\s*=|include\s)", text, re.I)
        if opens or not (goes_on or text[:1].isspace()) or re.match(r"\s*(partitionname|downnodes)\s*=", text, re.I):
            if parts:
                yield start, " ".join(parts)
            start, parts = number, [text.strip().rstrip("\\")] if opens else []
        elif parts:
            parts.append(text.rstrip("\\"))
        goes_on = text.endswith("\\")
    if parts:
        yield start, " ".join(parts)


def _from_settings(lines: Lines) -> NodeList:
    nodes, defaults, warnings = dict[str, Node](), dict[str, str](), []
    mentions = 0
    for number, text in _records(lines):
        stated = {key.lower(): value.strip('"') for key, value in reversed(_PAIR.findall(text))}
        if "procs" in stated:
            stated.setdefault("cpus", stated["procs"])
        settings = {**defaults, **stated}
        if "nodename" not in stated:
            warnings.append(f'any nodes of "{text[:100]}" are left out; to have them all, use: {SINFO}')
        elif stated["nodename"].upper() == "DEFAULT":
            defaults = settings
        elif not settings.get("state", "").upper().startswith("FUTURE"):
            with _reading(lines, number, SINFO):
                node = _configured(settings)
                names = expand_hosts(node.name)
                nodes.update({name: node._replace(name=name) for name in names})
                mentions += len(names)
                _check_room(len(nodes), mentions)
    return NodeList(list(nodes.values()), warnings)


def _configured(settings: Mapping[str, str]) -> Node:
    def count(*keys: str, default: int = 1) -> int:
        text = next((settings[key] for key in keys if key in settings), str(default))
        if not text.isdecimal():
            raise ValueError(f'"{text[:40]}" is not a whole number')
        return int(text)

    sockets = count("sockets", default=count("boards") * count("socketsperboard"))
    threads = count("threadspercore")
    cpus = count("cputot", "cpus", default=sockets * count("corespersocket") * threads)
    per_core = min(threads, max(cpus // max(sockets * count("corespersocket"), 1), 1))  # CPUs may count only cores
    set_aside = len(parse_cpu_list(settings.get("cpuspeclist", ""))) or count("corespeccount", default=0) * per_core
    cpus = count("cpuefctv", default=cpus - set_aside)
    memory_mib = count("realmemory") - count("memspeclimit", default=0)
    return _node(settings["nodename"], cpus, memory_mib, _gpus(settings.get("gres", "")))


class _Table:
    """The rows under one line that may be a header, with a separator or in columns."""

    def __init__(self, lines: Lines, number: int, header: str) -> None:
        self.lines, self.number, self._header = lines, number, header[:20_000]
        self._separator = next((each for each in "|\t;," if each in self._header), None)
        self._titles = self._split(self._header)
        self.keys = [re.sub(r"[^a-z]", "", title.lower()) for title in self._titles]
        below = [self._split(line[:20_000]) for at, line in lines.head[: 2 * _TITLE_LINES] if at > number]
        self.notation = CellFormat.of([cell for row in below for cell in row], self._separator or "|")
        self._first = dict(zip(self.keys, next(filter(any, below), [])))

    def _split(self, line: str) -> list[str]:
        if not self._separator:
            return line.strip('"').split()
        return [cell.strip() for cell in next(csv.reader([line[:100_000]], delimiter=self._separator))]

    @property
    def is_from_lsf(self) -> bool:
        keys = set(self.keys)
        return "hostname" in keys and ("maxmem" in keys or bool(keys & {"njobs", "rs", "gpuid"}))

    @property
    def is_from_sinfo(self) -> bool:
        """Return whether sinfo printed the table. A person's table may have the same titles, but has units."""
        named = {key for key, title in zip(self.keys, self._titles) if title.isupper() or key in _SINFO_NAMES}
        if not named & {*_SINFO_NAMES, *_SINFO_COUNTS, "partition"} or len([key for key in self.keys if key]) < 2:
            return False
        if "memory" in self.keys:
            return not (self._separator and re.search("[a-z]", self._first.get("memory", ""), re.I))
        return len(named) > 1 and not any(re.match("(total|real)?(mem|ram)", key) for key in self.keys)

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Yield the rows, without a repeated header or the line with which sinfo names a cluster."""
        for number, line in self.lines:
            if number > self.number and line.strip(' \t|;,"') and line != self._header and line[:8] != "CLUSTER:":
                yield number, line

    def first_key(self, keys: Sequence[str]) -> str:
        """Return the first of these columns that the table has, or an empty text."""
        return next((key for key in keys if key in self.keys), "")

    def cells(self, line: str) -> dict[str, str]:
        cells, width = self._split(line), len(self.keys)
        free = next((at for at, key in enumerate(self.keys) if key in _FREE_COLUMNS), None)
        if len(cells) > width and free is not None:
            del cells[free + 1 : free + 1 + len(cells) - width]
        least = max(at + 1 for at, key in enumerate(self.keys) if key and key not in _FREE_COLUMNS)
        if len(cells) < least or any(cells[width:]):
            raise ValueError(f"{len(cells)} cells, where the header has {width}")
        return dict(reversed(list(zip(self.keys, cells))))

    def may_be_cut(self, key: str, cell: str) -> bool:
        """Return whether the cell fills a column of fixed width, at which sinfo cuts it with no sign."""
        if self._separator or key not in self.keys or "  " not in self._header:
            return False
        title = list(re.finditer(r"\S+", self._header))[self.keys.index(key)]
        before, after = self._header[: title.start()], self._header[title.end() :]
        left, right = len(before) - len(before.rstrip()), len(after) - len(after.lstrip())
        is_right_aligned = self._header.startswith(" ")
        padding, neighbour = (left, before) if is_right_aligned else (right, after)
        if neighbour.strip():  # one space only parts the two columns
            padding -= 1
        return len(cell) == len(title[0]) + padding


def _from_lshosts(table: _Table) -> NodeList:
    if not {"ncpus", "maxmem"} <= set(table.keys):
        raise _refusal(f"{table.lines.path}:{table.number}", "it lacks the hosts' ncpus or maxmem", LSHOSTS)
    nodes, silent = list[Node](), []
    for number, line in table:
        with _reading(table.lines, number, LSHOSTS):
            cells = table.cells(line)
            if cells.get("server", "").lower() == "no" or is_total(cells["hostname"]):
                continue
            if "-" in (cells["ncpus"], cells["maxmem"]):
                silent.append(cells["hostname"])
                continue
            cpus, memory_mib = table.notation.count(cells["ncpus"]), table.notation.mib(cells["maxmem"], "mib")
            nodes.append(_node(cells["hostname"], cpus, memory_mib))
            _check_room(len(nodes))
    hosts = views.counted(len(silent), "host")
    return NodeList(nodes, [f"left out, since LSF gives no size: {hosts}, such as {name[:60]}" for name in silent[:1]])


def _from_sinfo(table: _Table) -> NodeList:
    name_key, count_key, cpus_key = map(table.first_key, (_SINFO_NAMES, _SINFO_COUNTS[:2], ("cpus", "cpusaiot", "sct")))
    needed = {"CPUs": cpus_key, "memory": "memory" in table.keys, "names": name_key or count_key}
    if lacking := [what for what, there in needed.items() if not there]:
        raise _refusal(f"{table.lines.path}:{table.number}", f"it lacks the nodes' {' and '.join(lacking)}", SINFO)
    nodes, unequal, partitions, cut = dict[str, Node](), set[str](), set[str](), set[str]()
    mentions = 0
    for number, line in table:
        with _reading(table.lines, number, SINFO):
            cells = table.cells(line)
            is_future = cells.get("state", "").lower().startswith(("futr", "future"))
            if is_future or cells.get(count_key) == "0" or is_total(cells.get(name_key, "")):
                continue
            names = _names(table, cells, name_key, count_key, len(nodes))
            node = _listed(table, cells, cpus_key, names)
            is_least = "+" in cells["memory"] + cells[cpus_key]
            for name in names:
                if name not in nodes or (name in unequal and not is_least):
                    nodes[name] = node._replace(name=name)
                    unequal.discard(name)
                    if is_least:
                        unequal.add(name)
            if table.may_be_cut("memory", cells["memory"]):
                cut.update(names)
            partitions.add(cells.get("partition", ""))
            mentions += len(names)
            _check_room(len(nodes), mentions)
    doubts = {
        f"a + marks unequal nodes, so the smallest size stands for {views.counted(len(unequal), 'node')}": unequal,
        f"sinfo may have cut digits off the memory of {views.counted(len(cut), 'node')}, as it does from 1 TB on": cut,
        "it names no nodes, so one in several partitions counts several times": not name_key and len(partitions) > 1,
    }
    return NodeList(list(nodes.values()), [f"{doubt}; to be exact, use: {SINFO}" for doubt in doubts if doubts[doubt]])


def _names(table: _Table, cells: Mapping[str, str], name_key: str, count_key: str, before: int) -> list[str]:
    count = table.notation.count(cells[count_key].rpartition("/")[2]) if count_key else None
    if not name_key:
        _check_room(before + (count or 0))
        return [f"node-{before + n + 1}" for n in range(count or 0)]
    text = cells[name_key]
    if len(text.split()) > 1:
        raise ValueError(f'"{text[:60]}" is not a list of nodes')
    names = expand_hosts(text)
    if not names or (table.may_be_cut(name_key, text) if count is None else count != len(names)):
        raise ValueError(f'the list of nodes "{text[:60]}" is cut short')
    return names


def _listed(table: _Table, cells: Mapping[str, str], cpus_key: str, names: list[str]) -> Node:
    numbers = [table.notation.count(part.rstrip("+")) for part in re.split("[/:]", cells[cpus_key])]
    cpus = numbers[-1] // len(names) if cpus_key == "cpusaiot" else math.prod(numbers)
    gres = cells.get("gres", "")
    if table.may_be_cut("gres", gres):
        raise ValueError(f'"{gres[:60]}" is cut short')
    return _node(names[0], cpus, table.notation.mib(cells["memory"].rstrip("+"), "mib"), _gpus(gres))

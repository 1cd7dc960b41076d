"""Reads files of nodes and of quotes, and the cells that they share with files of jobs."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Optional

from jobcore.errors import InputError
from jobcore.site.hostlist import MAX_NODES, expand_hosts
from jobcore.site.model import Site
from jobfit.logs import node_lists
from jobfit.logs.node_lists import is_total
from jobfit.logs.tables.lines import Lines, open_lines
from jobfit.logs.tables.table import Column, Header, Names, Row, Table, find_header
from jobfit.logs.tables.values import MIB_OF, CellFormat
from jobfit.output import views
from jobfit.plan.simulation.model import PER_KB, PER_MIB, Server

MAX_QUOTES = 200
_MOST_MEMORY, _MOST_CPUS, _SPEEDS = 1e15, 10**6, (1e-3, 1e3)  # under 2^53, so that memory adds up exactly
_IN_KB = ("reqmem", "totalmemory")  # Hutchison's files name no unit
_NAMES = {
    "name": "name machinename nodename node hostname host server machine model type",
    "memory": "totalmemory memory mem ram realmemory",
    "cpus": "totalcpus cpus cores cpu cpucores ncpus slots",
    "gpus": "totalgpus gpus gpu ngpus",
    "speed": "speed performance spec",
    "swap": "swapiops",
    "price": "price cost unitprice",
    "hourly": "priceperhour costperhour",
    "count": "count quantity qty nodes",
    "category": "category class kind",
}
_CURRENCY = re.compile(r"^(?:US\$|[$€£¥]|USD|EUR|GBP|CHF)\s*|\s*(?:US\$|[$€£¥]|USD|EUR|GBP|CHF)$", re.I)


def memory_unit(column: Column) -> Optional[str]:
    """Return the unit of a bare number in this column, or None if its title does not imply one."""
    return column.unit or ("kb" if re.sub("[^a-z]", "", column.title.lower()) in _IN_KB else None)


def units_in(unit: str) -> float:
    """Return how many of the simulation's memory units are in one `unit`.

    Every step is 1024, as vendors and schedulers mean it, but Hutchison's kB is a millionth of a gigabyte.
    """
    return PER_KB if unit == "kb" else MIB_OF[unit] * PER_MIB


def memory(notation: CellFormat, text: str, column: Column) -> float:
    """Parse a size into the simulation's memory units."""
    unit = memory_unit(column)
    in_kb = text.lower().endswith("kb") or (unit == "kb" and not text[-1].isalpha())
    value = round(notation.mib(text, unit) * (1024 * PER_KB if in_kb else PER_MIB))
    if value > _MOST_MEMORY:
        raise ValueError(f'"{text[:40]}" is more memory than any node has; check its unit')
    return value


def money(notation: CellFormat, text: str, *, whole: bool = True) -> float:
    """Parse a price, with or without a currency.

    No `whole` price has three decimals, so there a point or comma before the last three digits marks thousands.
    """
    digits = _CURRENCY.sub("", text[:64])
    return notation.amount(re.sub(r"^([1-9]\d{0,2})[.,](\d{3})$", r"\1\2", digits) if whole else digits)


def currency_of(price: str) -> str:
    """Return the code of the currency that a price or a column's title names, or "" for none."""
    found = _CURRENCY.search(price[:64].strip("()[] "))
    name = found[0].strip().upper() if found else ""
    return {"$": "USD", "US$": "USD", "€": "EUR", "£": "GBP"}.get(name, name)


def header_of(lines: Lines, names: Names, needed: dict[str, str], otherwise: str = "") -> Header:
    """Find the header, or raise InputError. `needed` has an example title for each column that must be there."""
    header = find_header(lines, names)
    lacking = [example for key, example in needed.items() if not header or key not in header.columns]
    if header is None or lacking:
        where = f"{lines.path}:{header.line}" if header else lines.path
        raise InputError(
            f"{where}: no column is named {' or '.join(lacking)}; the header needs {', '.join(needed.values())}"
            + otherwise
        )
    return header


def _server(row: Row, table: Table, line: int, logged_speed: float) -> Server:
    notation = table.notation
    size = row.read("memory", lambda text: memory(notation, text, table.columns["memory"]))
    cpus, gpus = (row.read(key, lambda text: notation.count(_bare(text))) for key in ("cpus", "gpus"))
    if not size or not cpus:
        raise ValueError(f"{table.columns['cpus' if size else 'memory'].title} is empty or 0")
    if size < PER_MIB:
        raise ValueError(
            f'{table.columns["memory"].title}: "{row.text("memory")}" is taken as kB; add its unit, as in 256 GB'
        )
    if max(cpus, gpus or 0) > _MOST_CPUS:
        raise ValueError("it has more CPUs or GPUs than any node")
    speed = row.read("speed", notation.amount)
    if "speed" in table.columns and not _SPEEDS[0] <= (speed or 0) / logged_speed <= _SPEEDS[1]:
        raise ValueError(f"{table.columns['speed'].title} must be within 1000 times of --logged-speed")
    return Server(
        name=row.text("name") or f"line {line}",
        memory=size,
        cpus=cpus,
        gpus=gpus or 0,
        speed=speed / logged_speed if speed else 1.0,
        swap_iops=(row.read("swap", notation.count) or 0) if "swap" in table.columns else None,
        price=row.read("price", lambda text: money(notation, text)),
        price_per_hour=row.read("hourly", lambda text: money(notation, text, whole=False)),
        category=" ".join(row.text("category").lower().split()) or ("gpu" if gpus else "compute"),
    )


def _bare(text: str) -> str:
    return re.sub(r"\s*(cores?|cpus?|gpus?)$", "", text[:64], flags=re.I)


def _servers(lines: Lines, header: Header, logged_speed: float) -> list[tuple[int, Server, int]]:
    """Return each row's line, server and count. A wrong row raises, since leaving it out would change every result."""
    path, table, rows = lines.path, Table(lines, header), []
    priced = [key for key in ("price", "hourly") if key in table.columns]
    currencies = {currency_of(table.columns[key].title) for key in priced} - {""}
    if table.header.unused:
        views.warn(f"{path}: not used: {', '.join(table.header.unused[:20])}")
    for line, cells in table:
        try:
            if isinstance(cells, str):
                raise ValueError(cells)
            row = Row(cells, table.columns)
            if is_total(row.text("name")):
                continue
            currencies |= {currency_of(row.text(key)) for key in priced} - {""}
            if len(currencies) > 1:
                raise ValueError(f"the prices are in {' and '.join(sorted(currencies))}, and need one currency")
            count = row.read("count", table.notation.count)
            rows.append((line, _server(row, table, line, logged_speed), 1 if count is None else count))
        except ValueError as error:
            raise InputError(f"{path}:{line}: {error}. Mend or remove the row") from None
        if len(rows) > MAX_NODES:
            raise InputError(f"{path}:{line}: there are over {MAX_NODES:,} rows; give a part of them")
    return [(line, replace(server, currency="".join(currencies)), count) for line, server, count in rows]


def _names(name: str, count: int, where: str, room: int) -> list[str]:
    try:
        hosts = expand_hosts(name) if re.search(r"\[[\d,-]+\]", name[:1000]) else []
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None
    if hosts and count not in (1, len(hosts)):
        raise InputError(f"{where}: it names {len(hosts)} hosts, but counts {count}; leave the count empty")
    if max(count, len(hosts)) > room:
        raise InputError(f"{where}: that makes over {MAX_NODES:,} nodes; simulate a part of the cluster")
    return hosts or ([name] if count == 1 else [f"{name}-{n + 1}" for n in range(count)])


def _named_nodes(lines: Lines, logged_speed: float) -> Iterator[tuple[Server, str]]:
    """Yield each node, and the name by which site.yaml knows it."""
    if listed := node_lists.read(lines):
        for warning in listed.warnings:
            views.warn(warning)
        for name, cpus, memory_mib, gpus in listed.nodes:
            yield Server(name, round(memory_mib * PER_MIB), cpus, gpus, category="gpu" if gpus else "compute"), name
        return
    otherwise = f". Or give the output, with its header, of {node_lists.SINFO} or {node_lists.LSHOSTS}"
    header, room = header_of(lines, _NAMES, {"memory": "mem_gb", "cpus": "cpus"}, otherwise), MAX_NODES
    for line, server, count in _servers(lines, header, logged_speed):
        names = _names(server.name, count, f"{lines.path}:{line}", room)
        room -= len(names)
        yield from ((replace(server, name=name), name if "[" in server.name else server.name) for name in names)


def read_nodes(path: Path, site: Site, logged_speed: float = 1.0) -> list[Server]:
    """Read a table of nodes, or a scheduler's list. What the file leaves out comes from each node's server type."""
    nodes: list[Server] = []
    with open_lines(path) as lines:
        for server, name in _named_nodes(lines, logged_speed):
            kind = site.server_type(site.server_type_of(name))
            iops = kind.swap_iops if server.swap_iops is None else server.swap_iops
            currency = server.currency or site.currency
            # The site's price for a node cannot be added to the file's prices in another currency.
            is_sites = (currency_of(site.currency) or site.currency) == (currency_of(currency) or currency)
            price = kind.price_per_hour if server.price_per_hour is None and is_sites else server.price_per_hour
            nodes.append(replace(server, swap_iops=iops, price_per_hour=price, currency=currency))
    if not nodes:
        raise InputError(f"{path}: it lists no node; add a row for each under the header")
    return nodes


def read_quotes(path: Path, logged_speed: float = 1.0) -> list[Server]:
    """Read a file of quotes, each of which needs a price and a name of its own."""
    quotes: list[Server] = []
    needed = {"name": "name", "memory": "mem_gb", "cpus": "cores", "price": "price"}
    with open_lines(path) as lines:
        for line, quote, _ in _servers(lines, header_of(lines, _NAMES, needed), logged_speed):
            if (quote.price or 0) < 0.01:
                raise InputError(f"{path}:{line}: it has no price; give one, or remove the row")
            if len(quotes) == MAX_QUOTES:
                raise InputError(f"{path}:{line}: there are over {MAX_QUOTES} quotes; keep those worth comparing")
            quotes.append(quote)
    if not quotes:
        raise InputError(f"{path}: it lists no quote; add a row for each under the header")
    name, times = collections.Counter(quote.name for quote in quotes).most_common(1)[0]
    if times > 1:
        raise InputError(f'{path}: {times} quotes are named "{name[:60]}"; give each its own name')
    return quotes

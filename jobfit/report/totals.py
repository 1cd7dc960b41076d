"""Adds up tallies in SQL, in one pass, with node-hours for the nodes that the report has been told of."""

from __future__ import annotations

import math
import sqlite3
from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

from jobcache.accounting.tally import Addends, Group
from jobcache.store.tallies import UNREADABLE
from jobcore.cost import CpuOnlyNode, Node, UnsharedNode
from jobcore.site.model import Site
from jobfit.report.cluster import ClusterFacts

Row = dict[str, Any]
_PLACE = "scheduler, server_type, queue"


def has(trait: str) -> str:
    """Return the SQL for whether a group's runs have one of the traits of `jobcache.accounting.tally`."""
    return f"(instr(traits, ' {trait} ') > 0)"


def _share(cpus: str, mib: str, gpus: str) -> str:
    """Return the SQL for `Node.share`. A resource that does not count has an infinite size in the table `nodes`."""
    return f"max({cpus} / node_cpus, {mib} / node_mib, {gpus} / node_gpus)"


def _taken(cpus: str, mib: str, gpus: str) -> str:
    """Return the SQL for the nodes that a job keeps from others, as `Node.hours` counts them."""
    share = _share(cpus, mib, gpus)
    rounded_up = f"CAST({share} AS INTEGER) + ({share} > CAST({share} AS INTEGER))"  # SQLite 3.26 has no ceil
    return f"coalesce(whole_nodes, CASE WHEN is_unshared THEN {rounded_up} ELSE {share} END)"


def _unit_hours(cpus: str, mib: str) -> str:
    return f"total(hours * max({cpus}, ({mib} + :unit_mib - 1) / :unit_mib))"


NODE_HOURS = f"hours * {_taken('kept_cpus', 'kept_mib', 'gpus')}"
_ASKED = _taken("asked_cpus", "asked_mib", "asked_gpus")
# What is worked out for each group, and how groups are then put together.
_SUMS = {
    **{name: f"total({name})" for name in Addends._fields},
    **{name: f"sum({name})" for name in ("jobs", "memory_jobs", "waits")},
    "node_hours": f"total({NODE_HOURS})",
    "asked_node_hours": f"total(asked_hours * {_ASKED})",
    "unused_node_hours": f"total(asked_hours * max({_ASKED} - {_share('used_cpus', 'used_mib', 'used_gpus')}, 0))",
    "enforced_node_hours": (
        f"total(CASE WHEN shadow_hours NOT NULL THEN shadow_hours * {_taken('shadow_cpus', 'shadow_mib', 'gpus')} END)"
    ),
    "uncounted_gpu_hours": "total(CASE WHEN gpus AND node_gpus > 1e300 THEN gpu_hours END)",
    "unit_hours": _unit_hours("cpus", "reserved_mib"),
    "asked_unit_hours": _unit_hours("asked_cpus", "asked_mib"),
}
_EXTREMES = {
    "longest_held_s": ("max", "held_s"),
    "longest_wait_s": ("max", "wait_s"),
    "first": ("min", "started"),
    "last": ("max", "ended"),
}


class Scope(NamedTuple):
    """The runs that ended in a period: those of one user, or with no uid everybody's."""

    since: float
    until: float
    uid: Optional[int]


class Totals:
    """The sums of the runs in a scope. It keeps them in temporary tables, so a database has one at a time."""

    def __init__(self, db: sqlite3.Connection, scope: Scope, site: Site, cluster: ClusterFacts, unit_mib: int) -> None:
        self._db, self._site, self._cluster = db, site, cluster
        self._values = {**scope._asdict(), "unit_mib": unit_mib}
        self._in_period = "t.group_id = g.id AND t.ended >= :since AND t.ended < :until"
        whose = "" if scope.uid is None else "AND uid = :uid"
        self._replace(
            "groups",
            f"(id INTEGER PRIMARY KEY, {', '.join(Group._fields)})",
            f"SELECT * FROM tally_groups g WHERE NOT {has(UNREADABLE)} {whose}"
            f" AND EXISTS (SELECT 1 FROM tallies t WHERE {self._in_period})",
        )
        if scope.uid is not None:
            db.execute("CREATE INDEX IF NOT EXISTS temp.groups_of_signature ON groups (signature)")
        self._runs = f"groups g CROSS JOIN tallies t ON {self._in_period}"
        self._runs_on_nodes = self._join_nodes()
        columns = {**_SUMS, **{name: f"{pick}({column})" for name, (pick, column) in _EXTREMES.items()}}
        self._replace(
            "sums",
            f"(id INTEGER PRIMARY KEY, {', '.join(columns)})",
            f"SELECT g.id, {', '.join(columns.values())} FROM {self._runs_on_nodes} GROUP BY g.id",
        )

    def _replace(self, table: str, columns: str, select: str = "") -> None:
        self._db.execute(f"CREATE TEMP TABLE IF NOT EXISTS {table} {columns}")
        self._db.execute(f"DELETE FROM temp.{table}")
        if select:
            self._db.execute(f"INSERT INTO temp.{table} {select}", self._values)

    def _join_nodes(self) -> str:
        """Fill the table `nodes`, and return the SQL for the runs with the node that each is counted in."""
        places = self._db.execute(f"SELECT DISTINCT {_PLACE}, '' FROM groups").fetchall()
        by_host = any(map(self._cluster.has_unlike_hosts, {scheduler for scheduler, *_ in places}))
        if by_host:
            places = self._db.execute(f"SELECT DISTINCT {_PLACE}, host FROM {self._runs}", self._values).fetchall()
        columns = f"{_PLACE}, host, node_cpus REAL, node_mib REAL, node_gpus REAL, is_unshared, price"
        self._replace("nodes", f"({columns}, PRIMARY KEY ({_PLACE}, host)) WITHOUT ROWID")
        rows = [(*place, *_sizes(self._cluster.node_of(*place)[0]), self.price_of(*place[:2])) for place in places]
        self._db.executemany("INSERT INTO nodes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        if by_host:
            return f"{self._runs} CROSS JOIN nodes USING ({_PLACE}, host)"
        return f"groups g CROSS JOIN nodes USING ({_PLACE}) CROSS JOIN tallies t ON {self._in_period}"

    def is_node_assumed(self, scheduler: str, server_type: str) -> bool:
        return self._cluster.node_of(scheduler, server_type, "")[1]

    def price_of(self, scheduler: str, server_type: str) -> Optional[float]:
        """Return the price of an hour of a node. A price says nothing of a node whose memory is a guess."""
        kind = self._site.server_type(server_type)
        return kind.price_per_hour if kind.memory_mib or not self.is_node_assumed(scheduler, server_type) else None

    def by(self, keys: Sequence[str], figures: Sequence[str], where: str = "1", order: str = "") -> list[Row]:
        """Return the figures for each value of the keys, which are fields of `Group`. `where` and `order` are SQL."""
        columns = [
            f"{_EXTREMES[name][0]}({name})" if name in _EXTREMES else f"coalesce(sum({name}), 0)" for name in figures
        ]
        grouping = f"GROUP BY {', '.join(keys)}" if keys else ""
        query = f"SELECT {', '.join([*keys, *columns])} FROM sums CROSS JOIN groups USING (id) WHERE {where}"
        names = [*keys, *figures]
        return [dict(zip(names, row)) for row in self._db.execute(f"{query} {grouping} {order}")]

    def runs(self, columns: str, where: str = "1", rest: str = "", **values: object) -> list[Row]:
        """Select from the first row of each run, with its group. All but the values are SQL."""
        return self._select(f"SELECT {columns} FROM {self._runs} WHERE period = 0 AND {where} {rest}", values)

    def priced_runs(self, columns: str, where: str, outer: str = "*", rest: str = "") -> list[Row]:
        """Select `outer` from a table with `columns` for each run. Those may sum over its periods, on its node."""
        each = f"SELECT {columns} FROM {self._runs_on_nodes} WHERE {where} GROUP BY g.id, t.ended, t.serial"
        return self._select(f"SELECT {outer} FROM ({each}) {rest}", {})

    def _select(self, query: str, values: dict[str, object]) -> list[Row]:
        cursor = self._db.execute(query, {**self._values, **values})
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row)) for row in cursor]


def _sizes(node: Node) -> tuple[float, float, float, bool]:
    """Return a node as the table `nodes` has it."""
    mib = math.inf if isinstance(node, (CpuOnlyNode, UnsharedNode)) else node.mib
    return node.cpus, mib, node.gpus or math.inf, isinstance(node, UnsharedNode)

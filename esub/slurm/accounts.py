"""Parses sacctmgr's QOSs and associations, with the limits that they put on one job."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping

from jobcore.site.accounts import Accounts, Association, Limit, Qos
from jobcore.site.bounds import BILLING, Bound, Per
from jobcore.units import MIB, clock_seconds, unit_bytes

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
_FIELDS = {"cpu": "cpus", "mem": "reservation_mib", "billing": BILLING}
_AMOUNT = re.compile(r"(?:^|,)(cpu|mem|billing)=(\d+(?:\.\d+)?)([KMGTP]?)(?=,|$)")

_MEMBERSHIP_COLUMNS = ("Account", "User", "Partition", "ParentName", "QOS", "DefaultQOS")
ASSOCIATION_COLUMNS = (*_MEMBERSHIP_COLUMNS, *_SHARED_SETTINGS, *_TIME_SETTINGS)


def qos_columns(version: tuple[int, ...]) -> tuple[str, ...]:
    """Return the columns to ask of `sacctmgr show qos` on this version of Slurm."""
    newer = _NEWER_QOS_SETTINGS if version >= _FIRST_WITH_NEWER_SETTINGS else {}
    return ("Name", "Flags", "LimitFactor", *_QOS_SETTINGS, *newer, *_TIME_SETTINGS)


def parse_accounts(version: tuple[int, ...], qos: str, associations: str) -> Accounts:
    """Parse `sacctmgr --noheader --parsable2 show` of qos and of assoc, in the columns that this module names."""
    return Accounts(
        tuple(map(_qos, _rows(qos, qos_columns(version)))),
        tuple(map(_association, _rows(associations, ASSOCIATION_COLUMNS))),
    )


def _rows(shown: str, columns: tuple[str, ...]) -> Iterator[dict[str, str]]:
    for line in shown.splitlines():
        cells = line.split("|")
        if len(cells) == len(columns):
            yield dict(zip(columns, cells))


def _qos(row: Mapping[str, str]) -> Qos:
    name, flags = row["Name"].lower(), row["Flags"].lower().split(",")
    factor = re.fullmatch(r"\d+(\.\d+)?", row["LimitFactor"])
    return Qos(
        name,
        _limits(row, f"QOS {name}"),
        overrides_partition="overpartqos" in flags,
        is_relative="relative" in flags,
        limit_factor=float(factor[0]) if factor else None,
    )


def _association(row: Mapping[str, str]) -> Association:
    only_qos = "" if "," in row["QOS"] else row["QOS"]
    account = row["Account"].lower()
    return Association(
        account=account,
        user=row["User"].lower(),
        partition=row["Partition"].lower(),
        parent=row["ParentName"].lower(),
        default_qos=row["DefaultQOS"] or only_qos,
        limits=_limits(row, "its association" if row["User"] else f"account {account}"),
    )


def _limits(row: Mapping[str, str], whose: str) -> tuple[Limit, ...]:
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
        for kind, value, unit in _AMOUNT.findall(text):
            amount = _amount(kind, float(value), unit)
            least, most = (amount, None) if setting.startswith("Min") else (None, amount)
            limits.append(Limit(setting, Bound(name, _FIELDS[kind], _PER[setting], least, most)))
    return tuple(limits)


def _amount(kind: str, value: float, unit: str) -> int:
    """Return MiB for memory, and a plain count for anything else."""
    if not unit:
        return round(value)
    return round(value * unit_bytes(unit) / (MIB if kind == "mem" else 1))

"""Asks the running LSF for its settings, the sizes of its hosts, and the limits of its queues, profiles and users."""

from __future__ import annotations

import math
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Optional

from esub.lsf.syntax.resreq import bare_unit_mib, parse_resreq
from esub.request import Unreadable
from esub.scheduler.client import call
from jobcore.commands import output_of
from jobcore.errors import JobfitError
from jobcore.schedulers import lsf_configuration
from jobcore.schedulers.lsf_listings import entries, rows
from jobcore.schedulers.traits import LSF
from jobcore.site.bounds import Bound, HostKind, Per, Unread
from jobcore.site.cluster import ANY_USER, Cluster, KnownQueue, LsfConfig, Starter, UserBounds
from jobcore.units import MIB, unit_bytes

RUN_INSTALL = "With the cluster's profile sourced, run `jobfit install lsf` again, and restart the services"
_PATIENCE_S = 30
_NO_GROUPS = "group defined in the system"

_NUMBER = r"\d{1,15}(?:\.\d{1,9})?"
_EVERYTHING = "all"

_LIMIT_ROWS = re.compile(r"^ *([A-Z_]*LIMIT\w*(?: +[A-Z_]*LIMIT\w*)*) *\n(.*)", re.M)
_TASK_LIMITS = ("TASKLIMIT", "PROCLIMIT")  # the second is its name before LSF 9.1.3, and on Volclava
_WANTED_LIMITS = frozenset({"MEMLIMIT", "RUNLIMIT", *_TASK_LIMITS})
_LIMIT_VALUE = rf"({_NUMBER}(?: ?(?:min|[KMGTPEZ]B?\b))?) ?!?(?: of \S+)?"
_TASK_VALUES = r"(\d{1,9}(?: +\d{1,9}){0,2})"
_SLOT_LIMITS = {"MAX": "QJOB_LIMIT", "JL/U": "UJOB_LIMIT"}
_DEFAULT = re.compile(r"This is (the|one of the) default queue")
_KIB = 1 / 1024
_EVERY_HOST = (_EVERYTHING, "others")


class _NotRead(Exception):
    """LSF has not told something that jobfit needs. Its argument is an Unread."""


def ask_cluster() -> Optional[Cluster]:
    """Return what LSF says of itself, or why it could not be read. None on a machine with no trace of LSF."""
    if not (shutil.which("bqueues") or lsf_configuration.conf_path().is_file()):
        return None
    cluster = Cluster(LSF.name, selects_hosts=True)
    try:
        if not shutil.which("bqueues"):
            raise _NotRead(Unread("LSF's commands are not on PATH", RUN_INSTALL))
        conf, ibm = _read_conf(), lsf_configuration.is_ibm(_ask("lsid"))
        parameters = lsf_configuration.ask_parameters(ibm=ibm)
        if parameters is None:
            raise _NotRead(_failure("bparams", "no answer"))
        config = lsf_configuration.config_of(conf, parameters, ibm=ibm)
        cluster = replace(cluster, lsf_config=config, no_time_estimate=_why_no_time_estimate(parameters, ibm=ibm))
        return _with_limits(cluster, config, parameters.get("DEFAULT_APPLICATION"))
    except _NotRead as error:
        return replace(cluster, unread=error.args[0])
    except ValueError as error:
        remedy = "Report this to jobfit's maintainers, with the output of lshosts -w, bhosts -w and busers all"
        return replace(cluster, unread=Unread(f"jobfit cannot read a list of LSF's hosts or users: {error}", remedy))


def _why_no_time_estimate(parameters: Mapping[str, str], *, ibm: bool) -> Optional[str]:
    if not ibm:
        return "only IBM's LSF has -We"
    is_tied = parameters.get("JOB_RUNLIMIT_RATIO", "0").strip() not in ("", "0")
    return "under JOB_RUNLIMIT_RATIO an estimate bounds the job's run limit" if is_tied else None


def _with_limits(cluster: Cluster, config: LsfConfig, default_application: Optional[str]) -> Cluster:
    """Return the cluster with its queues, application profiles and users. Raises _NotRead or ValueError."""
    unit_mib = bare_unit_mib(config.unit)
    hosts = parse_hosts(
        _ask("lshosts", "-w"),
        _ask("bhosts", "-w", *(["-X"] if config.ibm else [])),  # or a condensed group stands in for its hosts
        _ask("bmgroup", "-r", "-w", none=_NO_GROUPS),
        unit_mib,
    )
    queues = parse_queues(_ask("bqueues", "-l"), unit_mib, hosts)
    if not queues:
        raise _NotRead(_failure("bqueues -l", "it shows no queue"))
    # bapp fails where there are no profiles, and Volclava lacks it. A job whose profile is missing is not lowered.
    applications = parse_applications(output_of("bapp", "-l") or "", unit_mib, default_application)
    if default_application and not any(each.default for each in applications):
        raise _NotRead(_failure("bapp -l", f"it does not show the default profile {default_application}"))
    return replace(
        cluster,
        queues=queues,
        applications=applications,
        users=parse_users(_ask("busers", "all"), _ask("bugroup", "-r", "-w", none=_NO_GROUPS)),
    )


def _read_conf() -> dict[str, str]:
    try:
        return lsf_configuration.read_conf()
    except OSError as error:
        raise _NotRead(Unread(f"lsf.conf cannot be read: {error}", RUN_INSTALL)) from None


def _ask(*command: str, none: str = "\0") -> str:
    """Return what one of LSF's queries prints. `none` is its message for an empty list. Raises _NotRead."""
    try:
        return call(command, fine=none, timeout_s=_PATIENCE_S)
    except JobfitError as error:
        raise _NotRead(_failure(" ".join(command), str(error))) from None


def _failure(command: str, cause: str) -> Unread:
    remedy = f"Run `{command}` as the jobfit account. If that works, the service lacks LSF's settings. {RUN_INSTALL}"
    return Unread(f"LSF does not answer `{command}` ({cause})", remedy)


class Size(NamedTuple):
    """A size as LSF prints it. IBM's cuts it to one decimal, so the true one can be up to `margin_mib` more."""

    mib: float
    margin_mib: float


def parse_size(text: str, unit_mib: float) -> Size:
    """Parse a size such as `15.6 G` or `24102M`. `unit_mib` is that of a bare number. Raises ValueError."""
    found = re.fullmatch(rf"({_NUMBER}) ?(?:([KMGTPEZ])B?)?", text)
    if found is None:
        raise ValueError(f'"{text}" is no size')
    each_mib = unit_bytes(found[2]) / MIB if found[2] else unit_mib
    return Size(float(found[1]) * each_mib, each_mib / 10)


def field(text: str, name: str) -> str:
    """Return the value that stands after `name:` in an entry, or on the line under a bare `name`. Empty if none."""
    found = re.search(rf"^ *{name} *(?:[:=]|\n)(.*)", text, re.M)
    return found[1].strip() if found else ""


def parse_groups(shown: str) -> dict[str, list[str]]:
    """Return each group's members, from `bmgroup -r -w` or `bugroup -r -w`. A group of everything has only `all`."""
    groups = {}
    for line in shown.partition("GROUP_NAME")[2].splitlines()[1:]:
        words = line.partition("(")[0].split()  # IBM's LSF puts the group's administrators last, in brackets
        if words:
            groups[words[0]] = [_EVERYTHING] if words[1:2] == [_EVERYTHING] else words[1:]
    return groups


@dataclass(frozen=True)
class Hosts:
    """The hosts that have slots, and the members of each host group."""

    by_name: Mapping[str, HostKind]
    groups: Mapping[str, Sequence[str]]

    def kinds(
        self, words: Sequence[str], host_slots: Optional[float], processor_slots: Optional[float]
    ) -> tuple[HostKind, ...]:
        """Return each kind of host that a queue's HOSTS names, with no more slots than the queue may use there.

        `host_slots` and `processor_slots` are the queue's HJOB_LIMIT and PJOB_LIMIT.
        """
        included, excluded = set[str](), set[str]()
        for word in words or [_EVERYTHING]:
            name = re.sub(r"/?(\+\d*|!)?$", "", word)  # a group ends in a slash, and may have a preference
            if name.startswith("~"):
                excluded.update(self._members(name[1:]))
            else:
                included.update(self._members(name))
        # A name that is not known, such as a host of another cluster, stands for a host of unknown size.
        kinds = dict.fromkeys(self.by_name.get(name, HostKind()) for name in sorted(included - excluded))
        return tuple(dict.fromkeys(_within(kind, host_slots, processor_slots) for kind in kinds if kind.cpus != 0))

    def _members(self, name: str) -> Sequence[str]:
        members = self.groups.get(name, [name])
        return list(self.by_name) if any(each in _EVERY_HOST for each in members) else members


def _within(kind: HostKind, host_slots: Optional[float], processor_slots: Optional[float]) -> HostKind:
    by_processors = math.ceil(processor_slots * kind.cpus) if processor_slots and kind.cpus else None
    limits = [int(slots) for slots in (kind.cpus, host_slots, by_processors) if slots]
    return replace(kind, cpus=min(limits, default=None))


def parse_hosts(lshosts: str, bhosts: str, bmgroup: str, unit_mib: int) -> Hosts:
    """Parse `lshosts -w`, `bhosts -w` and `bmgroup -r -w`. Raises ValueError."""
    facts = {row["HOST_NAME"]: row for row in rows(lshosts, "HOST_NAME")}
    by_name = {}
    for row in rows(bhosts, "HOST_NAME"):
        if row["HOST_NAME"] == "lost_and_found":  # where LSF keeps the jobs of hosts that were removed
            continue
        own = facts.get(row["HOST_NAME"], {})
        size = own.get("maxmem", "-")  # LSF does not know that of a host which is down
        slots = [int(row[column]) for column in ("MAX", "JL/U") if row.get(column, "").isdecimal()]
        features = re.findall(r"[\w.-]+", " ".join(own.get(name, "") for name in ("type", "model", "RESOURCES")))
        by_name[row["HOST_NAME"]] = HostKind(
            memory_mib=None if size == "-" else int(parse_size(size, unit_mib).mib),
            cpus=min(slots, default=None),
            features=tuple(features),
        )
    return Hosts(by_name, parse_groups(bmgroup))


def parse_queues(shown: str, unit_mib: int, hosts: Hosts) -> tuple[KnownQueue, ...]:
    """Parse `bqueues -l`. `unit_mib` is the size of a bare number in a resource requirement."""
    queues = []
    for name, text in entries(shown, "QUEUE"):
        queue, slots = _parse_entry("queue", name, text, unit_mib), _slot_limits(text)
        of_slots = [
            Bound(f"{setting} of queue {name}", "cpus", Per.WRITTEN, most=int(slots[column]))
            for column, setting in _SLOT_LIMITS.items()
            if column in slots
        ]
        kinds = hosts.kinds(field(text, "HOSTS").split(), slots.get("JL/H"), slots.get("JL/P"))
        is_default = bool(_DEFAULT.search(text))
        queues.append(replace(queue, default=is_default, bounds=(*queue.bounds, *of_slots), hosts=kinds))
    return tuple(queues)


def parse_applications(shown: str, unit_mib: int, default: Optional[str]) -> tuple[KnownQueue, ...]:
    """Parse `bapp -l`. `default` is the profile of a job that names none."""
    return tuple(
        replace(_parse_entry("application", name, text, unit_mib), default=name == default)
        for name, text in entries(shown, "APPLICATION NAME")
    )


def _parse_entry(kind: str, name: str, text: str, unit_mib: int) -> KnownQueue:
    """Return what a queue or a profile allows and gives. One that cannot be understood comes back as unread."""
    title = f"{kind} {name}"
    text = re.split(r"^(?:PARAMETERS/)?STATISTICS", text, maxsplit=1, flags=re.M)[-1]  # past its free description
    try:
        before, _, after = text.rpartition("MAXIMUM LIMITS:")
        defaults, maxima = _limits(before), _limits(after)
        task_bounds, default_tasks = _tasks(title, maxima, field(text, "JOB_SIZE_LIST"))
        of_memory, requirement = _reservations(title, text, unit_mib, is_queue=kind == "queue")
        default_limit = defaults.get("MEMLIMIT")
        return KnownQueue(
            name=name,
            bounds=(*task_bounds, *of_memory, *_maxima(title, maxima)),
            default_walltime_s=_seconds(defaults.get("RUNLIMIT") or maxima.get("RUNLIMIT")),
            requirement=requirement,
            default_tasks=default_tasks,
            default_limit_mib=math.ceil(parse_size(default_limit, _KIB).mib) if default_limit else None,
            starter=_starter(field(text, "JOB_STARTER")),
        )
    except (ValueError, Unreadable) as error:
        reason = f"jobfit cannot read the limits of {title}: {error}"
        return KnownQueue(name, unread=Unread(reason, "Report this to jobfit's maintainers, with LSF's own listing"))


def _starter(line: str) -> Starter:
    if not line:
        return Starter.NONE
    if not re.search(r"jobstarter|--attach \$\$", line):
        return Starter.OTHER
    return Starter.SHOWS_SLOTS if "--exports" in line else Starter.PLAIN


def _limits(text: str) -> dict[str, str]:
    """Return the text of each limit by its name, from a listing in which LSF prints names above their values.

    A row with no limit on memory, run time or tasks is skipped. Raises ValueError if another row cannot be read.
    """
    limits: dict[str, str] = {}
    for line, values in _LIMIT_ROWS.findall(text):
        names = line.split()
        if _WANTED_LIMITS.isdisjoint(names):
            continue
        # A value can have several words, and the columns do not always line up.
        pattern = " +".join(_TASK_VALUES if name in _TASK_LIMITS else _LIMIT_VALUE for name in names)
        found = re.fullmatch(pattern, values.strip())
        if found is None:
            raise ValueError(f'{" ".join(names)} is "{" ".join(values.split())}"')
        limits.update(zip(names, found.groups()))
    return limits


def _maxima(title: str, maxima: Mapping[str, str]) -> Iterator[Bound]:
    if "MEMLIMIT" in maxima:
        size = parse_size(maxima["MEMLIMIT"], _KIB)
        yield Bound(f"MEMLIMIT of {title}", "limit_mib", Per.WRITTEN, most=int(size.mib), margin=int(size.margin_mib))
    if "RUNLIMIT" in maxima:
        yield Bound(f"RUNLIMIT of {title}", "walltime_s", most=_seconds(maxima["RUNLIMIT"]))


def _tasks(title: str, maxima: Mapping[str, str], size_list: str) -> tuple[list[Bound], Optional[int]]:
    """Return the bounds on a job's tasks, and the number that it gets if it names none. Raises ValueError."""
    bounds, default = [], None
    for setting in _TASK_LIMITS:
        if setting in maxima:
            # They are "[minimum [default]] maximum", and with no default the minimum serves as one.
            *lower, most = map(int, maxima[setting].split())
            least, default = (lower[0], lower[-1]) if lower else (None, None)
            bounds.append(Bound(f"{setting} of {title}", "cpus", Per.WRITTEN, least=least, most=most))
    if not re.fullmatch(r"[\d ]*", size_list, re.A):
        raise ValueError(f'JOB_SIZE_LIST is "{size_list}"')
    if sizes := tuple(map(int, size_list.split())):
        bounds.append(Bound(f"JOB_SIZE_LIST of {title}", "cpus", Per.WRITTEN, sizes=sizes))
        default = sizes[0]
    return bounds, default


def _reservations(title: str, text: str, unit_mib: int, *, is_queue: bool) -> tuple[list[Bound], str]:
    """Return the bounds on a job's rusage[mem], and the RES_REQ that is in force. Raises ValueError or Unreadable."""
    requirement = field(text, "RES_REQ").strip('"')
    resreq = parse_resreq(requirement, unit_mib)
    if resreq.no_total and re.search(r"\bmem *=", requirement):
        raise ValueError(f"its RES_REQ has no single amount of memory ({resreq.no_total})")
    if ranged := re.search(r"\bmem *=([^\]]*)", field(text, "RESRSV_LIMIT")):
        *lower, most = (parse_size(size.strip(), unit_mib).mib for size in ranged[1].split(","))
        least = lower[0] if lower else 0
        bound = Bound(f"RESRSV_LIMIT of {title}", "reservation_mib", Per.WRITTEN, math.ceil(least) or None, int(most))
        is_ignored = resreq.memory and not least <= resreq.memory.mib <= most
        return [bound], "" if is_ignored else requirement
    if resreq.memory and is_queue:  # a profile's is only a default
        return [Bound(f"RES_REQ of {title}", "reservation_mib", Per.WRITTEN, most=int(resreq.memory.mib))], requirement
    return [], requirement


def _slot_limits(text: str) -> dict[str, float]:
    """Return the numbers in a queue's row of statistics, by their columns' names."""
    found = re.search(r"^ *(PRIO .*)\n(.*)", text, re.M)
    cells = zip(found[1].split(), found[2].split()) if found else ()
    return {name: float(cell) for name, cell in cells if re.fullmatch(_NUMBER, cell)}


def _seconds(minutes: Optional[str]) -> Optional[int]:
    return round(float(minutes.removesuffix("min")) * 60) if minutes else None


def parse_users(busers: str, bugroup: str) -> tuple[UserBounds, ...]:
    """Return the lowest MAX_JOBS that holds for each user, from `busers all` and `bugroup -r -w`. Raises ValueError."""
    groups = parse_groups(bugroup)
    own: dict[str, list[Bound]] = {}
    of_groups: dict[str, list[Bound]] = {}
    for row in rows(busers, "USER/GROUP"):
        name, slots = row["USER/GROUP"].rstrip("/"), row.get("MAX", "-")
        bounds = [Bound(f"MAX_JOBS of {name}", "cpus", Per.WRITTEN, most=int(slots))] if slots.isdecimal() else []
        if name in groups:
            for member in groups[name]:
                of_groups.setdefault(member, []).extend(bounds)
        else:
            own[ANY_USER if name == "default" else name] = bounds
    of_everybody, by_default = of_groups.pop(_EVERYTHING, []), own.get(ANY_USER, [])

    def lowest(user: str) -> UserBounds:
        bounds = [*own.get(user, by_default), *of_groups.get(user, []), *of_everybody]
        return UserBounds(user, tuple(sorted(bounds, key=lambda bound: bound.most or 0)[:1]))

    others = lowest(ANY_USER)
    named = (lowest(user) for user in sorted({*own, *of_groups}))
    return (others, *(each for each in named if _slots(each) != _slots(others)))


def _slots(user: UserBounds) -> list[object]:
    return [bound.most for bound in user.bounds]

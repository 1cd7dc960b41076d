"""Reads and edits LSF's resource requirements and -gpu in place, so that all else in them stays as typed."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple, Optional, Union

from esub.request import Unreadable, distinct_names
from jobcore.site.model import LsfSite
from jobcore.units import MIB, unit_bytes

Mib = Union[int, Fraction]  # fractions are slow, and seldom needed
MAX_LENGTH = 8192
_SECTION = re.compile(r"""\b([a-z]+)\s*\[((?:[^\]\['"]|'[^']*'|"[^"]*")*)\]""")
_SIZE = r"(\d{1,15}\.?\d{0,15}|\.\d{1,15})(?:([KMGTPEZ])B?)?"
_MEM_NAME = re.compile(r"(?<![\w.])mem\s*(?:=|$|[:,|])")
_MEM = re.compile(rf"(?<![\w.])mem\s*=\s*(?P<size>{_SIZE})(?:/(?P<per>task|job|host))?(?=\s*(?:$|[:,|]))")
_THRESHOLD = re.compile(rf"(?<![\w.])mem\s*>=?\s*(?P<size>{_SIZE})(?=\s*(?:$|[&|)]))")
_HOST_SIZE = re.compile(rf"maxmem\s*>=?\s*(?P<size>{_SIZE})")
_TIMING = re.compile(r"\b(?:duration|decay)\s*=")
_NOT_LICENCES = re.compile(
    r"mem|swp|swap|tmp|scratch\w*|duration|decay|threshold|n?gpu\w*|g(?:model|mem|tile|link|vendor)|nvlink|mig"
    r"|io|pg|ut|it|r\d+[sm]"
)
_USED = re.compile(r"(?<![\w.@-])([A-Za-z_][\w.@-]*)\s*=\s*(\d{1,9})")
_FEATURE_TERM = re.compile(r"(?:\w+\s*==\s*)?'?([\w.-]+)'?")

_GPUS_IN_OPTION = re.compile(r"(?<![\w.])num\s*=\s*(?P<count>\d{1,9})(?:\s*/\s*(?P<per>task|host))?", re.I)
_GPUS_IN_RUSAGE = re.compile(
    r"(?<![\w.])ngpus_(?:physical|shared|excl_p|excl_t)\s*=\s*(?P<count>\d{1,9})(?:\.0*)?(?:/(?P<per>task|host|job))?"
)
_GPU_MODEL = re.compile(r"(?<![\w.])gmodel\s*=\s*([\w.]+)")  # what follows a hyphen or # is the size of its memory


@dataclass(frozen=True)
class Memory:
    """The `mem=` of a rusage section."""

    mib: Mib  # as written, before it is multiplied by tasks or hosts
    per: Optional[str]
    suffixed: bool


@dataclass(frozen=True)
class ResReq:
    """A requirement as typed, with what jobfit reads from it."""

    text: str
    unit_mib: int
    memory: Optional[Memory] = None
    no_total: Optional[str] = None  # why no single amount of memory can be given
    one_host: bool = False
    tile: Optional[int] = None
    other_span: bool = False
    cores_per_task: int = 1
    holds_licence: bool = False
    features: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    why_fixed: Optional[str] = None  # why memory cannot be written into it
    constraint: Optional[str] = None  # its select, less the thresholds, in Slurm's notation
    licences: tuple[tuple[str, int], ...] = ()
    why_closed: Optional[str] = None  # why no feature or licence can be added to it


@functools.lru_cache(maxsize=1024)
def parse_resreq(text: str, unit_mib: int) -> ResReq:
    """Parse a requirement. `unit_mib` is the size of a bare number in it. Raises Unreadable."""
    if len(text) > MAX_LENGTH:
        raise Unreadable(f"the resource requirement is longer than {MAX_LENGTH} characters")
    if "{" in text:
        licence = any(_holds_licence(body) for body in _bodies(text, "rusage"))
        compound = "a compound or alternative requirement"
        return ResReq(text, unit_mib, no_total=compound, holds_licence=licence, why_closed=f"it has {compound}")
    if re.search(r"[\]\[]", _SECTION.sub("", text)):
        raise Unreadable("the resource requirement has unbalanced brackets")
    usages, span = _bodies(text, "rusage"), ":".join(_bodies(text, "span"))
    memory, no_total = _memory(usages, unit_mib)
    tile = re.fullmatch(r"\s*ptile\s*=\s*([1-9]\d{0,8})\s*", span)
    one_host = bool(re.fullmatch(r"\s*hosts\s*=\s*1\s*", span))
    cores = re.search(r"\b(?:core|thread)\s*\(\s*([1-9]\d{0,4})[^*]*$", " ".join(_bodies(text, "affinity")))
    terms = [term for start, end in _selections(text) for term in _conjuncts(text[start:end])]
    return ResReq(
        text=text,
        unit_mib=unit_mib,
        memory=memory,
        no_total=no_total,
        one_host=one_host,
        tile=int(tile[1]) if tile else None,
        other_span=bool(span.strip()) and not one_host and not tile,
        cores_per_task=int(cores[1]) if cores else 1,
        holds_licence=any(map(_holds_licence, usages)),
        features=tuple(match[1] for term in terms if (match := _FEATURE_TERM.fullmatch(term))),
        hosts=tuple(match[1] for term in terms if (match := re.fullmatch(r"hname\s*==\s*'?([\w.-]+)'?", term))),
        why_fixed=_why_fixed(text, usages, memory),
        constraint=_constraint(text),
        licences=_licences(usages),
        why_closed=_why_fixed(text, [], memory) or ("it has alternatives" if "||" in "".join(usages) else None),
    )


def _constraint(text: str) -> Optional[str]:
    selections = [text[start:end].strip() for start, end in _selections(text) if text[start:end].strip()]
    terms = [term for each in selections for term in _outer_terms(each)]
    named = [match[1] if (match := _FEATURE_TERM.fullmatch(term.strip("() \t"))) else term for term in terms]
    kept = [re.sub(r"\s+|([&|])\1", r"\1", term) for term in named if not re.search("[<>]", term)]
    return "&".join(kept) or None


def _outer_terms(expression: str) -> list[str]:
    """Return the terms that && joins outside any brackets. Alternatives become one term, in brackets."""
    terms, depth, start = [], 0, 0
    for mark in re.finditer(r"[()]|&&|\|\|", expression):
        depth += {"(": 1, ")": -1}.get(mark[0], 0)
        if not depth and mark[0] == "||":
            return [f"({expression})"]
        if not depth and mark[0] == "&&":
            terms.append(expression[start : mark.start()].strip())
            start = mark.end()
    return [*terms, expression[start:].strip()]


def _licences(usages: list[str]) -> tuple[tuple[str, int], ...]:
    found = _USED.findall(":".join(usages))
    return tuple({name: int(count) for name, count in found if not _NOT_LICENCES.fullmatch(name)}.items())


def _bodies(text: str, name: str) -> list[str]:
    return [section[2] for section in _SECTION.finditer(text) if section[1] == name]


def _selections(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each select expression. Text outside any section is one too."""
    position = 0
    for section in _SECTION.finditer(text):
        yield position, section.start()
        if section[1] == "select":
            yield section.span(2)
        position = section.end()
    yield position, len(text)


def _conjuncts(expression: str) -> list[str]:
    if "||" in expression or re.search(r"!\s*\(", expression):
        return []
    return [term.strip("() \t") for term in expression.split("&&")]


def _holds_licence(usage: str) -> bool:
    return any(not _NOT_LICENCES.fullmatch(name) for name in re.findall(r"\b([A-Za-z_][\w.-]*)\s*=", usage))


@functools.lru_cache(maxsize=1024)
def _size_mib(size: str, unit_mib: int) -> Mib:
    digits = size.rstrip("KMGTPEZB")
    return whole_if_exact(
        Fraction(digits) * (unit_mib if digits == size else Fraction(unit_bytes(size[len(digits)]), MIB))
    )


def whole_if_exact(mib: Fraction) -> Mib:
    """Return a size as an int where that loses nothing."""
    return mib.numerator if mib.denominator == 1 else mib


def _memory(usages: list[str], unit_mib: int) -> tuple[Optional[Memory], Optional[str]]:
    stating = [usage for usage in usages if _MEM_NAME.search(usage)]
    if not stating:
        return None, None
    if len(stating) > 1:
        return None, "memory is reserved in more than one rusage section"
    amounts = set()
    for branch in stating[0].split("||"):
        items = list(_MEM.finditer(branch))
        if len(items) != len(_MEM_NAME.findall(branch)) or len(items) > 1:
            return None, "the reservation has several phases, or is not a plain amount"
        size = items[0]["size"] if items else ""
        amounts.add(Memory(_size_mib(size, unit_mib), items[0]["per"], size[-1].isalpha()) if items else None)
    if len({amount and (amount.mib, amount.per) for amount in amounts}) > 1:
        return None, "the alternatives reserve different amounts of memory"
    return max(filter(None, amounts), key=lambda amount: amount.suffixed), None


def _why_fixed(text: str, usages: list[str], memory: Optional[Memory]) -> Optional[str]:
    if '"' in text and "'" in text:
        return "LSF cannot read back a requirement with double quotes"
    if memory is None and usages and _TIMING.search(usages[0]) and "," not in usages[0].strip(", "):
        return "memory added to its rusage would take on the duration of another resource"
    return None


def with_memory(resreq: ResReq, mib: int, mirrors: dict[Mib, int]) -> str:
    """Reserve `mib`. A `select[mem>N]` whose N is a key of `mirrors` follows, or the job would still wait for N."""
    size = _format(mib, resreq.unit_mib, bool(resreq.memory and resreq.memory.suffixed))
    return _with_size(resreq, _edit_thresholds(resreq, mirrors), size)


def with_default_memory(resreq: ResReq, default: Memory) -> str:
    """Return the text of a requirement that reserves no memory, with the reservation of a queue or profile in it."""
    size = _format(math.ceil(default.mib), resreq.unit_mib, default.suffixed)
    return _with_size(resreq, resreq.text, f"{size}/{default.per}" if default.per else size)


def _with_size(resreq: ResReq, text: str, size: str) -> str:
    sections = [section for section in _SECTION.finditer(text) if section[1] == "rusage"]
    if not sections:
        return f"{text} rusage[mem={size}]".lstrip()
    section = next((section for section in sections if _MEM.search(section[2])), sections[0])
    if resreq.memory:
        body = _MEM.sub(lambda item: replace_group(item, "size", size), section[2])
    else:
        joint = "," if _TIMING.search(section[2]) else ":"
        body = "||".join(f"mem={size}{joint}{branch}".rstrip(":, ") for branch in section[2].split("||"))
    return text[: section.start(2)] + body + text[section.end(2) :]


def without_memory(resreq: ResReq, mirrors: set[Mib]) -> str:
    """Return the text with no reservation, and without the select thresholds that only repeat one of `mirrors`."""

    def edit(section: re.Match[str]) -> str:
        body = section[2]
        if section[1] == "rusage" and _MEM.search(body):
            branches = [",".join(filter(None, map(_drop_memory, branch.split(",")))) for branch in body.split("||")]
            body = "||".join(branches) if all(branches) else ""  # an empty alternative is always satisfied
        elif section[1] == "select" and "||" not in body:
            body = "&&".join(term for term in body.split("&&") if not mirrored(term.strip())).strip()
        if body == section[2]:
            return section[0]
        return replace_group(section, 2, body) if body else ""

    def mirrored(term: str) -> bool:
        match = _THRESHOLD.fullmatch(term)
        return bool(match and _size_mib(match["size"], resreq.unit_mib) in mirrors)

    return _SECTION.sub(edit, resreq.text).strip()


def with_span(text: str, body: str) -> str:
    """Return the text with this body in its span section."""
    section = next((section for section in _SECTION.finditer(text) if section[1] == "span"), None)
    if section is None:
        return f"{text} span[{body}]".lstrip()
    return text[: section.start(2)] + body + text[section.end(2) :]


def with_selection(text: str, feature: str) -> str:
    """Return the text with a select that needs this feature as well."""
    start, end = next(((a, z) for a, z in _selections(text) if text[a:z].strip()), (0, 0))
    if start == end:
        return f"select[{feature}] {text}".strip()
    own = text[start:end].strip()
    start = text.index(own, start)
    return f"{text[:start]}{' && '.join(_outer_terms(own))} && {feature}{text[start + len(own) :]}"


def with_least_host(text: str, mib: int, unit_mib: int) -> str:
    """Return the text with a select that keeps the job off every host of less memory, unless it has one."""
    terms = [term for start, end in _selections(text) for term in _outer_terms(text[start:end])]
    sizes = [found["size"] for term in terms if (found := _HOST_SIZE.fullmatch(term))]
    if any(_size_mib(size, unit_mib) >= mib for size in sizes):
        return text
    return with_selection(text, f"maxmem>={_format(mib, unit_mib, suffixed=False)}")


def with_usage(text: str, name: str, count: int) -> str:
    """Return the text with so many of this resource in its rusage."""
    sections = [section for section in _SECTION.finditer(text) if section[1] == "rusage"]
    if not sections:
        return f"{text} rusage[{name}={count}]".lstrip()
    for section in sections:
        for used in _USED.finditer(text, *section.span(2)):
            if used[1] == name:
                return f"{text[: used.start(2)]}{count}{text[used.end(2) :]}"
    body = sections[0][2].strip()
    joint = "," if _TIMING.search(body) else ":"  # so that it takes on no other resource's duration
    return text[: sections[0].start(2)] + f"{body}{joint}{name}={count}".lstrip(joint) + text[sections[0].end(2) :]


def _drop_memory(group: str) -> str:
    items = [item for item in group.split(":") if not _MEM.search(item)]
    return ":".join(items) if any(item.strip() and not _TIMING.search(item) for item in items) else ""


def _edit_thresholds(resreq: ResReq, mirrors: dict[Mib, int]) -> str:
    text = resreq.text
    for start, end in _thresholds(text):
        size = text[start:end]
        if (mib := mirrors.get(_size_mib(size, resreq.unit_mib))) is not None:
            text = text[:start] + _format(mib, resreq.unit_mib, size[-1].isalpha()) + text[end:]
    return text


@functools.lru_cache(maxsize=256)
def _thresholds(text: str) -> list[tuple[int, int]]:
    """Return the start and end of each N in a `select[mem>N]`, the last first."""
    return [
        (start + found.start("size"), start + found.end("size"))
        for start, end in _selections(text)
        for found in _THRESHOLD.finditer(text[start:end])
    ][::-1]


def replace_group(match: re.Match[str], group: str | int, text: str) -> str:
    """Return the matched text with `text` in place of one group."""
    return match[0][: match.start(group) - match.start()] + text + match[0][match.end(group) - match.start() :]


def _format(mib: int, unit_mib: int, suffixed: bool) -> str:
    if suffixed:
        return f"{mib}MB"
    return f"{Decimal(mib) / unit_mib:f}" if mib % unit_mib else str(mib // unit_mib)


def bare_unit_mib(unit: str) -> int:
    """Return the MiB of a bare number in a requirement. Under KB, LSF's unset default, those are still in MB."""
    return max(unit_bytes(unit[0]) // MIB, 1)


def bare_amount(mib: float, lsf: LsfSite) -> str:
    """Return the size in the site's unit, rounded up."""
    units = mib / bare_unit_mib(lsf.unit)
    return f"{math.ceil(units * 1024) / 1024:.10f}".rstrip("0").rstrip(".")


def reserved_amount(host_mib: int, tasks: int, lsf: LsfSite) -> str:
    """Return the `rusage[mem]` that reserves `host_mib` on a host that runs `tasks` of the job's tasks."""
    return bare_amount(host_mib / (tasks if lsf.reserve_per == "task" else 1), lsf)


class Gpus(NamedTuple):
    """A request for GPUs as it is written, before it is multiplied by hosts or tasks."""

    each: int
    per: str  # job, host or task
    types: tuple[str, ...]
    alternatives: bool = False


def read_gpus(option: Optional[str], requirement: str, reserve_per: str) -> Optional[Gpus]:
    """Return a job's GPUs, or None. `option` is the text of -gpu, which by default means one for each host."""
    if option is None and "ngpus_" not in requirement:
        return None
    types = distinct_names(_GPU_MODEL.findall(f"{option or ''} {requirement}"))
    found = list(_GPUS_IN_OPTION.finditer(option or "")) or list(_GPUS_IN_RUSAGE.finditer(requirement))
    default = reserve_per if reserve_per == "task" or (found and found[0].re is _GPUS_IN_RUSAGE) else "host"
    if not found:
        return None if option is None else Gpus(1, default, types)
    most = max(found, key=lambda entry: int(entry["count"]))
    gpus = Gpus(int(most["count"]), (most["per"] or default).lower(), types, len(found) > 1 or "{" in requirement)
    return gpus if gpus.each else None


def has_gpus_in_rusage(option: Optional[str], requirement: str) -> bool:
    """Return whether the number of GPUs is in the requirement, and not in -gpu."""
    return not _GPUS_IN_OPTION.search(option or "") and bool(_GPUS_IN_RUSAGE.search(requirement))


def with_gpus(requirement: str, each: int) -> str:
    return _GPUS_IN_RUSAGE.sub(lambda entry: replace_group(entry, "count", str(each)), requirement)


def gpu_option_with(option: str, each: int) -> str:
    if _GPUS_IN_OPTION.search(option):
        return _GPUS_IN_OPTION.sub(lambda entry: replace_group(entry, "count", str(each)), option)
    return ":".join(filter(None, [f"num={each}", option.strip("- ")]))

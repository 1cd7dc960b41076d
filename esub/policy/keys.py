"""The keys of a rule: the conditions under `match` and `unless`, and the actions that say what the rule does."""

from __future__ import annotations

import re
from typing import Any, Optional, TypeVar, Union

from esub.policy.model import (
    ABSENT_WORD,
    GIVEN_KEYS,
    MATCH_FIELDS,
    RANGE_KEYS,
    Cpus,
    Idle,
    IdleOf,
    Match,
    MemoryLimit,
    Multiple,
    Off,
    Range,
    Ranges,
    Reservation,
    ResidentCap,
    Sharing,
    Then,
    TimeEstimate,
    Walltime,
    Word,
)
from esub.request import OPTIONS
from jobcache.learning.samples import WINDOW
from jobcore import units
from jobcore.schedulers import traits
from jobcore.site import strict_yaml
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
    several,
    text_like,
    then,
    word_or,
    words,
)
from jobcore.site.strict_yaml import Node
from jobcore.tag import IoLimit

AMOUNTS = {"cpus": COUNT, "memory": SIZE, "hosts": COUNT, "walltime": DURATION, "gpus": COUNT}
_ALWAYS_GIVEN = ("user", "group", "name", "command", "scheduler")  # so "absent" is a name like any other

T = TypeVar("T")
W = TypeVar("W", bound=Word)
OFF_WORDS = ("off", "no", "false", "none", "unlimited")
_MULTIPLE = text_like("^[0-9.]+ ?[xX]$", "2x")
REFUSED = "The site does not take such a job."  # for `reject: true` with no message
_MAX_TEXT = 1000


def refuse_commas(node: Node) -> None:
    """Refuse `a, b` outside brackets, which YAML takes for one name."""
    if isinstance(node.value, str) and re.fullmatch(r"[\w.*-]+(, ?[\w.*-]+)+", node.value):
        raise node.error(f'"{node.value}" would be one name; for several, write [{node.value}]')


def _patterns(patterns: tuple[str, ...], node: Node) -> tuple[str, ...]:
    refuse_commas(node)
    for pattern in patterns:
        if pattern.startswith("!"):
            raise node.error(f'"{pattern}" would match only a name that starts with "!"; put it under `unless`')
        if pattern.count("*") > 8:
            raise node.error("a pattern may hold at most 8 stars; split it")
    return patterns


def _range(amount: Shape[int]) -> Shape[Range]:
    """Return the shape of a range: {min, max}, or one amount that is both."""
    ends = mapping({"min": Key("low", amount, "Included"), "max": Key("high", amount, "Included")})

    def read(node: Node) -> Range:
        if isinstance(node.value, str) and node.value[:1].isdigit():
            return Range(amount.read(node), amount.read(node))
        if not isinstance(node.value, dict) or not node.value:
            raise node.error("write a range with min, max or both, such as {min: 2, max: 8}, or absent")
        return Range(**ends.read(node))

    return Shape(read, either({**ends.schema, "type": "object", "minProperties": 1}, amount.schema))


def _or_none(count: Node) -> int:
    return 0 if count.value == "0" else count.count()


_NUMBER = Shape(_or_none, either({"const": 0}, COUNT.schema))


def _ranges(key: str) -> Shape[tuple[Optional[Range], ...]]:
    amount = AMOUNTS[key] if key in ("memory", "walltime") else _NUMBER
    return several(word_or(_range(amount), (ABSENT_WORD,), None))


def _granted(fields: dict[str, tuple[Optional[Range], ...]], node: Node) -> Ranges:
    if not fields or any(None in ranges for ranges in fields.values()):
        raise node.error("write ranges here, such as {memory: {max: 64GiB}}")
    return tuple((key, tuple(filter(None, ranges))) for key, ranges in fields.items())


def _match(fields: dict[str, Any], node: Node) -> Match:
    if node.value is None:
        raise node.error("it is empty, so every job would match; fill it in, or leave it out")
    own = {key: fields.pop(key) for key in (*MATCH_FIELDS, "interactive", "granted") if key in fields}
    ranges = {key: fields.pop(key) for key in RANGE_KEYS if key in fields}
    texts = {**{key: own.get(key, ()) for key in MATCH_FIELDS if key not in _ALWAYS_GIVEN}, **fields}
    absent = [key for key, patterns in texts.items() if ABSENT_WORD in map(str.lower, patterns)]
    absent += [key for key, each in ranges.items() if None in each]
    if any(each and 0 in (each.low, each.high) for each in ranges.get("gpus", ())):
        absent.append("gpus")
    return Match(
        **own,
        texts=tuple(fields.items()),
        ranges=tuple((key, tuple(filter(None, each))) for key, each in ranges.items() if any(each)),
        absent=tuple(absent),
    )


_PATTERNS = then(TEXTS, _patterns)
_TRUTH = then(BOOLEAN, lambda value, node: (str(value).lower(),))
_PATTERN_HELP = {
    "user": "The submitter",
    "group": "Any of the submitter's groups",
    "queue": "The queue or partition, as named or by default",
    "project": "The project or account that the job names",
    "name": "The job's name",
    "command": "A program's name, or it with its arguments",
    "qos": "The QOS that the job names",
    "gpu_type": "The model of GPU that the job names",
    "constraint": "A feature in its constraint or select, or all of that",
    "licences": "The name of a licence that it asks for",
    "workdir": "Its working directory",
    **dict.fromkeys(OPTIONS, "The scheduler's option of this kind"),
}
_GRANTED = mapping({key: Key(key, _ranges(key), "Once the job is sized") for key in AMOUNTS})
MATCH = then(
    mapping(
        {
            **{key: Key(key, _PATTERNS, text) for key, text in _PATTERN_HELP.items()},
            **{key: Key(key, _ranges(key), "As asked, for the whole job") for key in RANGE_KEYS},
            "scheduler": Key(
                "scheduler",
                Shape(lambda node: (node.choice(*traits.REGISTRY),), choice(*traits.REGISTRY).schema),
                "Whose job it is",
            ),
            "interactive": Key("interactive", BOOLEAN, "srun, salloc or bsub -I"),
            "exclusive": Key("exclusive", word_or(_TRUTH, (ABSENT_WORD,), ("false",)), "Whether it has whole nodes"),
            "update": Key("update", _TRUTH, "true for bmod and scontrol update, false for a submission"),
            "given": Key("given", several(choice(*GIVEN_KEYS)), "Options of which the user typed at least one"),
            "granted": Key("granted", then(_GRANTED, _granted), "For a rule that only sets or warns"),
        }
    ),
    _match,
)


def _or_off(shape: Shape[T]) -> Shape[Union[T, Off]]:
    return word_or(shape, OFF_WORDS, Off.OFF)


def _word(kind: type[W]) -> Shape[W]:
    return then(choice(*(word.value for word in kind)), lambda word, node: kind(word))


def _word_or_size(kind: type[W]) -> Shape[Union[W, int]]:
    allowed = [word.value for word in kind]

    def read(node: Node) -> Union[W, int]:
        value = node.word_or_mib(*allowed)
        return value if isinstance(value, int) else kind(value)

    return Shape(read, either(words(*allowed), SIZE.schema))


def _min_runs(runs: int, node: Node) -> int:
    if runs > WINDOW:
        raise node.error(f"only the latest {WINDOW} runs are sure to count, so write {WINDOW} or less")
    return runs


def _never_below(node: Node) -> Union[int, float]:
    if re.fullmatch(r"[\d.]+", node.text()):
        raise node.error("write a share of the request, such as 2%, or a size with its unit, such as 100MiB")
    return node.share() if node.text().endswith("%") else node.mib()


def _multiple(node: Node) -> Optional[Multiple]:
    match = re.fullmatch(r"(\d{1,3}(?:\.\d+)?) ?x", node.text(), re.I | re.A)
    return Multiple(match[1]) if match else None


def _raise(node: Node) -> Multiple:
    if (multiple := _multiple(node)) is None or multiple <= 1:
        raise node.error("give the most that a request may grow, such as 2x, or off")
    return multiple


def _ratio(fields: dict[str, object], node: Node) -> dict[str, object]:
    if not fields:
        raise node.error("write it like {memory_per_cpu: 1GiB} or {cpus_per_gpu: 8}")
    return fields


def _idle(fields: dict[str, Any], node: Node) -> Idle:
    if not {"of", "after_s"} <= fields.keys():
        raise node.error("it needs `of` and `after`, like {of: gpus, after: 1h, then: mail}")
    return Idle(**fields)


def _ceiling(node: Node) -> Union[int, Multiple]:
    if (multiple := _multiple(node)) is not None:
        if multiple < 1:
            raise node.error("a ceiling below the request would kill jobs that keep to it; use 1x or more")
        return multiple
    if not node.text()[:1].isdigit():
        raise node.error(f'"{node.text()}" is not a ceiling; write a size, a multiple such as 1.5x, or off')
    return node.mib()


def _template(node: Node, *names: str) -> str:
    """Read text that may hold only these placeholders."""
    for name in re.findall(r"\{(\w*)\}", node.text()):
        if name not in names:
            raise node.error(f'unknown placeholder "{{{name}}}"; {strict_yaml.suggest(name, names)}')
    return node.text()


def _refuse_what_lsf_cuts(node: Node) -> None:
    if re.search(r'["\n\r\0]', node.text()):
        raise node.error("LSF cuts a value at a double quote or a line break; remove it")


def _variable(name: str, text: str, node: Node) -> tuple[str, str]:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.A) or name.startswith("JOBFIT_"):
        raise node.error("a variable's name takes letters, digits and _, and must not start with JOBFIT_")
    _refuse_what_lsf_cuts(node)
    return name, _template(node, "decision", "user")


def _bounds(side: str) -> dict[str, Key]:
    return {
        "cpus": Key(f"{side}_cpus", _or_off(COUNT), "Of the whole job"),
        "memory": Key(f"{side}_memory_mib", _or_off(SIZE), "Of the whole job"),
        "hosts": Key(f"{side}_hosts", _or_off(COUNT), "Nodes"),
        "walltime": Key(f"{side}_walltime_s", _or_off(DURATION), "The time limit"),
        "gpus": Key(f"{side}_gpus", _or_off(COUNT), "Of the whole job"),
    }


_DEFAULTS = {
    "cpus": Key("default_cpus", COUNT, "Of the whole job"),
    "memory": Key("default_memory_mib", SIZE, "Of the whole job"),
    "walltime": Key("default_walltime_s", DURATION, "The time limit"),
}
_RATIO = {
    "memory_per_cpu": Key("memory_per_cpu_mib", SIZE, "Raises CPUs or memory, whichever is short"),
    "cpus_per_gpu": Key("cpus_per_gpu", _or_off(COUNT), "Raises the CPUs of a job that has GPUs"),
}
_MAX = {**_bounds("max"), "processes": Key("max_processes", _or_off(COUNT), "Held by the job's cgroup")}
_RATE = Shape(lambda node: node.parse(lambda text: units.parse_bytes(text.removesuffix("/s"))), {"type": "string"})
_IO = {
    "read": Key("read_bps", _RATE, "Such as 50MiB/s"),
    "write": Key("write_bps", _RATE, "Such as 50MiB/s"),
    "read_iops": Key("read_iops", COUNT, "Operations a second"),
    "write_iops": Key("write_iops", COUNT, "Operations a second"),
}
_IDLE = {
    "of": Key("of", _word(IdleOf), "What has to be idle"),
    "after": Key("after_s", DURATION, "For how long"),
    "then": Key("then", _word(Then), "cancel mails a warning first, and waits as long again"),
}
_SHARE_OR_NONE = word_or(SHARE, OFF_WORDS, 0.0)
_SIGNATURE = Shape(lambda node: _template(node, "name", "program", "project", "queue"), TEXT.schema)

ENVIRONMENT = named(TEXT, _variable)
ACTIONS = {  # each key names a field of Actions
    "defaults": Key(None, mapping(_DEFAULTS), "For a job that gives none"),
    "reservation": Key("reservation", _word_or_size(Reservation), "The memory that the scheduler sets aside"),
    "ratio": Key(
        None, word_or(then(mapping(_RATIO), _ratio), OFF_WORDS, {"memory_per_cpu_mib": Off.OFF}), "The site's ratios"
    ),
    "memory_limit": Key("memory_limit", _word_or_size(MemoryLimit), "LSF's -M"),
    "ceiling": Key(
        "ceiling",
        _or_off(Shape(_ceiling, either(SIZE.schema, _MULTIPLE))),
        "The demand above which a job with no limit is killed",
    ),
    "resident_cap": Key(
        "resident_cap", word_or(_word_or_size(ResidentCap), OFF_WORDS, ResidentCap.OFF), "Pushes the rest to swap"
    ),
    "max": Key(None, mapping(_MAX), "Rejects a job that asks for more"),
    "min": Key(None, mapping(_bounds("min")), "Rejects a job that asks for less"),
    "io": Key("io", word_or(record(IoLimit, _IO), OFF_WORDS, IoLimit()), "For each local disk"),
    "exclusive_cpus": Key("exclusive_cpus", BOOLEAN, "CPUs to itself, where the scheduler does not bind"),
    "allow_opt_out": Key("allow_opt_out", BOOLEAN, "Whether a job may refuse learned values"),
    "signature": Key("signature", _SIGNATURE, "Names the kind of job"),
    "slowdown_budget": Key("slowdown_budget", SHARE, "How much less memory or fewer CPUs may slow a job"),
    "trials": Key("trial_share", _SHARE_OR_NONE, "The share of runs that try a lower value"),
    "raise_risky": Key("raise_risky", _or_off(Shape(_raise, _MULTIPLE)), "How far a high-risk job may be raised"),
    "control": Key("control_share", _SHARE_OR_NONE, "The share of jobs held back from learned values"),
    "resize_pending": Key("resize_pending", BOOLEAN, "Whether the steward resizes waiting jobs"),
    "follow_running": Key("follow_running", BOOLEAN, "Whether a running job's reservation follows its use"),
    "requeue": Key("requeue", BOOLEAN, "Consents to a requeue for every job, or forbids it"),
    "walltime": Key("walltime", _word(Walltime), "Whether a job gets a sequence of shorter requests"),
    "cpus": Key("cpus", _word(Cpus), "Whether a job gets a learned number of CPUs"),
    "time_estimate": Key("time_estimate", _word(TimeEstimate), "Whether backfill is told a predicted run time"),
    "min_runs": Key("min_runs", then(COUNT, _min_runs), "The good runs that a learned value needs"),
    "never_below": Key(
        "never_below",
        _or_off(Shape(_never_below, either(SHARE.schema, SIZE.schema))),
        "The least learned reservation",
    ),
    "from_family": Key("from_family", BOOLEAN, "Whether a new signature starts from its family"),
    "from_prior": Key("from_prior", BOOLEAN, "Whether a job of no known signature is sized from the prior"),
    "share": Key("share", _word(Sharing), "Whose runs count"),
    "idle": Key("idle", _or_off(then(mapping(_IDLE), _idle)), "What the steward does to a job that does nothing"),
}


def _value(pattern: str, expected: str, *placeholders: str) -> Shape[str]:
    def read(node: Node) -> str:
        _refuse_what_lsf_cuts(node)
        refuse_commas(node)
        text = _template(node, *placeholders) if placeholders else node.text()
        filled = re.sub(r"\{\w+\}", "x", text) if placeholders else text
        if not re.fullmatch(pattern, filled) or text.lower() == ABSENT_WORD or len(text) > _MAX_TEXT:
            raise node.error(f'"{text[:60]}" cannot be set here; write {expected}')
        return text

    return Shape(read, TEXT.schema)


def _one(shape: Shape[Any]) -> Shape[tuple[str, ...]]:
    return then(shape, lambda value, node: (str(value).lower() if isinstance(value, bool) else str(value),))


def _sets(fields: dict[str, tuple[str, ...]], node: Node) -> tuple[tuple[str, tuple[str, ...]], ...]:
    if not fields:
        raise node.error("write it like {queue: gpu}")
    return tuple(fields.items())


def _said(node: Node) -> str:
    text = node.text().strip()
    if not text or text.lower() in ("true", "yes", "on", "false", "no", "off"):
        raise node.error("write what the user is to read. To exempt some jobs from a rule, give that rule an `unless`")
    if len(text) > _MAX_TEXT:
        raise node.error(f"a message may have {_MAX_TEXT} characters; shorten it")
    return text


def _rejection(node: Node) -> Optional[str]:
    return REFUSED if node.text().lower() in ("true", "yes", "on") else _said(node)


_NAME = _value(r"[^\s,{}]+", "one name", "project", "user")
_COMMAND = _value(r".+", "a command", "user")
_LICENCE = _value(r"[\w.@-]+(:[1-9]\d{0,8})?", "a licence, such as matlab or matlab:2")
_SET = {
    "queue": Key("queue", several(_NAME), "One queue or partition, or a list of them"),
    "qos": Key("qos", _one(_NAME), "Slurm's QOS"),
    "project": Key("project", _one(_NAME), "The project or account. It may hold {project} and {user}"),
    "constraint": Key("constraint", several(_value(r"[\w.-]+", "a feature's name")), "Added to the job's own"),
    "licences": Key("licences", several(_LICENCE), "NAME or NAME:COUNT, beside the job's others"),
    "exclusive": Key("exclusive", _one(BOOLEAN), "Whether the job has whole nodes"),
    "app": Key("app", _one(_NAME), "LSF's application profile"),
    "wckey": Key("wckey", _one(_NAME), "Slurm's wckey"),
    "mail": Key("mail", _one(_NAME), "The address for the job's mail. It may hold {user}"),
    "advance_reservation": Key("advance_reservation", _one(_NAME), "Slurm's --reservation"),
    "switches": Key("switches", _one(COUNT), "Slurm's --switches"),
    "admin_comment": Key("admin_comment", _one(_value(r".+", "some text", "project", "user")), "Slurm's"),
    "pre_exec": Key("pre_exec", _one(_COMMAND), "LSF's -E"),
    "post_exec": Key("post_exec", _one(_COMMAND), "LSF's -Ep"),
}
ADMISSION = {  # each key names a field of Rule
    "set": Key("sets", then(mapping(_SET), _sets), "Where the job goes. It is applied first, once"),
    "require": Key("require", several(choice(*GIVEN_KEYS)), "Rejects a job that does not give all of these"),
    "reject": Key("reject", Shape(_rejection, TEXT.schema), "Rejects the job, with this text"),
    "warn": Key("warn", Shape(_said, {"type": "string"}), "Lets the job through, with this text on stderr"),
}

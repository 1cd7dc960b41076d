"""Translates between a Placement and the esub's parameters that say where a job goes."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from esub.lsf.syntax import resreq as grammar
from esub.lsf.syntax.parm import RES_REQ, RESET, Bare, Value
from esub.request import MAX_NAMES, Placement, Request, distinct_names, required_features
from esub.routing.moves import text_of
from jobcore.records import Move
from jobcore.schedulers.traits import LSF
from jobcore.site.model import Site

QUEUE, EXCLUSIVE = "LSB_SUB_QUEUE", "LSB_SUB_EXCLUSIVE"
IBM_POST_EXEC = "LSB_SUB3_POST_EXEC"
_OPTIONS = {
    "app": "LSB_SUB3_APP",
    "mail": "LSB_SUB_MAIL_USER",
    "pre_exec": "LSB_SUB_PRE_EXEC",
    "post_exec": "LSB_SUB_POST_EXEC",
}
NAMES = {
    **{"queue": QUEUE, "project": "LSB_SUB_PROJECT_NAME", "exclusive": EXCLUSIVE},
    **{"constraint": RES_REQ, "licences": RES_REQ, **_OPTIONS},
}
SPELLINGS = {
    **{"queue": "-q", "project": "-P", "constraint": '-R "select[FEATURE]"', "licences": '-R "rusage[LICENCE=1]"'},
    **{"exclusive": "-x", "app": "-app", "mail": "-u", "pre_exec": "-E", "post_exec": "-Ep", "cpus": "-n"},
    **{"memory": '-R "rusage[mem=SIZE]"', "hosts": '-R "span[hosts=1]"', "walltime": "-W", "gpus": '-gpu "num=1"'},
    **{"gpu_type": '-gpu "gmodel=TYPE"', "tasks": "-n", "host_list": "-m"},
}


def read_placement(
    parm: Mapping[str, str], resreq: grammar.ResReq, site: Site, environment: Mapping[str, str], later: Collection[str]
) -> Placement:
    """Read where a job goes. `later` are the parameters that an esub after jobfit's sets."""
    queues = parm.get(QUEUE) or environment.get("LSB_DEFAULTQUEUE") or _default_queues(parm, site)
    hosts = distinct_names(parm["LSB_SUB_HOSTS"].split()) if "LSB_SUB_HOSTS" in parm else ()
    named_hosts = tuple([re.sub(r"[+!].*", "", host) for host in hosts]) if 0 < len(hosts) < MAX_NAMES else ()
    options = [(key, parm[name][:1024]) for key, name in _OPTIONS.items() if parm.get(name)]
    if parm.get(IBM_POST_EXEC):
        options.append(("post_exec", parm[IBM_POST_EXEC][:1024]))
    fixed = [(key, "an esub that runs after jobfit's sets it") for key, name in NAMES.items() if name in later]
    if resreq.why_closed:
        fixed += [("constraint", resreq.why_closed), ("licences", resreq.why_closed)]
    return Placement(
        distinct_names(queues.split()),
        named_hosts or resreq.hosts,
        resreq.features,
        by_default=not parm.get(QUEUE),
        constraint=resreq.constraint,
        licences=resreq.licences,
        exclusive=parm.get(EXCLUSIVE) == "Y",
        options=tuple(options),
        fixed=tuple(fixed),
    )


def _default_queues(parm: Mapping[str, str], site: Site) -> str:
    """Return the queues in which a job that names none may land: by LSF's word, or else by that of site.yaml."""
    cluster = site.cluster(LSF.name)
    names = [queue.name for queue in cluster.queues if queue.default] if cluster else []
    if cluster and cluster.lsf_config and parm.get("LSB_SUB_INTERACTIVE") == "Y":
        names = list(cluster.lsf_config.interactive_queues) or names
    return " ".join(names) or site.default_queue or ""


def modifications(
    asked: Request, placed: Request, moves: tuple[Move, ...], requirement: str, *, ibm: bool
) -> dict[str, Value]:
    """Return the parameters that these moves change. `requirement` is -R with the other changes to it."""
    keys, place, text = [move.field for move in moves], placed.placement, requirement
    names = {**NAMES, "post_exec": IBM_POST_EXEC} if ibm else NAMES
    changes: dict[str, Value] = {names[key]: text_of(placed, key) or "" for key in keys if names[key] != RES_REQ}
    if "queue" in keys:
        changes[QUEUE] = " ".join(place.queues)
    if "exclusive" in keys:
        changes[EXCLUSIVE] = Bare("Y") if place.exclusive else RESET
    if "constraint" in keys:
        own = required_features(asked.placement.constraint or "")
        for feature in required_features(place.constraint or ""):
            if feature not in own:
                text = grammar.with_selection(text, feature)
    if "licences" in keys:
        for name, count in place.licences:
            if (name, count) not in asked.placement.licences:
                text = grammar.with_usage(text, name, count)
    if text != requirement:
        changes[RES_REQ] = text.replace('"', "'")
    return changes

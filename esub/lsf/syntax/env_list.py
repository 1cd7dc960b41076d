"""The list of `bsub -env`, which says which variables reach the job."""

from __future__ import annotations

import re
from collections.abc import Mapping

_PLAIN_VALUE = re.compile(r"""[^\s,'"\\]+""")


def with_variables(listed: str, variables: Mapping[str, str]) -> str:
    """Return the list, changed so that the job gets these variables too. The esub has also set each of them."""
    entries = [] if listed.strip().lower() == "none" else listed.rstrip(", ").split(",")
    passes_all = bool(entries) and entries[0].strip().lower() == "all"
    names = {entry.strip().partition("=")[0] for entry in entries}
    missing = [name for name, value in variables.items() if value and (not passes_all or f"~{name}" in names)]
    if not missing:
        return listed
    kept = [entry for entry in entries if entry.strip().lstrip("~") not in missing]
    if not passes_all:
        kept += [f"{name}={variables[name]}" if _PLAIN_VALUE.fullmatch(variables[name]) else name for name in missing]
    return ",".join(kept)

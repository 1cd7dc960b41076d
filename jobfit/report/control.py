"""Measures the saving as the difference between the control group and the jobs that could have been drawn for it."""

from __future__ import annotations

import math
from typing import Optional

from jobfit.output.views import Json
from jobfit.report.totals import NODE_HOURS, Row, Totals, has

# What is compared, as SQL over the reservation periods of one run.
_MEASURES = {
    "reserved_gibh": "total(kept_mib * hours) / 1024",
    "cost": f"total({NODE_HOURS}) * price",
    "wait_s": "total(wait_s)",
    "node_hours": f"total({NODE_HOURS})",
}
_SAVINGS = {"saved_node_hours": "node_hours", "saved_gibh": "reserved_gibh", "saved_money": "cost"}


def against_control(totals: Totals) -> Optional[Json]:
    """Return each arm's means, and the savings with their standard errors. None unless both arms have jobs."""
    if not all(totals.by((), ["jobs"], has(arm))[0]["jobs"] for arm in ("control", "enforced")):
        return None
    ours, theirs = _sums(totals, "enforced"), _sums(totals, "control")
    result: Json = {"enforced": _arm(ours), "control": _arm(theirs)}
    for key, name in _SAVINGS.items():
        count, means = ours[f"{name}_count"], (ours[name], theirs[name])
        errors = (_error(ours, name), _error(theirs, name))
        result[key] = None if None in means else count * (means[1] - means[0])
        result[f"{key}_error"] = None if None in errors else count * math.hypot(errors[0] or 0, errors[1] or 0)
    return result


def _sums(totals: Totals, arm: str) -> Row:
    of_run = [f"{has('killed_for_memory')} AS killed", *(f"{value} AS {name}" for name, value in _MEASURES.items())]
    of_arm = ["count(*) AS jobs", "sum(killed) AS killed"]
    for name in _MEASURES:
        of_arm += [f"count({name}) AS {name}_count", f"avg({name}) AS {name}", f"avg({name} * {name}) AS {name}_square"]
    return totals.priced_runs(", ".join(of_run), has(arm), ", ".join(of_arm))[0]


def _error(sums: Row, name: str) -> Optional[float]:
    """Return the standard error of a measure's mean, or None with fewer than two runs."""
    count = sums[f"{name}_count"]
    return math.sqrt(max(sums[f"{name}_square"] - sums[name] ** 2, 0) / (count - 1)) if count > 1 else None


def _arm(sums: Row) -> Json:
    return {
        **{name: sums[name] for name in ("jobs", "killed", *_MEASURES)},
        **{f"{name}_error": _error(sums, name) for name in _MEASURES},
    }

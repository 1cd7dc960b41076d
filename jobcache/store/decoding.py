"""Decodes what the store holds of a run, as any release may have written it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Optional

from jobcache.learning.samples import Sample, sample_of
from jobcore import bounds, codec
from jobcore.records import DecisionRecord, Run, Source

_OPENINGS = {
    Source.PREDICTED: "R_predict",
    Source.OPTIMAL: "R_opt",
    Source.PINNED: "pinned",
    Source.PROBED: "asked for",
}


def checked_history(run_json: str, decision_json: Optional[str]) -> tuple[Run, Optional[DecisionRecord]]:
    """Decode a run and its decision, and check their bounds, which release ab691ba did not do. Raises ValueError."""
    run = codec.loads(Run, run_json)
    bounds.check(run)
    return run, checked_decision(decision_json) if decision_json else None


def checked_decision(text: str) -> Optional[DecisionRecord]:
    """Decode a decision, or return None if it is out of bounds. Raises ValueError."""
    decision = codec.loads(DecisionRecord, text)
    return None if bounds.fault_of(decision) else upgraded(decision)


def upgraded(record: DecisionRecord) -> DecisionRecord:
    """Return a decision with the source of each learned value, which ab691ba stored only in the reason's words."""
    if record.notation or all(change.source for change in record.outcome.changes):
        return record
    changes = tuple(
        replace(change, source=next((kind for kind, text in _OPENINGS.items() if change.reason.startswith(text)), None))
        for change in record.outcome.changes
    )
    return replace(record, outcome=replace(record.outcome, changes=changes))


def decoded_samples(texts: Sequence[str]) -> list[Sample]:
    """Return the samples in these texts. A row of format 1 has the whole run in place of its sample."""
    rows = json.loads(f"[{','.join(texts)}]")
    return [Sample(*row) if isinstance(row, list) else sample_of(codec.decode(Run, row)) for row in rows]

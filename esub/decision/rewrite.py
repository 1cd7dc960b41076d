"""Records each change to a request as it is made, so that the explanation cannot drift from the decision."""

from __future__ import annotations

from typing import Optional

from esub.request import Request
from jobcore.codec import changed
from jobcore.records import Change, Source
from jobcore.resources import WORDS, Amount, MemoryBasis, number, times
from jobcore.units import round_up

_MEMORY = ("reservation_mib", "limit_mib")


class Rewrite:
    """A request while it is being rewritten. `now` holds the amounts so far."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.now = request.resources
        self.changes: list[Change] = []
        self.notes: list[str] = []
        self.cpus_note: Optional[str] = None  # the note on why sizing kept its CPUs
        self.memory_frees_nothing = False
        self.rejected_by: Optional[str] = None

    def frees_nothing(self, field: str, cause: str) -> None:
        """Note that the CPUs or the reservation went back to the request, since less would free no part of a node."""
        if field == "cpus":
            self.keep_cpus(cause)
        else:
            self.memory_frees_nothing = True
            self.notes.append(f"its memory is kept: {cause}")

    def keep_cpus(self, cause: str) -> None:
        """Note why the job gets no fewer CPUs."""
        self.cpus_note = f"its CPUs are kept: {cause}"
        self.notes.append(self.cpus_note)

    def memory_basis(self, field: str) -> Optional[MemoryBasis]:
        """Return how a memory field is written: for the job, or for each host, CPU or GPU."""
        return self.request.notation.reservation if field == "reservation_mib" else self.request.notation.limit

    def why_fixed(self, field: str) -> Optional[str]:
        """Return why this field cannot be changed, or None if it can."""
        if field != "walltime_s" and self.request.not_understood:
            return self.request.not_understood
        if field == "gpus" and not (number(self.now.gpus) and self.request.notation.gpus_each):
            return "it has no single number of GPUs"
        if field in _MEMORY:
            basis = self.memory_basis(field)
            if basis is None or basis.parts(self.now) is None:
                return "the number of hosts or tasks that it is divided over is unknown"
        return self.request.notation.why_fixed(field)

    def set(
        self, field: str, value: Amount, rule: str, reason: str, *, down: bool = False, source: Optional[Source] = None
    ) -> bool:
        """Change a field to the nearest value that can be written. Return False if it cannot be changed."""
        if value == getattr(self.now, field):
            return True
        if fixed := self.why_fixed(field):
            self.notes.append(f'{WORDS[field]} left alone by rule "{rule}": {fixed}')
            return False
        if isinstance(value, int):
            value = self._writable(field, value, down)
        self.record(field, value, rule, reason, source)
        if field in ("cpus", "hosts"):
            self.refit_memory(rule)
        if field == "hosts":
            self._count_gpus(rule)
        return True

    def record(self, field: str, value: Amount, rule: str, reason: str, source: Optional[Source] = None) -> None:
        """Change a field to exactly this value, whether or not it can be written."""
        before = getattr(self.now, field)
        if value != before:
            self.changes.append(Change(field, before, value, rule, reason, source))
            self.now = changed(self.now, **{field: value})

    def _writable(self, field: str, value: int, down: bool) -> int:
        if field in _MEMORY and (basis := self.memory_basis(field)):
            return basis.fit(value, self.now, down=down)
        notation = self.request.notation
        step = {"cpus": notation.cpu_step, "walltime_s": 60}.get(field, 1)
        if field == "gpus":
            step = notation.gpu_parts(self.request.resources, self.now)
        return max(value // step * step, step) if down else round_up(value, step)

    def _count_gpus(self, rule: str) -> None:
        notation = self.request.notation
        if notation.gpus_per_host and notation.gpus_each:
            self.record("gpus", times(notation.gpus_each, self.now.hosts), rule, "its GPUs are given for each host")

    def refit_memory(self, rule: str) -> None:
        """Round up each memory total that is written per task or host, so that the new count divides it."""
        for field in _MEMORY:
            total, basis = getattr(self.now, field), self.memory_basis(field)
            if basis and isinstance(total, int) and basis.parts(self.now) != basis.parts(self.request.resources):
                self.record(field, basis.fit(total, self.now), rule, "rounded up to divide evenly")

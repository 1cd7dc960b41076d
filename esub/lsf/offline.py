"""The esub's own decision while the submit service is down: the last good policy, and no learned values."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from esub.pipeline import Pipeline
from esub.scheduler.cluster_watch import with_clusters
from esub.settings import Settings, Sources, load_compiled
from esub.submit import answer
from esub.submitters import submitter_of
from jobcore.errors import InputError
from jobcore.hook_client import Fields, count_fault
from jobcore.service import wire

MAX_FRESH_BYTES = 32 << 10  # more YAML than this would not be read within the deadline


def offline_service(faults: str, compiled: str, site: str, policy: str) -> Callable[[Fields], Fields]:
    """Return a function that answers the esub's requests in this process. The arguments are paths."""
    pipeline = Pipeline(_settings(faults, Path(compiled), Sources(Path(site) if site else None, Path(policy))))
    submitter = submitter_of(os.getuid())

    def serve(request: Fields) -> Fields:
        answered = answer(pipeline, submitter, wire.from_fields(request))
        if answered.fault:
            count_fault(faults, answered.fault)
        return wire.to_fields(answered.reply)

    return serve


def _settings(faults: str, compiled: Path, sources: Sources) -> Settings:
    last_good, stamps = load_compiled(compiled), sources.stamps()
    if last_good is None:
        return sources.load()
    if last_good.stamps != stamps and sum(size for _, _, size in stamps) <= MAX_FRESH_BYTES:
        try:
            return with_clusters(sources.load(), last_good.site.clusters)
        except InputError:
            count_fault(faults, "broken-policy")
    return last_good

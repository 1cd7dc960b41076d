"""Looks a job up from inside the esub. The esub imports this module only for a bmod."""

from __future__ import annotations

import os
from collections.abc import Mapping

from jobcore import commands

_MAX_BYTES = 128 << 10


def show(job: bytes, environment: Mapping[bytes, bytes], patience_s: float) -> bytes:
    """Return what bjobs prints of a job, or nothing if it fails. bjobs runs with the user's own libraries."""
    own = {name: environment.get(b"JOBFIT_" + name, b"") for name in (b"LD_LIBRARY_PATH", b"LD_PRELOAD")}
    path = os.pathsep.encode().join(filter(None, [environment.get(b"LSF_BINDIR"), environment.get(b"PATH")]))
    try:
        done = commands.run([b"bjobs", b"-UF", job], patience_s, env={**environment, **own, b"PATH": path})
    except OSError:
        return b""
    return bytes(done.stdout[:_MAX_BYTES]).replace(b"\0", b"")

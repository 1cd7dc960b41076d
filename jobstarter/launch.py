"""Launches a sidecar where systemd does not: on one machine, or in a guest."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Sequence

from jobcore.hook_client import Fields, ask

_PASSED_ON = ("PATH", "LD_LIBRARY_PATH", "LSF_ENVDIR", "SLURM_CONF")  # so that it can ask the scheduler


def launch_and_ask(command: Sequence[str], socket: str, request: Fields, deadline_s: float) -> Fields:
    """Start a sidecar with `command`, send it the request once it listens, and return its reply.

    Only root and the owner of the socket's directory may do this. Of several sidecars started at once, one stays.
    """
    if not os.access(os.path.dirname(socket), os.W_OK):
        raise PermissionError(socket)
    end = time.monotonic() + deadline_s
    quiet = subprocess.DEVNULL
    # In a session of its own: LSF keeps a job running while any process of its group lives.
    environment = {name: os.environ[name] for name in _PASSED_ON if os.environ.get(name)}
    subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, cwd="/", env=environment, start_new_session=True)
    while True:
        try:
            return ask(socket, request, max(end - time.monotonic(), 0.1))
        except (FileNotFoundError, ConnectionRefusedError):
            if time.monotonic() > end:
                raise
            time.sleep(0.02)

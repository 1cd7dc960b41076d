"""Checks the sidecar for the scheduler's health check."""

import os
import sys

from jobcore.hook_client import ask

DEAD, CUT_OFF = 1, 3


def main(socket: str, deadline: str, tell: str = "") -> None:
    """Exit with DEAD if the sidecar does not answer.

    With `tell`, also exit with CUT_OFF if it cannot reach the shared directory. The hooks of earlier releases do not
    ask for that, since they drain the node on any failure.
    """
    try:
        reply = ask(socket, {b"op": b"ping"}, float(deadline))
    except OSError:
        sys.exit(DEAD)
    if tell and b"trouble" in reply:
        os.write(2, b"jobfit: the sidecar %b\n" % reply[b"trouble"])
        sys.exit(CUT_OFF)

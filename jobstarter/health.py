"""Checks that the sidecar answers, and exits with 1 if it does not."""

import sys

from jobcache.hook_client import ask


def main(socket: str, deadline: str) -> None:
    try:
        ask(socket, {b"op": b"ping"}, float(deadline))
    except OSError:
        sys.exit(1)

"""Whether the sidecar answers, as an exit status."""

import sys

from jobcache.hook_client import ask


def main(socket: str, deadline: str) -> None:
    try:
        ask(socket, {b"op": b"ping"}, float(deadline))
    except OSError:
        sys.exit(1)

"""EpilogSlurmctld's call to the steward. While it lasts the job is COMPLETING, and its dependants wait."""

import sys

from jobcore.hook_client import ask


def main(socket: str, deadline: str, job_id: str, why: str = "failed") -> None:
    """Tell the steward that a job has ended, and exit with 0 only if the steward has dealt with it."""
    try:
        reply = ask(socket, {b"op": b"ended", b"job": job_id.encode(), b"why": why.encode()}, float(deadline))
    except OSError:
        sys.exit(1)
    sys.exit(0 if reply.get(b"status") == b"ok" else 1)

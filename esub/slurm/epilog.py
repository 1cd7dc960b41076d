"""EpilogSlurmctld's call to the steward. While it lasts the job is COMPLETING, and its dependants wait."""

from jobcache.lean import ask


def main(socket: str, deadline: str, job_id: str) -> None:
    try:
        ask(socket, {b"op": b"ended", b"job": job_id.encode()}, float(deadline))
    except OSError:
        return

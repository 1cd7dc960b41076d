"""What lives on the shared filesystem, and each machine's local copies of it.

The load on that filesystem grows with the cluster as follows:

- Each submit service reads the key, the off switch and the manifest once a second, and every new segment. This is
  the first limit that a large site meets.
- Each sidecar reads the key and the off switch every 5 s. They seldom change, so the client's cache answers.
- A node ships at most one batch for each run, and one in 5 s when it is busy. A batch costs five operations.
- The collector rewrites at most 256 KiB a second of users' pages that are not full. Beyond that `why` lags, and
  learning does not.

A damaged file costs only what it holds. A batch's bad records are set aside and the others taken in; the snapshot is
published anew; a mirror is filled again; the steward leaves the jobs of a damaged ledger as they are; and a job whose
record in `following/` is lost keeps the reservation that it has.
"""

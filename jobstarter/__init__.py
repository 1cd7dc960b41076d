"""The run side: starter, sidecar, cgroups and guard. All knowledge of the kernel is here."""

import jobcache  # noqa: F401  (it serves the old names in _moved.py)

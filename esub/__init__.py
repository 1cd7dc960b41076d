"""The submit side: read a request, apply the policy, write the changes."""

import jobcache  # noqa: F401  (it serves the old names in _moved.py)

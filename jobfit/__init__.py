"""The jobfit command."""

import jobcache  # noqa: F401  (it serves the old names in _moved.py)

__version__ = "0.1.0"

"""Runs jobs under a sidecar for `run`, `tune` and `profile`."""

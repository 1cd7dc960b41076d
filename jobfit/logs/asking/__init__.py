"""Asks a running scheduler for its past jobs, its nodes and its settings, so that `replay --from` needs no file."""

"""Replays a trace of jobs on a cluster that need not exist."""

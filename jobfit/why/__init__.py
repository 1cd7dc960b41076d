"""Finds out what happened to one job, from jobfit's records and the scheduler's."""

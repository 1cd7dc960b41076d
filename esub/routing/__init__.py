"""Matches a job against the policy, and then moves, admits or rejects it."""

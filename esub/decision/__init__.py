"""Sizes a job with pure functions of its request, its rules, the site and its history. Start at `decide.decide`."""

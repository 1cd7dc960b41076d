"""Asks the running LSF for its settings, its queues and their limits, so that site.yaml need not state them."""

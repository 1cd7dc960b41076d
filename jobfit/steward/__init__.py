"""The steward: the only part that acts on other people's queued jobs."""

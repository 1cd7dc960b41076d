"""The steward: the only part of jobfit that changes jobs after their submission."""

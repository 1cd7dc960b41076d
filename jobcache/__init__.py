"""The history of jobs, and what is learned from it."""

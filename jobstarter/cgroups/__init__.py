"""Reads and writes cgroups, on v1 and v2 alike. Paths come from /proc and are never built from a job id."""

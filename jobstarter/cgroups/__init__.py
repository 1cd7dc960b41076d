"""A job's cgroup, whichever version the node runs. Paths come from /proc and are never built from a job id."""

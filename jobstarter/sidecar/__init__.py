"""The sidecar, one for each node, which registers jobs, watches them and reports their runs."""

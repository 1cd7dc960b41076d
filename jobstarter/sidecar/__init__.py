"""The sidecar, one for each node: its socket and its loop. The modules beside this one do the work."""

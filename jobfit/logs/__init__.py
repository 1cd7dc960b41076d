"""Reads past jobs and lists of nodes, from files or from a running scheduler."""

"""Reads a job's shell text, through its wrappers, launchers and scripts."""

"""Checks an admin's files, and writes the hooks."""

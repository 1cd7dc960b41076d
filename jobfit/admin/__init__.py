"""Checks an admin's policy and site file, and installs the hooks."""

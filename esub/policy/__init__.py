"""Reads the admin's policy, and finds the rules that match a job."""

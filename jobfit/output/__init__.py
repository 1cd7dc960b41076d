"""Writes what commands print and save."""

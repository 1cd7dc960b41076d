"""Implements the node side's interface for Slurm."""

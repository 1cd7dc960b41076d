"""Turns what is known of a job into its learned memory, CPUs and walltime."""

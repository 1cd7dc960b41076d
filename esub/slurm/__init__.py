"""Slurm: job descriptions as job_submit sees them, and the command lines that make them."""

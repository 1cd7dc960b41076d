"""What the node side knows of Slurm: a job's variables, its cgroups and limits, and slurmctld's answers."""

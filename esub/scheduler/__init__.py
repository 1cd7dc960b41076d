"""The submit side's interface to a scheduler. `esub.lsf` and `esub.slurm` implement it."""

"""How long a signature's jobs take, over all their attempts, and the walltime plan that the collector makes of that."""

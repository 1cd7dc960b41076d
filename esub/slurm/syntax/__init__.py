"""Parsers of the options of sbatch, srun and salloc, on a command line or in a script's header."""

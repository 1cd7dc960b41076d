"""Plans sequences of walltime requests for jobs that may be run again."""

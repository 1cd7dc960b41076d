"""What the node side knows of LSF: a job's variables, how it ends, and the commands that change it."""

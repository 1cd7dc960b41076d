"""Makes a wrong guess harmless: holds jobs, shares CPUs, closes the node, and credits the time that jobs lose."""

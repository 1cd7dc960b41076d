"""The commands. Each is a function of the context and the arguments, which returns the exit status."""

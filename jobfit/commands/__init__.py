"""One module for each command. Each has `execute(context, arguments)`, which returns the exit status."""

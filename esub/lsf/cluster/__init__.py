"""The commands and parsers by which jobfit learns an LSF cluster's hosts, queues and limits."""

"""What lives on the shared filesystem, and each machine's local copies of it."""

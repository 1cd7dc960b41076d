"""Past jobs from files: their formats, and their way into the store."""

"""The values and the plumbing that every part of jobfit shares: units, settings, records, tags and sockets."""

"""What the submit side and the run side share: units, settings, runs, the store and what is learned."""

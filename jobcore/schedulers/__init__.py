"""The registry of schedulers: how each behaves, and which modules hold all else that knows it."""

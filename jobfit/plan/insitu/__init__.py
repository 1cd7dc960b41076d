"""Splits nodes and cores between a simulation and its analyses. The model is jobfit's own: see `model`."""

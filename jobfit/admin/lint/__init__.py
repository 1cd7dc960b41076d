"""Finds the mistakes in a policy and a site file that each loads without error, for `jobfit check`."""

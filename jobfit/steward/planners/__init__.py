"""Pure functions from what the steward has observed to the changes that it is to make."""

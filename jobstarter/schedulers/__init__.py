"""The node side's interface to a scheduler. The modules in this folder implement it."""

"""The node side: starter, sidecar, cgroups and guard. All knowledge of the kernel is here."""

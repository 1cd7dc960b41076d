"""Acts on running jobs: cgroups, limits, resident caps, CPU sets, checkpoints and the guard."""

"""Acts on running jobs: cgroups, limits, resident caps, CPU sets, signals and the guard."""

"""The tools that work on past or imagined jobs: replay, simulation, procurement, walltime and in situ plans."""

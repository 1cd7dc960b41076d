# A simulation with two analyses, for `jobfit insitu --spec examples/insitu.yaml`. The figures are made up.
nodes: {count: 4, cores: 8, memory: 32GiB, transit_memory: 128GiB, bandwidth: 2GiB/s}
simulation: {work: 18s, memory: 80GiB}
analyses:
  - {name: slice, work: 6s, memory: 12GiB, input: 2GiB}
  - {name: cluster, work: 4s, memory: 100GiB, input: 1GiB}
iterations: 1000

# nodes
#   count           The nodes of both kinds together, up to 1,000,000.
#   cores, memory   What a job may have of one node: Slurm's CPUs and RealMemory, or LSF's slots and maxmem.
#   transit_memory  The memory of a node that runs only analyses. By default it is the same as the others'.
#   bandwidth       How fast such a node receives, in bytes a second.
#
# simulation, and each of the 1 to 40 analyses
#   work            The CPU time of one iteration, summed over all cores.
#   memory          Summed over all nodes.
#   name, input     For an analysis: its name, and the data that it takes from the simulation in one iteration.
#   pauses          For the simulation: true if it stops for the analyses in situ, which then use all its cores.
#   signature       A kind of job from `jobfit cache list`. Its recent good runs fill in the figures that you leave out:
#                   the median CPU time, the largest demand with no margin, and the median of the bytes read.
#   measured_iterations
#                   How many iterations each of those runs made. The default is 1.
#
# iterations        Optional. The time for so many iterations is printed too.
#
# With --json, the command prints:
#   period_s, bound_s, exact    The time between iterations, the least that any split could have, and whether they agree.
#   in_situ, in_transit         The analyses' names.
#   simulation_nodes, transit_nodes, helper_cores
#                               The split.
#   simulation_s, in_situ_s, in_transit_s, makespan_s
#                               Each part's time for one iteration, and the time for all iterations.
#   all_in_situ_s, all_in_transit_s
#                               The periods of those two splits, or null where one does not fit.
#   simulation, analyses        The figures that were used, with `measured` for those that came from runs.
#   requests                    For each scheduler, the words of its `command` and the lines of its `script`.
#   fits_with                   Only if nothing fits: the least `count`, `cores`, `memory_mib` or `transit_memory_mib`
#                               that would be enough alone. `period_s` is then null.

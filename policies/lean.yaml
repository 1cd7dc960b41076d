# The fewest node-hours: every job's memory and CPUs are sized, from its own runs or else from its user's other jobs.
# The steward also changes the reservation of a running job as its use changes.
mode: enforce
rules:
  - name: lean
    reservation: optimal
    cpus: predicted
    time_estimate: predicted
    slowdown_budget: 10%
    memory_limit: keep
    follow_running: true
    min_runs: 1
    never_below: 2%
    from_family: false
    from_prior: true
    share: project

examples:
  - submit: sbatch -c 8 --mem=32G --wrap ./solve
    granted: {cpus: 8, reservation: 32GiB}

# default.yaml in shadow mode: jobs are measured and decisions recorded, but no request is changed.
mode: shadow
rules:
  - name: learned-reservation
    reservation: optimal
    slowdown_budget: 10%
    memory_limit: keep

examples:
  - submit: sbatch -c 2 --mem=4G --wrap ./solve
    granted: {cpus: 2, reservation: 4GiB}

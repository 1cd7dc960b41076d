# Give each job the best reservation that its earlier runs support. Limits, CPUs and walltimes stay as asked.
mode: enforce
rules:
  - name: learned-reservation
    reservation: optimal
    slowdown_budget: 10%
    memory_limit: keep

examples:
  - submit: bsub -n 2 -M 4GB -R "rusage[mem=4GB]" ./solve
    granted: {cpus: 2, reservation: 4GiB, limit: 4GiB}

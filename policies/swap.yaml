# For nodes with swap: the best known reservation and no limit, so that the kernel decides which pages leave.
# A job then has no ceiling. Add `ceiling: 2x` to the rule to keep one.
mode: enforce
rules:
  - name: reservation-only
    reservation: optimal
    memory_limit: strip

examples:
  - submit: bsub -M 4GB -R "rusage[mem=4GB]" ./solve
    granted: {reservation: 4GiB, limit: absent}

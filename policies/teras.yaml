# The rules of SARA's Teras supercomputer (2002), on every queue: a job gets whole units of 1 CPU and 1 GiB on
# one host, and no memory limit.
mode: enforce
rules:
  - name: one-gigabyte-per-cpu
    ratio: {memory_per_cpu: 1GiB}
    memory_limit: strip
  - name: fits-one-host
    max: {hosts: 1, cpus: 256, walltime: 14d}
  - name: one-pvm-daemon-per-job
    environment: {PVM_VMID: "{decision}"}

examples:
  - submit: bsub -n 1 -M 16GB -R "rusage[mem=16GB]" ./solve
    granted: {cpus: 16, reservation: 16GiB, limit: absent, hosts: 1}
  - submit: bsub -n 8 ./solve
    granted: {cpus: 8, reservation: 8GiB, hosts: 1}
  - submit: sbatch --mem=16G --wrap ./solve
    granted: {cpus: 16, reservation: 16GiB}
  - submit: bsub -W 360:00 ./solve
    rejected: true

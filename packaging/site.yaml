# Facts about the cluster. `jobfit doctor` checks them, and `man 5 jobfit-site` explains each.

directories:
  state: /var/lib/jobfit
  run: /run/jobfit
  # A cluster needs this one: mode 700, owned by jobfit, which must have the same uid on every machine.
  # shared: /shared/jobfit

retention: 400d

# slurm: {user: slurm, directory: /opt/slurm/bin}

# server_types:
#   standard: {hosts: "node[001-120]", queues: [normal, long], memory: 256GiB, slots: 64, price_per_hour: 5.44}

directories: {state: /var/lib/jobfit, run: /run/jobfit, shared: /shared/jobfit}
deadlines: {submit: 30s, start: 60s}  # for emulation
steward: {interval: 5s}

"""The reference that ends a command's --help: its JSON keys, columns, metrics and limits."""

_UNITS = "In --json, null means unknown. The suffix _s means seconds, and _mib MiB."

WHY = f"""\
{_UNITS}
It has the keys of `explain --json`, and these:
  requested, at_submission, granted
      the request, jobfit's decision, and what the scheduler last set aside
  state
      waiting, running, suspended, completed, failed, cancelled, timed_out,
      out_of_memory, requeued, interrupted or unknown
  scheduler_state, waits_for, cancelled_by, exit_code, ending
      the details of that state
  usage, gpu_util_pct, gpu_mem_mib
      what was measured
  held_s, shared_s, credited_s
      time spent waiting for memory, lost to sharing CPUs, and added to the walltime
  timeline, cpu_timeline, gpu_timeline
      pairs of seconds and MiB, busy CPUs or percent
  now, idle_actions
      a running job as in `top`, and what was done about its idleness
  amendments, followed, changed_outside
      the steward's changes while it waited and while it ran, and others' changes
  other_attempts, other_runs
      its other array elements and attempts
  user, other_users_jobs, remarks
      its owner, other users' jobs with the same id, and advice"""

TOP = f"""\
{_UNITS}
It has two lists, jobs and nodes.
  a job
      job_id, user, uid, scheduler, decision_id, hosts, expected_hosts, started,
      elapsed_s, held_s, credited_s, and state: running, held or frozen
  its size
      asked_cpus, reserved_cpus, used_cpus, asked_mib, reserved_mib, used_mib,
      demand_mib, gpus, gpu_util_pct, gpu_mem_mib
  its idleness
      cpu_idle_s, gpu_idle_s, the longer of them as idle_s, and idle_actions
  a node
      host, cpus, used_cpus, memory_mib, used_mib, is_full, is_closed, interval_s
  both
      heard_s, the age of the report, and is_silent"""

REPORT = """\
Each attempt of a requeued job counts as a job. A wait runs from submission to
start, so it includes time on hold. Only their owner can read the page and the
CSV. After an upgrade, the first report on the collector's machine waits until
the figures of the older runs have been made.

GiB-hours are each job's memory times its run time. The hot set is scaled up from
the jobs that were sampled. Swap delay is a share of the jobs' elapsed time.

The CSV has a row for each user and project. A job that named no project counts
for its user's default. Text that a spreadsheet would run starts with '.
  jobs, wall_hours, cpu_hours, gib_hours, gpu_hours, node_hours
      as set aside
  unit_hours
      a job's hours times its CPUs or, if more, its memory in --unit-memory
  asked_cpu_hours, asked_gib_hours, asked_unit_hours, asked_node_hours
      as asked
  used_cpu_hours, measured_gpu_hours, used_gpu_hours, unused_node_hours
      as measured

--json has every number in full. held_s and shared_s are the time lost to
waiting for memory and to sharing CPUs, and credited_s is that added to limits.
A job's reason for not being lowered is one of these:
  too_few_runs
      its kind is new
  shadow, not_in_policy, control, raised
      the policy left it so
  no_sidecar, scheduler_limits, no_decision, no_request
      a node, a limit, a fault or a missing request was in the way
  after_failure, larger, given_back, sent_back, steps
      lowering it was not safe
  fits, frees_nothing, opted_out, changed_by_owner
      there was nothing to gain, or it was the user's choice
  cannot_learn, other
      its text gives the cause
A job's harm is one of these:
  killed
      at a ceiling that the policy set, on a full node while lowered or within
      its request, or at the scheduler's limit while lowered and below 90% of it
  timed_out
      on fewer CPUs, below its demand, or after losing time that was not credited
  sent_back
      its node requeued it after over a second of work
  frozen
      by the guard on a full node
  slowed
      by over 10% and a second, waiting for memory, swap or CPUs

The metrics are gauges over the period, named jobfit_*, and the counter
jobfit_faults_total. Each has a HELP line, which `--prometheus -` shows. At most
100 users, projects, queues and licences get a label."""

IMPORT = """\
A table's cells may be separated by commas, semicolons, |, tabs or spaces. Its
first 500 lines settle whether 1,234 has decimals, and how dates are written.
Jobs with no times run one after another, and a job listed twice counts once.

sacct's output needs JobID, State, MaxRSS and Elapsed. If its rows have been
reordered, they are sorted in $TMPDIR. That of bjobs needs jobid, stat, max_mem
and run_time. In SWF, a comment such as `; ExtraFields: nodes tasks gpus` names
the fields after the 18th.

A file may have 1,000,000 more blank lines than others, and 100,000 more bad rows
than good ones. In JSON, one job may have 256 MiB and 4,000,000 values, and the
file 10,000 different keys."""

CHECK = """\
A policy may have 10,000 rules, in 100 files of 1 MiB each. In site.yaml, one list
may name 20,000 hosts, and all together 100,000. A pattern counts as one host.
`jobfit schema` prints a JSON Schema of either file, for your editor."""

EPILOGS = {"why": WHY, "top": TOP, "report": REPORT, "import": IMPORT, "check": CHECK}

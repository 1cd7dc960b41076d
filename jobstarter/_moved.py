"""Where the released modules of jobstarter are now. `jobcache._old_names` reads this."""

MODULES = {
    "jobstarter.amendments": "jobstarter.sidecar.steward_changes",
    "jobstarter.attach": "jobstarter.control.attach",
    "jobstarter.capping": "jobstarter.control.resident_cap",
    "jobstarter.cgroups_v1": "jobstarter.cgroups.v1",
    "jobstarter.cgroups_v2": "jobstarter.cgroups.v2",
    "jobstarter.checkpointing": "jobstarter.control.checkpoint",
    "jobstarter.connector": "jobstarter.kernel.proc_connector",
    "jobstarter.cpusets": "jobstarter.control.cpusets",
    "jobstarter.demand": "jobstarter.measure.demand",
    "jobstarter.freezing": "jobstarter.cgroups.freezer",
    "jobstarter.guard": "jobstarter.control.guard",
    "jobstarter.hotsampler": "jobstarter.control.hotset_sampler",
    "jobstarter.hotset": "jobstarter.measure.hotset",
    "jobstarter.journal": "jobstarter.sidecar.journal",
    "jobstarter.netlink": "jobstarter.kernel.netlink",
    "jobstarter.ownership": "jobstarter.measure.ownership",
    "jobstarter.partition": "jobstarter.control.partition",
    "jobstarter.procfs": "jobstarter.kernel.procfs",
    "jobstarter.protection": "jobstarter.control.oom_priority",
    "jobstarter.report": "jobstarter.sidecar.run_record",
    "jobstarter.tally": "jobstarter.measure.counters",
    "jobstarter.taskstats": "jobstarter.kernel.taskstats",
    "jobstarter.thrashing": "jobstarter.control.thrashing",
    "jobstarter.ticket": "jobstarter.allocation",
    "jobstarter.timeline": "jobstarter.measure.timeline",
    "jobstarter.tracking": "jobstarter.measure.tracking",
}

# Names that a released module had, and that are now in another module than the rest of it.
SPLIT_OFF = {
    "jobstarter.ticket": {
        "issue": "jobstarter.schedulers",
        "ask_slurm": "jobstarter.schedulers.slurm.allocation",
        "with_slurm_memory": "jobstarter.schedulers.slurm.allocation",
    },
}

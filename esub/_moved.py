"""Where the released modules of esub are now. `jobcache._old_names` reads this."""

MODULES = {
    "esub.accounts": "esub.submitters",
    "esub.caps": "esub.decision.caps",
    "esub.client": "esub.scheduler.client",
    "esub.desk": "esub.pipeline",
    "esub.directives": "esub.scheduler.directives",
    "esub.draft": "esub.decision.rewrite",
    "esub.evidence": "esub.decision.sizing.memory",
    "esub.exchange": "esub.dispatch",
    "esub.history": "esub.queries",
    "esub.lsf.bsub": "esub.lsf.syntax.bsub",
    "esub.lsf.parm": "esub.lsf.syntax.parm",
    "esub.lsf.resreq": "esub.lsf.syntax.resreq",
    "esub.matching": "esub.policy.matching",
    "esub.optimal": "esub.decision.sizing.below_demand",
    "esub.past": "esub.scheduler.accounting",
    "esub.policy_file": "esub.policy.loader",
    "esub.probe": "esub.decision.probe",
    "esub.queue": "esub.scheduler.queue",
    "esub.reruns": "esub.decision.sizing.walltime",
    "esub.signature.kin": "esub.signature.imported",
    "esub.signature.shell": "esub.signature.reading.shell",
    "esub.signature.wrappers": "esub.signature.reading.wrappers",
    "esub.slurm.command_line": "esub.slurm.syntax.command_line",
    "esub.slurm.header": "esub.slurm.syntax.header",
    "esub.slurm.options": "esub.slurm.syntax.options",
}

# Names that a released module had, and that are now in another module than the rest of it.
SPLIT_OFF = {
    "esub.desk": {"OPT_OUT": "esub.decision.inputs"},
    "esub.evidence": {"unfit_shape": "esub.decision.eligibility"},
    "esub.exchange": {
        "ASKED": "esub.slurm.variables",
        "COMMENT": "esub.lsf.scheduler",
        "HINT": "esub.slurm.protocol",
        "OWN_MINUTES": "esub.slurm.protocol",
        "RESIZED": "esub.slurm.variables",
    },
    "esub.reruns": {"VARIABLE": "esub.decision.consent", "parse": "esub.decision.consent"},
}

"""Where the released modules of jobfit are now. `jobcache._old_names` reads this."""

MODULES = {
    "jobfit.counter": "jobfit.service_client",
    "jobfit.hooks": "jobfit.hook_templates",
    "jobfit.runner": "jobfit.local_run",
    "jobfit.submission": "jobfit.hook_emulation",
}

"""Where the released modules of jobcache are now. `jobcache._old_names` reads this."""

MODULES = {
    "jobcache.archive": "jobcache.store.reader",
    "jobcache.background": "jobcache.service.background",
    "jobcache.backup": "jobcache.store.backup",
    "jobcache.cells": "jobcache.tables.values",
    "jobcache.collector": "jobcache.store.collector",
    "jobcache.config": "jobcache.site.strict_yaml",
    "jobcache.durations": "jobcache.learning.walltime",
    "jobcache.faults": "jobcache.service.faults",
    "jobcache.hostlist": "jobcache.site.hostlist",
    "jobcache.key": "jobcache.shared_fs.site_key",
    "jobcache.lean": "jobcache.hook_client",
    "jobcache.ledger": "jobcache.shared_fs.ledger",
    "jobcache.lines": "jobcache.tables.lines",
    "jobcache.margin": "jobcache.learning.margin",
    "jobcache.merge": "jobcache.store.merge",
    "jobcache.mirror": "jobcache.shared_fs.mirror",
    "jobcache.optimum": "jobcache.learning.r_opt",
    "jobcache.places": "jobcache.site.paths",
    "jobcache.predict": "jobcache.learning.r_predict",
    "jobcache.presence": "jobcache.shared_fs.mount_check",
    "jobcache.schema": "jobcache.store.schema",
    "jobcache.sequences": "jobcache.learning.sequences",
    "jobcache.server": "jobcache.service.server",
    "jobcache.shipping": "jobcache.shared_fs.shipping",
    "jobcache.site_file": "jobcache.site.loader",
    "jobcache.snapshot": "jobcache.shared_fs.snapshot",
    "jobcache.spool": "jobcache.shared_fs.spool",
    "jobcache.switch": "jobcache.shared_fs.off_switch",
    "jobcache.table": "jobcache.tables.table",
    "jobcache.wire": "jobcache.service.wire",
}

# Names that a released module had, and that are now in another module than the rest of it.
SPLIT_OFF = {
    "jobcache.snapshot": {"publish": "jobcache.store.publish", "publish_learned": "jobcache.store.publish"},
}

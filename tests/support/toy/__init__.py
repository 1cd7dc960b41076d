"""A third scheduler, which shows that one needs only its own files and an entry in the registry.

    tsub [cpus=N] [mib=N] [minutes=N] [spread=HOSTS] [queue=Q] [project=P] [name=N] [host=H] [feature=F] -- COMMAND

Its jobs find their id in TOY_JOB_ID.
"""

from jobcore.schedulers.traits import Traits

TOY = Traits(
    name="toy",
    title="Toy",
    submit_side="support.toy.submit_side",
    node_side="support.toy.node_side",
    commands=("tsub",),
    reservation_is_optional=True,
)

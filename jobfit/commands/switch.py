"""jobfit off, and jobfit on"""

from __future__ import annotations

from argparse import Namespace

from jobcache import switch
from jobcache.errors import JobfitError
from jobfit import views
from jobfit.context import Context


def execute(context: Context, arguments: Namespace) -> int:
    if not context.owns_state:
        raise JobfitError(f"only root and the owner of {context.places.state} can switch jobfit {arguments.command}")
    off = arguments.command == "off"
    context.places.prepare()
    switch.turn(context.places, off=off)
    if arguments.json:
        views.print_json({"off": off})
    else:
        print(f"jobfit is {arguments.command} here. The services on other machines follow within 5 seconds.")
    return 0

"""The toy scheduler behind the submit side's interface."""

import os

from esub.request import Placement, Request, Work
from esub.scheduler.interface import Scheduler
from esub.scheduler.messages import Job, Submission
from jobcore.errors import JobfitError
from jobcore.resources import ABSENT, UNLIMITED, Notation, Resources
from jobcore.service.wire import prefixed
from support.toy import TOY


def read_request(message):
    options = prefixed(message, "option.")
    hosts = int(options.get("spread", 1))
    resources = Resources(
        cpus=int(options.get("cpus", hosts)),
        reservation_mib=int(options["mib"]) if "mib" in options else ABSENT,
        walltime_s=(int(options["minutes"]) * 60 or UNLIMITED) if "minutes" in options else ABSENT,
        hosts=hosts,
    )
    environment = tuple(prefixed(message, "env.").items())
    return Request(
        TOY.name,
        resources,
        Work(message["command"], cwd=message["cwd"], name=options.get("name", ""), environment=environment),
        Notation(cpus_stated="cpus" in options or "spread" in options),
        Placement(*(tuple(options.get(name, "").split()) for name in ("queue", "host", "feature"))),
        project=options.get("project"),
        interactive="interactive" in options,
    )


class ToyJob(Job):
    at_terminal = True

    def __init__(self, message):
        self.request = read_request(message)

    def write(self, result, actions):
        asked, granted = vars(self.request.resources), vars(result.outcome.granted)
        fields = {f"set.{name}": str(value) for name, value in granted.items() if value != asked[name]}
        return {**fields, **{f"env.{name}": value for name, value in result.environment.items()}}


class Toy(Scheduler):
    operations = (TOY.name,)

    def read(self, message, settings, user):
        return ToyJob(message)

    def read_command_line(self, words, site, environment, read_stdin):
        end = words.index("--")
        options = {f"option.{name}": value for name, _, value in (word.partition("=") for word in words[1:end])}
        message = {"op": TOY.name, "cwd": os.getcwd(), "command": " ".join(words[end + 1 :]), **options}
        return Submission((message,), tuple(words[end + 1 :]))

    def is_here(self, site):
        return False

    def queue(self, site):
        raise JobfitError("Toy keeps no queue")

    def client(self, site, options=()):
        raise JobfitError("Toy takes no job sets")


SCHEDULER = Toy()

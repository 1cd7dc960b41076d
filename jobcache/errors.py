"""The errors that reach a person as one line."""


class JobfitError(Exception):
    """A refusal or a failure whose message says where, what, and what to do."""

    exit_status = 1


class InputError(JobfitError):
    """A file or an argument is wrong."""

    exit_status = 2

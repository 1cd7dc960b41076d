"""The errors that reach a person as one line."""

from jobcore.masking import lines


class JobfitError(Exception):
    """A refusal or a failure whose message says where, what, and what to do."""

    exit_status = 1

    def __str__(self) -> str:
        """Return the message masked, with a line for each argument."""
        return str(lines(map(str, self.args)))


class InputError(JobfitError):
    """A file or an argument is wrong."""

    exit_status = 2

"""The jobfit command in this process, which is much quicker than starting one."""

import json

from jobfit.cli import dispatch


class Commands:
    def __init__(self, directory, capsys):
        self.directory, self._capsys = directory, capsys

    def file(self, name, text):
        (self.directory / name).write_text(text)
        return self.directory / name

    def __call__(self, *arguments, status=0):
        """Returns what it printed, as `out` and `err`."""
        self._capsys.readouterr()
        returned = dispatch(["--state", str(self.directory / "state"), "--policy", "default", *map(str, arguments)])
        printed = self._capsys.readouterr()
        assert returned == status, printed.err
        return printed

    def json(self, command, *arguments, **options):
        return json.loads(self(*command.split(), "--json", *arguments, **options).out)

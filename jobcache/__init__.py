"""What the submit side and the run side share: units, settings, runs, the store and what is learned."""

import sys


class _OldNames:
    """Finds a released module that has moved. Python asks this last, so only an import that would fail pays for it."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name.partition(".")[0] not in ("esub", "jobcache", "jobfit", "jobstarter") or "._" in name:
            return None
        from jobcache._old_names import spec_of

        return spec_of(name)


TYPE_CHECKING = False  # importing it from typing would double the hooks' start-up time
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

sys.meta_path.append(_OldNames())

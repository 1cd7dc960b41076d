"""Fuzzes one target with atheris, from `tests/`: python -m fuzz TARGET [SECONDS]

An input that crashes, or takes over five seconds, lands in fuzz/finds/, where the quick tests run it from then on.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["esub", "jobcache", "jobcore", "jobfit"]):
    from fuzz.targets import FINDS, SEEDS, TARGETS


def main(name, seconds="600"):
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate([*SEEDS[name], *(path.read_bytes() for path in FINDS.glob(f"{name}-*"))]):
            Path(corpus, str(number)).write_bytes(seed)
        options = [f"-max_total_time={seconds}", "-timeout=5", "-max_len=4096", f"-artifact_prefix={FINDS}/{name}-"]
        atheris.Setup([sys.argv[0], *options, corpus], TARGETS[name])
        atheris.Fuzz()


if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nThe targets are {', '.join(TARGETS)}.")
    main(*sys.argv[1:])

"""Builds workload.c: a static program whose memory, threads and reads are known exactly."""

import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("workload.c")
BINARY = Path(__file__).resolve().parents[2] / "build" / "workload"


def build():
    if not BINARY.exists() or BINARY.stat().st_mtime < SOURCE.stat().st_mtime:
        BINARY.parent.mkdir(exist_ok=True)
        subprocess.run(["cc", "-O1", "-Wall", "-static", "-pthread", "-o", BINARY, SOURCE], check=True)
    return str(BINARY)

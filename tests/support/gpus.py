"""Sets up the stand-in for NVML."""

import shutil
from pathlib import Path


def stand_in(directory, gpus):
    """Put `pynvml` with this many GPUs in a directory, which has to be on the sidecar's path."""
    directory.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).parent / "nvml/pynvml.py", directory)
    for number in range(gpus):
        (directory / f"gpu{number}").mkdir()
        (directory / f"gpu{number}").chmod(0o1777)
    return directory


def using(directory, gpu, mib, percent):
    """Return a shell command with which the shell that runs it uses a GPU."""
    return f"echo {mib} {percent} >{directory}/gpu{gpu}/$$"

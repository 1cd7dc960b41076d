"""A stand-in for nvidia-ml-py, written from NVML's documentation. Its GPUs are the folders gpu* beside it.

A process uses a GPU by writing "MIB PERCENT" to a file named by its pid in that folder. A file `mig` there puts the GPU
under MIG. Beside the folders, `hang` makes every call hang, and with no folder there is no driver.
"""

import os
import time
from pathlib import Path
from types import SimpleNamespace

HERE = Path(__file__).parent


class NVMLError(Exception):
    pass


def _gpus():
    while (HERE / "hang").exists():
        time.sleep(0.1)
    return sorted(HERE.glob("gpu*"))


def _processes(gpu):
    living = (path for path in gpu.glob("[0-9]*") if os.path.exists(f"/proc/{path.name}"))
    return {int(path.name): words for path in living if (words := list(map(int, path.read_text().split())))}


def nvmlInit():
    if not _gpus():
        raise NVMLError("Driver Not Loaded")


def nvmlDeviceGetCount():
    return len(_gpus())


def nvmlDeviceGetHandleByIndex(index):
    return _gpus()[index]


def nvmlDeviceGetUUID(gpu):
    return f"GPU-{gpu.name}"


def nvmlDeviceGetComputeRunningProcesses(gpu):
    is_mig = (gpu / "mig").exists()
    found = _processes(gpu).items()
    return [SimpleNamespace(pid=pid, usedGpuMemory=None if is_mig else mib << 20) for pid, (mib, _) in found]


def nvmlDeviceGetGraphicsRunningProcesses(gpu):
    return []


def nvmlDeviceGetUtilizationRates(gpu):
    if (gpu / "mig").exists():
        raise NVMLError("Not Supported")
    return SimpleNamespace(gpu=min(sum(percent for _, percent in _processes(gpu).values()), 100), memory=0)


def nvmlDeviceGetEncoderUtilization(gpu):
    raise NVMLError("Not Supported")


nvmlDeviceGetDecoderUtilization = nvmlDeviceGetEncoderUtilization


def nvmlDeviceGetProcessUtilization(gpu, since_us):
    busy = {pid: percent for pid, (_, percent) in _processes(gpu).items() if percent}
    if not busy:
        raise NVMLError("Not Found")
    return [SimpleNamespace(pid=pid, timeStamp=since_us + 1, smUtil=percent) for pid, percent in busy.items()]

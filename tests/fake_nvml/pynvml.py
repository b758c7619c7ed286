"""NVML as it answers on a machine with three cards, of which the second has fallen off the bus."""

from types import SimpleNamespace

PROCESSES = {}  # the bytes that each holds


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


def nvmlShutdown():
    pass


def nvmlDeviceGetCount():
    return 3


def nvmlDeviceGetHandleByIndex(index):
    if index == 1:
        raise NVMLError("GPU is lost")
    return index


def nvmlDeviceGetUUID(handle):
    return f"GPU-{handle}{handle}{handle}-fake"


def nvmlDeviceGetName(handle):
    return f"Card {handle}"


def nvmlDeviceGetHandleByUUID(uuid):
    return {"GPU-000-fake": 0, "GPU-222-fake": 2}[uuid]


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(total=80 * 2**30, used=sum(PROCESSES.values()))


def nvmlDeviceGetUtilizationRates(handle):
    return SimpleNamespace(gpu=87, memory=40)


def nvmlDeviceGetComputeRunningProcesses(handle):
    return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in PROCESSES.items()]

"""NVML as it answers on a machine with three cards, of which the second has fallen off the bus."""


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

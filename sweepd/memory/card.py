"""What NVML knows of the GPU that this process trains on. Whatever it cannot tell is None."""

import contextlib
import os
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

# A guess at what a CUDA context and its libraries hold, beside what PyTorch has reserved.
CONTEXT_BYTES = 768 * 2**20


@dataclass(frozen=True)
class Card:
    """Sizes are in bytes."""

    capacity: float
    used: float
    held_by_others: float
    utilization: float | None  # in percent


def cuda_in_use() -> ModuleType | None:
    """`torch.cuda`, once the training has started it. Starting it here would break it for forked children."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and cuda.is_initialized() else None


def read_card(device: Any = None) -> Card | None:
    if (cuda := cuda_in_use()) is None:
        return None
    import pynvml

    with contextlib.suppress(pynvml.NVMLError, AttributeError, RuntimeError):  # no driver, old torch, broken context
        pynvml.nvmlInit()
        try:
            # By UUID, since CUDA and NVML may count the cards in different orders.
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{cuda.get_device_properties(device).uuid}")
            return _read(pynvml, handle, cuda.memory_reserved(device))
        finally:
            pynvml.nvmlShutdown()
    return None


def _read(nvml: ModuleType, handle: Any, reserved: int) -> Card:
    memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    utilization, holders = None, {}
    with contextlib.suppress(nvml.NVMLError):
        utilization = nvml.nvmlDeviceGetUtilizationRates(handle).gpu
    with contextlib.suppress(nvml.NVMLError):
        holders = {each.pid: each.usedGpuMemory for each in nvml.nvmlDeviceGetComputeRunningProcesses(handle)}
    # In a container NVML gives the host's process ids, and under WSL no sizes.
    if holders.pop(os.getpid(), None):
        others = sum(filter(None, holders.values()))
    else:
        others = max(memory.used - reserved - CONTEXT_BYTES, 0)
    return Card(memory.total, memory.used, others, utilization)

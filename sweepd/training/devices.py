"""Where a training runs, how batches get there, and that device's random numbers."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn


def default_device(model: nn.Module) -> torch.device:
    current = next(model.parameters()).device
    return torch.device("cuda") if current.type == "cpu" and torch.cuda.is_available() else current


def to_device(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        moved = [to_device(item, device) for item in batch]
        return batch._make(moved) if hasattr(batch, "_make") else type(batch)(moved)
    return batch


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed dropout and augmentation inside the block, and leave the random state outside it as it was."""
    on_gpu = device.type == "cuda"
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if on_gpu else []):
            random.seed(int(seed))
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                with torch.cuda.device(device):
                    torch.cuda.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

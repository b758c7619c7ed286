"""Every batch has a seed of its own, so that it can be loaded anywhere, redone, or replayed, with the same draws."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


class Use:
    """What numbers are drawn for. Plain integers, since an Enum's lookups show on a small model."""

    ORDER = 1
    LOADING = 2
    FORWARD = 3
    EVALUATION = 4


def derive(seed: int, use: int, *place: int) -> int:
    return hash((seed, use, *place)) % 2**32  # Python salts the hashes of text, but not of numbers


def reseed(seed: int, device: torch.device | None = None) -> None:
    """Takes a few microseconds, and does not wait for the GPU."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def borrowed_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Leaves the random state outside the block as it was."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            reseed(seed % 2**32, device)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

"""Where a training runs, and how numbers come back from there."""

from collections.abc import Sequence

import torch
from torch import nn

from sweepd.errors import InputError

Scalar = float | torch.Tensor


def choose_device(wanted: torch.device | str | None, model: nn.Module) -> torch.device:
    current = next(model.parameters()).device
    try:
        device = torch.device(wanted or ("cuda" if current.type == "cpu" and torch.cuda.is_available() else current))
    except RuntimeError:
        raise InputError(f'`device` must be one such as "cpu" or "cuda:0", not {wanted!r}.') from None
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise InputError(f'`device` is "{device}", but PyTorch sees no GPU; check `nvidia-smi`, or use "cpu".')
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def reading_waits(device: torch.device) -> bool:
    """Whether reading a value from `device` waits for all the work queued there, and so leaves it idle."""
    return device.type != "cpu"


def read_back(values: Sequence[Scalar]) -> list[float]:
    """All of `values` in one transfer."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    numbers = iter(torch.stack(tensors).tolist() if tensors else ())
    return [next(numbers) if isinstance(value, torch.Tensor) else value for value in values]


def non_finite(value: torch.Tensor) -> torch.Tensor:
    """Exactly 1.0 or 0.0, as the fused optimizers need; `isfinite` would take twice as many kernels."""
    return (value - value).nan_to_num_(1.0).float()

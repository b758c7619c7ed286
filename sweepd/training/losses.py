"""Batch means and their weights."""

import math
from collections.abc import Callable
from typing import Any

import torch

from sweepd.errors import InputError

LossFunction = Callable[[Any, Any], torch.Tensor | tuple[torch.Tensor, Any]]


def mean_and_weight(result: Any, samples: int, source: str = "The loss function") -> tuple[Any, float]:
    """Read a `mean` or a `(mean, weight)`. With no weight, each sample counts once."""
    mean, weight = result if isinstance(result, tuple) and len(result) == 2 else (result, samples)
    weight = as_number(weight, source, "weight")
    if not 0 <= weight < math.inf:
        raise InputError(f"{source} gave a weight of {weight}; it must be a count, such as of the batch's tokens.")
    _require_one_number(mean, source, "mean")
    return mean, weight


def as_number(value: Any, source: str, role: str = "value") -> float:
    """A plain float, which holds on to no graph and no device memory."""
    _require_one_number(value, source, role)
    return float(value.item() if hasattr(value, "item") else value)


def _require_one_number(value: Any, source: str, role: str) -> None:
    if not hasattr(value, "__float__"):
        raise InputError(f"{source} gave a {type(value).__name__} as its {role}; it must give one number.")
    if math.prod(getattr(value, "shape", ())) != 1:
        raise InputError(f"{source} gave a {role} of shape {tuple(value.shape)}; reduce it, as with `.mean()`.")


class WeightedMean:
    def __init__(self) -> None:
        self.weight = 0.0
        self._total = 0.0

    def add(self, mean: float, weight: float) -> None:
        if weight:  # a batch with nothing in it to score has a mean of NaN
            self._total += mean * weight
            self.weight += weight

    @property
    def value(self) -> float:
        return self._total / self.weight if self.weight else math.nan

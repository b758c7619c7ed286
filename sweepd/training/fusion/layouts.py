"""Faster forms of two operations for a stack on the CPU, which together halve the time of a small MLP's passes.

A linear layer's output is stored with the samples innermost. Then its weight's gradient needs no transposing, and a
softmax over a few classes is vectorized across the samples.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode


class SamplesInnermost(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        faster = _linear if function is F.linear else _cross_entropy if function is F.cross_entropy else None
        result = faster(*arguments, **options or {}) if faster else None
        return function(*arguments, **options or {}) if result is None else result


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor | None:
    if (input.ndim, weight.ndim) != (2, 2) or not (bias is None or bias.shape == weight.shape[:1]):
        return None
    product = torch.mm(weight, input.t())
    return (product if bias is None else product.add_(bias.unsqueeze(1))).t()


def _cross_entropy(input: torch.Tensor, target: torch.Tensor, **options: Any) -> torch.Tensor | None:
    """For class indices and the default options. `vmap` would run the usual one in Python, as a dozen operations."""
    is_usual = options.get("reduction") == "mean" and not options.get("label_smoothing")
    is_usual = is_usual and all(options.get(name) is None for name in ("weight", "size_average", "reduce"))
    if not (is_usual and input.ndim == 2 and target.shape == input.shape[:1] and target.dtype == torch.int64):
        return None
    is_scored = target != options["ignore_index"]
    picked = input.t().log_softmax(0).gather(0, (target * is_scored).unsqueeze(0))
    return torch.where(is_scored, picked, 0).sum() / -torch.sum(is_scored)

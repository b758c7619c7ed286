"""Running statistics, which a forward pass changes even if its update is then skipped or redone."""

import torch
from torch import nn


class RunningStatistics:
    def __init__(self, model: nn.Module) -> None:
        self._modules = [each for each in model.modules() if each.training and hasattr(each, "running_mean")]
        self._buffers: list[torch.Tensor] = []
        self._saved: list[torch.Tensor] = []
        self._unmade: list[nn.Module] = []

    def save(self) -> None:
        if not self._modules:
            return
        self._unmade = [each for each in self._modules if nn.parameter.is_lazy(each.running_mean)]  # type: ignore[arg-type]
        self._buffers = [
            buffer for each in self._modules for buffer in each.buffers() if not nn.parameter.is_lazy(buffer)
        ]
        self._saved = [torch.empty_like(buffer) for buffer in self._buffers]
        if self._buffers:
            torch._foreach_copy_(self._saved, self._buffers)

    def restore(self, only_if: torch.Tensor | None = None) -> None:
        """`only_if` is a flag on the device, and is not read."""
        if not self._modules:
            return
        pairs = list(zip(self._buffers, self._saved, strict=True))
        for module in self._unmade:  # a lazy layer, which this update has made
            mean, variance = module.get_buffer("running_mean"), module.get_buffer("running_var")
            if not nn.parameter.is_lazy(mean):
                pairs += [(mean, torch.zeros_like(mean)), (variance, torch.ones_like(variance))]
        condition = None if only_if is None else only_if.bool()
        for buffer, saved in pairs:
            buffer.copy_(saved) if condition is None else torch.where(condition, saved, buffer, out=buffer)

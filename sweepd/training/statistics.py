"""Buffers such as running means, which a forward pass changes even if its update is then skipped or redone."""

import torch
from torch import nn

SMALL_BUFFER = 2**20  # elements; larger ones are masks and tables, which do not change


class RunningStatistics:
    def __init__(self, model: nn.Module) -> None:
        self._watched = [
            (module, name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if module.training and _may_change(module, name, buffer)
        ]
        self._saved: list[torch.Tensor | None] = []  # None for a lazy layer that has not run yet

    def save(self) -> None:
        buffers = (getattr(module, name) for module, name in self._watched)
        self._saved = [None if nn.parameter.is_lazy(buffer) else buffer.detach().clone() for buffer in buffers]

    def restore(self, only_if: torch.Tensor | None = None) -> None:
        """`only_if` is a flag on the device, and is not read."""
        if not self._saved:
            return
        condition = None if only_if is None else only_if.bool()
        for (module, name), saved in zip(self._watched, self._saved, strict=True):
            if nn.parameter.is_lazy(current := getattr(module, name)):
                continue
            buffer = current.detach()
            before = torch.full_like(buffer, name == "running_var") if saved is None else saved
            if (before.shape, before.dtype) == (buffer.shape, buffer.dtype):
                buffer.copy_(before) if condition is None else torch.where(condition, before, buffer, out=buffer)


def _may_change(module: nn.Module, name: str, buffer: torch.Tensor) -> bool:
    if hasattr(module, "running_mean"):
        return True
    is_stored = name not in getattr(module, "_non_persistent_buffers_set", ())
    is_plain = type(buffer) is torch.Tensor and buffer.layout == torch.strided and buffer.is_floating_point()
    return is_stored and is_plain and buffer.is_contiguous() and buffer.numel() <= SMALL_BUFFER

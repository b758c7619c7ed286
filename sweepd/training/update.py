"""One optimizer update: accumulate exactly, check, clip once, step."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sweepd.errors import InputError
from sweepd.training.losses import LossFunction, WeightedMean, mean_and_weight


@dataclass(frozen=True)
class Update:
    loss: float
    weight: float
    grad_norm: float  # before clipping

    @property
    def applied(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Updater:
    def __init__(
        self, model: nn.Module, loss: LossFunction, optimizer: torch.optim.Optimizer, clip_norm: float | None
    ) -> None:
        self._model = model
        self._loss = loss
        self._optimizer = optimizer
        self._clip_norm = clip_norm
        owned = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._parameters = list({id(parameter): parameter for parameter in [*model.parameters(), *owned]}.values())
        self._normalizers = [
            module
            for module in model.modules()
            if getattr(module, "running_mean", None) is not None and module.training
        ]
        self._clear_gradients()

    def update(self, batches: Iterable[tuple[Any, int]], samples: int) -> Update:
        """Step on one window, unless its loss or gradient is not finite: then nothing changes."""
        # A NaN forward pass poisons running statistics even when the step is skipped.
        statistics = [(buffer, buffer.clone()) for module in self._normalizers for buffer in module.buffers()]
        loss = self._accumulate(batches, samples)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        if loss.weight not in (0, samples):
            torch._foreach_mul_(gradients, samples / loss.weight)
        update = Update(loss.value, loss.weight, _total_norm(gradients))

        if update.applied:
            if self._clip_norm is not None and update.grad_norm > self._clip_norm:
                # With the epsilon of `clip_grad_norm_`, so that a plain loop gets the same weights.
                torch._foreach_mul_(gradients, self._clip_norm / (update.grad_norm + 1e-6))
            self._optimizer.step()
        else:
            for buffer, before in statistics:
                buffer.copy_(before)
        self._clear_gradients()
        return update

    def _accumulate(self, batches: Iterable[tuple[Any, int]], samples: int) -> WeightedMean:
        """The window's total weight is known only at its end, so the sample count stands in until then."""
        window = WeightedMean()
        for batch, size in batches:
            if size < samples and any(
                isinstance(module, nn.modules.batchnorm._BatchNorm) for module in self._normalizers
            ):
                warnings.warn(
                    "BatchNorm sees each batch alone, so accumulating is not the same as a larger batch.",
                    stacklevel=4,
                )
            mean, weight = mean_and_weight(self._loss(self._model, batch), size)
            if weight == 0:
                continue
            if not getattr(mean, "requires_grad", False):
                raise InputError(
                    "The loss has no gradient; return the tensor itself, without `.item()` or `.detach()`."
                )
            (mean * (weight / samples)).backward()
            window.add(mean.item(), weight)
        return window

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None


def _total_norm(gradients: list[torch.Tensor]) -> float:
    if not gradients:
        return 0.0
    dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
    norms = torch._foreach_norm(dense)
    return float(torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms])))

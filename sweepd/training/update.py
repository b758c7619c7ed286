"""One optimizer update: accumulate exactly, check, clip once, step."""

import math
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
        self._normalizers = [module for module in model.modules() if hasattr(module, "running_mean")]
        self._clear_gradients()

    def update(self, batches: Iterable[tuple[Any, int]], samples: int) -> Update:
        """Step on one window, unless its loss or gradient is not finite: then nothing changes."""
        # A NaN forward pass poisons running statistics even when the step is skipped.
        buffers = (buffer for module in self._normalizers for buffer in module.buffers())
        statistics = [(buffer, buffer.clone()) for buffer in buffers if not nn.parameter.is_lazy(buffer)]
        loss, expected_weight = self._accumulate(batches, samples)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        if gradients and loss.weight != expected_weight:
            torch._foreach_mul_(gradients, expected_weight / loss.weight)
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

    def _accumulate(self, batches: Iterable[tuple[Any, int]], samples: int) -> tuple[WeightedMean, float]:
        """Returns the window's loss, and the weight that its gradients have been divided by.

        The true total is known only at the end, so the first batch gives an estimate. That keeps each
        backward pass near its final size, which half precision needs.
        """
        window, expected_weight = WeightedMean(), 0.0
        for batch, size in batches:
            mean, weight = mean_and_weight(self._loss(self._model, batch), size)
            if weight == 0:
                continue
            if not getattr(mean, "requires_grad", False):
                raise InputError("The loss has no gradient; return the tensor, without `.item()` or `.detach()`.")
            expected_weight = expected_weight or weight * samples / size
            (mean * (weight / expected_weight)).backward()
            window.add(mean.item(), weight)
        return window, expected_weight

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None


def _total_norm(gradients: list[torch.Tensor]) -> float:
    if not gradients:
        return 0.0
    dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
    norms = torch._foreach_norm(dense)
    return float(torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms])))

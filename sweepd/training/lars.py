"""Layer-wise adaptive rate scaling, for very large batches (You, Gitman and Ginsburg, 2017)."""

from typing import Any

import torch

from sweepd.training.fused import Fused, Tensors

MOMENTUM = 0.9
TRUST = 1e-3


class Lars(Fused):
    """SGD with momentum, after each weight's gradient is rescaled in proportion to the weight's own norm.

    Biases and normalisation scales are neither rescaled nor decayed. It needs no kernel, so it takes any tensors.
    """

    buffers = ("momentum_buffer",)

    def _step_group(self, group: dict[str, Any], weights: Tensors, gradients: Tensors, states: list[Any]) -> None:
        skip = self.skip.bool()
        for weight, gradient, state in zip(weights, gradients, states, strict=True):
            direction = _rescaled(gradient.to_dense(), weight, group["weight_decay"]) if weight.ndim > 1 else gradient
            velocity = direction.add(state["momentum_buffer"], alpha=MOMENTUM)
            state["momentum_buffer"] = torch.where(skip, state["momentum_buffer"], velocity)
            weight.sub_(velocity.masked_fill_(skip, 0), alpha=group["lr"])


def _rescaled(gradient: torch.Tensor, weight: torch.Tensor, decay: float) -> torch.Tensor:
    weight_norm, gradient_norm = weight.norm(), gradient.norm()
    trust = TRUST * weight_norm / (gradient_norm + decay * weight_norm)
    return gradient.add(weight, alpha=decay).mul_(torch.where((weight_norm > 0) & (gradient_norm > 0), trust, 1.0))

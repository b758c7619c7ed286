"""The named optimizers, which call PyTorch's fused kernels directly.

`torch.optim` calls the same kernels, but sorts its tensors afresh at every step. On a small model that takes longer
than the step itself, and than all of `fit`'s guards together.
"""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import optim

BETAS, EPSILON = (0.9, 0.999), 1e-8  # PyTorch's defaults

Tensors = list[torch.Tensor]


class Fused(optim.Optimizer):
    """Does nothing in a step for which `skip`, a flag on the device, is 1."""

    buffers: ClassVar[tuple[str, ...]] = ()

    def __init__(self, params: Iterable[Any], lr: float, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self.skip: torch.Tensor | None = None

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        with torch.no_grad():
            for group in self.param_groups:
                weights = [each for each in group["params"] if each.grad is not None]
                if weights:
                    states = [self.state[each] or self._start(each) for each in weights]
                    self._step_group(group, weights, [each.grad for each in weights], states)

    def _start(self, weights: torch.Tensor) -> dict[str, torch.Tensor]:
        state: dict[str, torch.Tensor] = self.state[weights]
        state.update({name: torch.zeros_like(weights) for name in self.buffers})
        state["step"] = torch.zeros((), dtype=torch.float32, device=weights.device)
        return state

    def _step_group(self, group: dict[str, Any], weights: Tensors, gradients: Tensors, states: list[Any]) -> None:
        raise NotImplementedError


class Adam(Fused):
    buffers = ("exp_avg", "exp_avg_sq")
    kernel: ClassVar[str] = "_fused_adam_"

    def _step_group(self, group: dict[str, Any], weights: Tensors, gradients: Tensors, states: list[Any]) -> None:
        steps = [state["step"] for state in states]
        torch._foreach_add_(steps, [torch.ones_like(steps[0]) if self.skip is None else 1 - self.skip] * len(steps))
        getattr(torch, self.kernel)(
            weights,
            gradients,
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            steps,
            lr=group["lr"],
            beta1=BETAS[0],
            beta2=BETAS[1],
            weight_decay=group["weight_decay"],
            eps=EPSILON,
            amsgrad=False,
            maximize=False,
            found_inf=self.skip,
        )


class AdamW(Adam):
    kernel = "_fused_adamw_"


class Sgd(Fused):
    def _step_group(self, group: dict[str, Any], weights: Tensors, gradients: Tensors, states: list[Any]) -> None:
        torch._fused_sgd_(
            weights,
            gradients,
            [],
            weight_decay=group["weight_decay"],
            momentum=0.0,
            lr=group["lr"],
            dampening=0.0,
            nesterov=False,
            maximize=False,
            is_first_step=False,
            found_inf=self.skip,
        )


def can_fuse(model: torch.nn.Module) -> bool:
    """The kernels take dense, plain tensors of one type."""
    weights = [each for each in model.parameters() if each.requires_grad]
    made = [each for each in weights if not torch.nn.parameter.is_lazy(each)]
    return (
        len({(each.dtype, each.device) for each in weights}) == 1
        and weights[0].is_floating_point()
        and weights[0].device.type in ("cpu", "cuda")
        and all(type(each) is torch.nn.Parameter and _is_dense(each) for each in made)
        and not any(getattr(module, "sparse", None) is True for module in model.modules())
    )


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)

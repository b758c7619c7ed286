"""Steps one member's optimizer on its row of a stack."""

from itertools import groupby
from typing import Any

import torch
from torch import optim

from sweepd.training.optimizers import BETAS, EPSILON, Adam, AdamW, Sgd

_ADAMS = (Adam, AdamW, optim.Adam, optim.AdamW)
_SGDS = (Sgd, optim.SGD)


def alias(view: torch.Tensor) -> torch.Tensor:
    """Returns the same memory as a tensor of its own. Saving or copying a view would take the whole stack along."""
    return torch.from_dlpack(view)  # type: ignore[attr-defined]


def has_kernel(optimizer: optim.Optimizer) -> bool:
    """Says whether PyTorch's fused Adam or SGD does all that this optimizer's step does."""
    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or "step" in vars(optimizer)
    counts = {float(state.get("step", 0)) for state in optimizer.state.values()}
    unusual = (each.get(key) for each in optimizer.param_groups for key in ("amsgrad", "dampening", "differentiable"))
    return type(optimizer) in (*_ADAMS, *_SGDS) and len(counts) <= 1 and not (hooks or any(unusual))


class RowUpdate:
    """Calls the fused kernel once for each parameter group, as if its parameters were one long tensor.

    The optimizer's own state is made to point into those tensors, so it can be saved or stepped alone at any time.
    """

    def __init__(
        self,
        optimizer: optim.Optimizer,
        places: dict[torch.Tensor, slice],
        weights: torch.Tensor,
        gradients: torch.Tensor,
        counts: torch.Tensor,
    ) -> None:
        """`places` says where each parameter lies in the rows, in order. `counts` has room for each one's steps."""
        self._optimizer, self._is_adam = optimizer, isinstance(optimizer, _ADAMS)
        self._is_decoupled = isinstance(optimizer, AdamW | optim.AdamW)
        self._calls: list[tuple[dict[str, Any], list[Any]]] = []
        self._states: list[tuple[torch.Tensor, str, torch.Tensor]] = []
        groups = {each: group for group in optimizer.param_groups for each in group["params"]}
        count_of = dict(zip(places, counts, strict=True))
        for _, run in groupby(places, key=lambda each: id(groups[each])):
            parameters = list(run)
            group, span = groups[parameters[0]], slice(places[parameters[0]].start, places[parameters[-1]].stop)
            names = ["exp_avg", "exp_avg_sq"] if self._is_adam else ["momentum_buffer"] * bool(group.get("momentum"))
            moments = {name: torch.zeros_like(weights[span]) for name in names}
            for each in parameters:
                start = places[each].start - span.start
                for name, row in moments.items():
                    self._adopt(each, name, row[start : start + each.numel()].view(each.shape))
                if self._is_adam or "step" in optimizer.state[each]:
                    self._adopt(each, "step", count_of[each])
            rows = [[weights[span]], [gradients[span]], *([row] for row in moments.values())]
            self._calls.append((group, [*rows, [], [count_of[parameters[0]]]] if self._is_adam else [*rows, []][:3]))
        self._groups, self._has_momentum = optimizer.param_groups, self._momenta()

    @property
    def is_current(self) -> bool:
        """False once the user's code has replaced any of the optimizer's groups or state."""
        optimizer = self._optimizer
        is_kept = all(optimizer.state[each].get(name) is tensor for each, name, tensor in self._states)
        return is_kept and optimizer.param_groups is self._groups and self._momenta() == self._has_momentum

    def step_unless(self, skip: torch.Tensor) -> None:
        """The stack has already counted the step."""
        for group, tensors in self._calls:
            lr, decay, maximize = float(group["lr"]), group["weight_decay"], group.get("maximize", False)
            if self._is_adam:
                is_decoupled = group.get("decoupled_weight_decay", self._is_decoupled)
                beta1, beta2 = group.get("betas", BETAS)
                (torch._fused_adamw_ if is_decoupled else torch._fused_adam_)(
                    *tensors,
                    lr=lr,
                    beta1=beta1,
                    beta2=beta2,
                    weight_decay=decay,
                    eps=group.get("eps", EPSILON),
                    amsgrad=False,
                    maximize=maximize,
                    found_inf=skip,
                )
            else:
                torch._fused_sgd_(
                    *tensors,
                    lr=lr,
                    momentum=group.get("momentum", 0.0),
                    nesterov=group.get("nesterov", False),
                    weight_decay=decay,
                    dampening=0.0,
                    maximize=maximize,
                    is_first_step=False,  # with no dampening, a buffer of zeros gives the same
                    found_inf=skip,
                )

    def _momenta(self) -> list[bool]:
        return [bool(group.get("momentum")) for group in self._optimizer.param_groups]

    def _adopt(self, parameter: torch.Tensor, name: str, view: torch.Tensor) -> None:
        state = self._optimizer.state[parameter]
        if state.get(name) is not None:
            view.copy_(state[name])
        state[name] = alias(view)
        self._states.append((parameter, name, state[name]))

"""The named optimizers, and the learning rate over time."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import nn, optim

from sweepd.errors import InputError
from sweepd.text import did_you_mean, listed

OptimizerFactory = Callable[[list[nn.Parameter], float], optim.Optimizer]
Named = TypeVar("Named")

OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    "adamw": optim.AdamW,
    "adam": optim.Adam,
    "sgd": optim.SGD,
}
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def make_optimizer(
    optimizer: str | OptimizerFactory, model: nn.Module, lr: float, weight_decay: float
) -> optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not callable(optimizer):
        if isinstance(optimizer, optim.Optimizer):
            raise InputError("`optimizer` must be a name or a function, such as `lambda params, lr: SGD(params, lr)`.")
        return _look_up("optimizer", optimizer, OPTIMIZERS)(trainable, lr=lr, weight_decay=weight_decay)
    if weight_decay:
        raise InputError("`weight_decay` applies only to the named optimizers; set it inside your own function.")
    return optimizer(trainable, lr)


class Schedule:
    """Scales each parameter group's rate by the share of the samples seen, so that its shape is the same
    for every batch size."""

    def __init__(
        self,
        optimizer: optim.Optimizer,
        name: str | None,
        warmup: float,
        total_samples: int,
        total_updates: int,
    ) -> None:
        self._decay = _look_up("schedule", name or "constant", SCHEDULES)
        self._warmup = warmup if warmup < 1 else warmup / total_updates
        self._total = total_samples
        self._groups = [(group, group["lr"]) for group in optimizer.param_groups]

    def apply(self, seen: int, window: int) -> float:
        """Set the rates for the update that takes the next `window` samples, and return the first group's."""
        done = seen / self._total
        if done < self._warmup:
            factor = min((seen + window) / self._total / self._warmup, 1.0)  # never zero, so no update is wasted
        else:
            factor = self._decay((done - self._warmup) / (1 - self._warmup))
        for group, peak in self._groups:
            group["lr"] = peak * factor
        return float(self._groups[0][0]["lr"])


def _look_up(argument: str, name: Any, table: Mapping[str, Named]) -> Named:
    if not isinstance(name, str) or name.lower() not in table:
        raise InputError(f"`{argument}` must be {listed(table, 'or')}, not {name!r}{did_you_mean(name, table)}")
    return table[name.lower()]

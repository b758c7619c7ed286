"""Builds the optimizer, with its parameter groups."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn, optim

from sweepd.errors import InputError
from sweepd.text import counted, shortened
from sweepd.training import fused
from sweepd.training.arguments import check_amounts, one_of
from sweepd.training.history import Notebook
from sweepd.training.lars import Lars
from sweepd.training.patterns import parameters_matching

OptimizerFactory = Callable[[Any, float], optim.Optimizer]
ParameterGroups = Mapping[str, Mapping[str, float]]

# Each one's fused form, and the form that takes any tensors.
OPTIMIZERS: dict[str, tuple[Callable[..., optim.Optimizer], Callable[..., optim.Optimizer]]] = {
    "adamw": (fused.AdamW, optim.AdamW),
    "adam": (fused.Adam, optim.Adam),
    "sgd": (fused.Sgd, optim.SGD),
    "lars": (Lars, Lars),
}
_GROUP_KEYS = ("lr", "lr_scale", "weight_decay")


def make_optimizer(
    optimizer: str | OptimizerFactory,
    model: nn.Module,
    lr: float,
    weight_decay: float,
    groups: ParameterGroups | None,
    notebook: Notebook,
) -> optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    parameters = _grouped(model, trainable, groups, lr) if groups else trainable
    if isinstance(optimizer, optim.Optimizer):
        raise InputError("`optimizer` must be a name or a function, such as `lambda params, lr: SGD(params, lr)`.")
    if not callable(optimizer):
        name = one_of("optimizer", optimizer, OPTIMIZERS)
        fast, general = OPTIMIZERS[name]
        return (fast if fused.can_fuse(model, name) else general)(parameters, lr=lr, weight_decay=weight_decay)
    if weight_decay:
        raise InputError("`weight_decay` applies only to the named optimizers; set it inside your own function.")
    own = optimizer(parameters, lr)
    if isinstance(own, optim.LBFGS) or not hasattr(own, "param_groups"):
        raise InputError(f"`optimizer` gave {type(own).__name__}; it must give an optimizer that needs no closure.")
    _note_left_out(model, own, notebook)
    return own


def owned_parameters(optimizer: optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def needs_dense_gradient(optimizer: optim.Optimizer, parameter: torch.Tensor) -> bool:
    """Adam takes no sparse gradient, nor does SGD where it adds weight decay, which reaches every row."""
    if isinstance(optimizer, optim.SGD):
        decayed = (group["params"] for group in optimizer.param_groups if group["weight_decay"])
        return any(each is parameter for members in decayed for each in members)
    return isinstance(optimizer, fused.Fused | optim.Adam | optim.AdamW)


def _grouped(model: nn.Module, trainable: list[nn.Parameter], groups: ParameterGroups, lr: float) -> list[Any]:
    """A parameter goes to the first pattern that matches it. The rest come first, so theirs is the rate reported."""
    if not (isinstance(groups, Mapping) and all(isinstance(settings, Mapping) for settings in groups.values())):
        raise InputError('`param_groups` maps patterns to settings, as in {"encoder": {"lr_scale": 0.1}}.')
    rest = dict.fromkeys(trainable)
    made: list[dict[str, Any]] = []
    for pattern, given in groups.items():
        settings = {one_of(f"param_groups[{pattern!r}]", key, _GROUP_KEYS): value for key, value in given.items()}
        check_amounts(**settings)
        rate = settings.pop("lr", lr) * settings.pop("lr_scale", 1)
        members = [each for each in dict.fromkeys(parameters_matching(model, pattern, "param_groups")) if each in rest]
        made.append({"params": members, "lr": rate, **settings})
        for member in members:
            del rest[member]
    return [group for group in [{"params": list(rest)}, *made] if group["params"]]


def _note_left_out(model: nn.Module, optimizer: optim.Optimizer, notebook: Notebook) -> None:
    owned = set(owned_parameters(optimizer))
    if missing := [name for name, each in model.named_parameters() if each.requires_grad and each not in owned]:
        notebook.note(
            "not_in_optimizer",
            f"The optimizer lacks {counted(len(missing), 'trainable parameter')} ({shortened(', '.join(missing), 200)})"
            ", which will never change; give it the parameters that your function is passed, or `freeze` them.",
            parameters=missing,
        )

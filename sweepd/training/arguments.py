"""Refuses arguments that would otherwise fail obscurely, or train nothing."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from torch import nn

from sweepd.errors import InputError
from sweepd.text import did_you_mean, listed


def check_functions(model: object, loss: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"`model` must be a torch.nn.Module, not {type(model).__name__}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no trainable parameters; check `requires_grad`.")
    is_criterion = isinstance(loss, nn.modules.loss._Loss) or getattr(loss, "__module__", "") == "torch.nn.functional"
    if is_criterion or not callable(loss):
        raise InputError("`loss` is called as `loss(model, batch)`; wrap it: `lambda m, b: criterion(m(b[0]), b[1])`.")


def check_counts(*, least: int = 1, optional: bool = False, **counts: Any) -> None:
    for name, count in counts.items():
        if not ((optional and count is None) or (_is(count, Integral) and count >= least)):
            raise InputError(f"`{name}` must be a whole number, {least} or more, not {count!r}.")


def check_amounts(**amounts: Any) -> None:
    for name, amount in amounts.items():
        if not (_is(amount, Real) and 0 <= amount < math.inf):
            raise InputError(f"`{name}` must be a finite number, 0 or more, not {amount!r}.")


def check_switches(**switches: Any) -> None:
    for name, switch in switches.items():
        if switch not in (None, True, False):
            raise InputError(f"`{name}` must be True or False, not {switch!r}.")


def check_clip_norm(clip_norm: Any) -> None:
    if clip_norm is not None and not (_is(clip_norm, Real) and clip_norm > 0):
        raise InputError(f"`clip_norm` must be above 0, not {clip_norm!r}; for no clipping, use None (null in a file).")


def one_of(argument: str, name: Any, names: Collection[str]) -> str:
    if not isinstance(name, str) or name.lower() not in names:
        raise InputError(f"`{argument}` must be {listed(names, 'or')}, not {name!r}{did_you_mean(name, names)}")
    return name.lower()


def _is(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)

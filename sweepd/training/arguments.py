"""Refuses arguments that would otherwise fail obscurely, or train nothing."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from torch import nn

from sweepd.errors import InputError


def check_arguments(
    model: object,
    loss: object,
    *,
    counts: Mapping[str, Any],
    amounts: Mapping[str, Any],
    validate_every: Any,
    clip_norm: Any,
) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"`model` must be a torch.nn.Module, not {type(model).__name__}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no trainable parameters; check `requires_grad`.")
    if isinstance(loss, nn.modules.loss._Loss) or getattr(loss, "__module__", None) == "torch.nn.functional":
        raise InputError("`loss` is called as `loss(model, batch)`; wrap it: `lambda m, b: criterion(m(b[0]), b[1])`.")
    for name, count in {**counts, "validate_every": 1 if validate_every is None else validate_every}.items():
        if not (_is(count, Integral) and count >= 1):
            raise InputError(f"`{name}` must be a whole number, 1 or more, not {count!r}.")
    for name, amount in amounts.items():
        if not (_is(amount, Real) and 0 <= amount < math.inf):
            raise InputError(f"`{name}` must be a finite number, 0 or more, not {amount!r}.")
    if clip_norm is not None and not (_is(clip_norm, Real) and clip_norm > 0):
        raise InputError(f"`clip_norm` must be above 0, not {clip_norm!r}; for no clipping, use None (null in a file).")


def _is(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)

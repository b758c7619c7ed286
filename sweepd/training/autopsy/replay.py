"""Runs a bad window again, with its own random numbers, watching every operation."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from sweepd.training.autopsy.inputs import BadInput, find_bad_input
from sweepd.training.autopsy.tracing import Culprit, ForwardTrace, trace_backward
from sweepd.training.feeder import Pieces
from sweepd.training.layers import by_layer
from sweepd.training.losses import Objective, as_weight, mean_and_weight
from sweepd.training.statistics import RunningStatistics


@dataclass
class Replay:
    """What was seen, up to the first piece that was not finite."""

    is_finite: bool = True
    bad_input: BadInput | None = None
    forward: Culprit | None = None
    backward: Culprit | None = None
    grad_norms: dict[str, float] = field(default_factory=dict)  # by layer


def replay(objective: Objective, pieces: Pieces, *, in_half: bool) -> Replay:
    """Leaves the model as it was. Under `no_grad`, only the forward pass is run."""
    seen = Replay()
    with _undisturbed(objective.model):
        for batch, piece in pieces:
            bad_input = find_bad_input(piece)  # before the loss can change the batch
            trace = ForwardTrace()
            with (
                objective.precision.autocast() if in_half else contextlib.nullcontext(),
                trace.following(objective.model),
            ):
                result = objective.loss(objective.model, batch)
            mean, weight = mean_and_weight(result, piece.size)
            if not as_weight(weight):
                continue
            if not math.isfinite(torch.as_tensor(mean).detach()):
                culprit = trace.culprits.get(mean) if isinstance(mean, torch.Tensor) else None
                return Replay(is_finite=False, bad_input=bad_input, forward=culprit)
            seen.bad_input = seen.bad_input or bad_input
            if getattr(mean, "requires_grad", False):
                culprit = trace_backward(mean)
                seen.grad_norms = _grad_norms(objective.model)
                if not all(map(math.isfinite, seen.grad_norms.values())):
                    return Replay(False, bad_input, backward=culprit, grad_norms=seen.grad_norms)
    return seen


def gradient_norms(objective: Objective, pieces: Pieces) -> dict[str, float]:
    """By layer, of the weighted mean loss, be it finite or not. Leaves the model as it was."""
    total = 0.0
    with _undisturbed(objective.model):
        for batch, piece in pieces:
            with objective.precision.autocast():
                mean, weight = mean_and_weight(objective.loss(objective.model, batch), piece.size)
            if weight := as_weight(weight):
                torch.autograd.backward(mean * weight)
                total += weight
        return {layer: norm / total for layer, norm in _grad_norms(objective.model).items()}


@contextlib.contextmanager
def _undisturbed(model: torch.nn.Module) -> Iterator[None]:
    statistics = RunningStatistics(model)
    statistics.save()
    model.zero_grad()
    eager = getattr(torch.compiler, "set_stance", contextlib.nullcontext)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.autograd.set_detect_anomaly(True, check_nan=False),
            eager("force_eager"),
        ):
            yield
    finally:
        model.zero_grad()
        statistics.restore()


def _grad_norms(model: torch.nn.Module) -> dict[str, float]:
    """Scaled by the largest entry, so that they are finite whenever the gradients are."""
    norms = {}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None and parameter.grad.numel():
            gradient = (parameter.grad.coalesce().values() if parameter.grad.is_sparse else parameter.grad).abs()
            largest = gradient.max().item() if gradient.numel() else 0
            norms[name] = largest * (gradient / largest).float().norm().item() if 0 < largest < math.inf else largest
    return by_layer(list(norms), norms.values())
